"""Resumable jobs over a file, as run by `rotator embed` and `rotator batch`.

A reader turns the file into rows, which are loaded into the `Ledger`. The `Runner` sends those that have no result
yet through the pipeline, and the ledger saves each result as it arrives. A writer then writes the results in the
order of the input.
"""
