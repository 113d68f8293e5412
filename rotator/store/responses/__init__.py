"""Keeps encrypted responses in Redis, a file or memory.

They are stored apart from the shared state and have a size limit of their own, so they never crowd it out.
"""
