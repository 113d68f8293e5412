"""Stores responses for the providers that do not, so that `previous_response_id` works on any target."""
