"""Keeps shared state in memory, SQLite or Redis. `base.py` defines the interface that each store implements."""
