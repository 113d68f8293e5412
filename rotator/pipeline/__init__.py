"""A request's life, phase by phase."""
