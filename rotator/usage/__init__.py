"""Adds up what requests used, and describes each request for the history."""
