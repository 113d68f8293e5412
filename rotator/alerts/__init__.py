"""Detects problems that an operator should know of, and has one process post them to a chat webhook."""
