"""Finds what an operator should hear of, elects one process to say it, and posts it to a chat room."""
