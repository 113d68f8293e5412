"""Hands out keys, and learns from how their calls end.

pool       gives a lease at once, or through a target's wait `queue`
lease      is the right to make one call; `Lease.finish` is the one way that a call ends
upstream   gathers what is known of one target
rotation   picks the key, and sets those that have a `hold` aside in its `parking`
shares     divides a declared limit between clients
health/    keeps cooldowns, failure rates and the circuit breaker
ratelimit/ learns the limits that nobody declared
report     describes the keys for people, in the words of `status`
"""
