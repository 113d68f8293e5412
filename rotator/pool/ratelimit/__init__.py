"""Learns the rate limits that are not declared in the configuration, from providers' headers and 429s.

It keeps each account's recent calls. After a refusal, it searches for the limiter that would have refused exactly the
calls that were refused. It then paces calls to stay within that limiter, and occasionally sends more to test it.

In this package:

- A *refusal* is a 429, or a 503 from a rate limiter. A call that the limiter accepts is *taken*.
- An *account* is one or more quota groups that are behind the same limiter at the provider.
- A *rule* is a model of that limiter. A call is *beyond* a rule if it was sent although the rule did not allow it.
- A *misfit*, or *stray*, is a refusal that no rule explains.

The modules:

    rate_limits      the entry point for the pool, for one provider and model
    limiter          the interface of the three kinds of limiter:
      headers          counts down what rate-limit headers say is left
      backoff_limiter  backs off after each refusal, and holds back large `sizes`
      fitted           enforces one of the `rules`, which `fit` finds in the `samples` of an account's `history`
    evidence         decides whether refusals come from a limiter, so that a rule should be fitted
    track_record     suspends pacing if the rules do not predict refusals
    accounts         finds the keys that share a limiter (`account`, `members`)
    peers            tells other replicas of calls and rules, so that they can take `turns`
    reviewer         runs the fits, off the event loop

docs/pacing.md describes the same behaviour for operators.
"""
