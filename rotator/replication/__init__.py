"""Keeps this process's state in step with the other processes that share its store."""
