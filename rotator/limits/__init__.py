"""Enforces declared limits and budgets, for provider keys and clients alike. No I/O and no clock."""
