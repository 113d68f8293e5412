"""Declared limits, for keys and clients alike. No I/O and no clock."""
