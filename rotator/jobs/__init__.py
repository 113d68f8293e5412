"""A resumable run over a file.

A reader turns the file into rows, which the `Ledger` takes in. The `Runner` sends those that have no result yet
through the pipeline, and the ledger saves each result as it lands. A writer then puts them in the file's order.
"""
