"""Keeps track of which keys and targets are working.

key_health     is the state machine of every key. It is replicated, and its entries are `cooldowns`.
target_health  turns the outcome of each call, and the charges of each request, into the events of that machine
evidence       remembers how each of a target's keys has been doing, with its `failure_rates`
breaker        tells when a whole target is failing
"""
