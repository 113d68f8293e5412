"""Keeps track of which keys and targets are working.

key_health     runs the state machine of every key. Its state is a replicated set of `cooldowns`.
target_health  turns the outcome of each call and each request into events for that state machine
evidence       keeps the recent results of each of a target's keys, including its `failure_rates`
breaker        is the circuit breaker, which detects that a whole target is failing
"""
