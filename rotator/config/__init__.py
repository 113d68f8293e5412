"""Reads, validates and edits the configuration. `load.py` is the place to begin, and `settings.py` has the schema."""
