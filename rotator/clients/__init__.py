"""Keeps the clients that were issued through the admin API."""
