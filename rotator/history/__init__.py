"""Reading what past requests left in the store: each request, and the totals."""
