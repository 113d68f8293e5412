"""What is known about each provider and model."""
