"""Hands out keys, and learns from how their calls end.

pool        grants a lease at once, or through a target's wait `queue`
lease       is the right to make one call; every call ends through `Lease.finish`
upstream    holds the state of one target, and `state` what all targets share
rotation    picks the key; keys that a `hold` blocks wait in `parking`
key_limits  applies the declared limits and budgets
shares      divides a declared limit between clients
hedging     learns how long to wait before a call is hedged
health/     keeps cooldowns, failure rates and the circuit breaker
ratelimit/  learns the limits that nobody declared
report      describes each key for operators, with the conditions that `status` defines
"""
