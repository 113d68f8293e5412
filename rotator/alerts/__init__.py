"""Telling an operator's chat room of trouble: finding it, agreeing who speaks, and posting."""
