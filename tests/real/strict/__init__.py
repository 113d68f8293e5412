"""Scripted providers that refuse what the real ones refuse. They share no code with the proxy.

The rules follow the request types of the providers' SDKs, recordings of their traffic, and errors that their users
have reported. None was checked against a live provider.
"""
