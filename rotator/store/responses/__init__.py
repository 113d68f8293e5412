"""Keeps encrypted responses: in Redis, in a file, or in memory. They are apart from the state, and never crowd it."""
