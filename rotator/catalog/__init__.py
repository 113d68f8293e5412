"""Tracks which models the providers have, and checks keys."""
