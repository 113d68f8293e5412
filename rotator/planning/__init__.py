"""Decides which dialect and which rewrites each target of a request gets."""
