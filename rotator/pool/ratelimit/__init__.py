"""Learns the limits that nobody declared, from headers and refusals. A refusal here is a 429, or a limiter's 503.

The idea: keep an account's recent calls, and after a refusal ask which limiter would have refused just those calls
and taken the others. Then keep to that limiter, and now and then test it.

    rate_limits      what the pool calls, for one provider and model
    limiter          the interface of the three kinds of limiter:
      headers          counts down what rate-limit headers say is left
      backoff_limiter  backs off after each refusal, and holds back large `sizes`
      fitted           keeps to one of the `rules`, which `fit` finds in the `samples` of an account's `history`
    evidence         decides whether refusals call for a fitted limiter
    track_record     stops pacing that spares no refusals
    accounts         finds the keys that share a limiter (`account`, `members`)
    peers            tells other replicas of calls and rules, so that they can take `turns`
    reviewer         runs the fits, off the event loop

docs/pacing.md tells the same for operators.
"""
