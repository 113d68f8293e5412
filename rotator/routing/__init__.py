"""Resolves a model's name to its targets, and finds their limits and prices."""
