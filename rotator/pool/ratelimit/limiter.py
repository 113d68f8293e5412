"""Defines the interface of a limiter, which is our local model of one of the provider's rate limits."""

from collections.abc import Mapping
from typing import Protocol

from rotator.failures.demand import Room
from rotator.pool.ratelimit.history import CallSample

# A limiter holds a key no longer than this. A longer wait becomes a cooldown, which is stored, shared and probed.
MAX_HOLD_SECONDS = 120


class Limiter(Protocol):
    """Decides when a call may go. It knows nothing of keys, accounts or replicas.

    `free_at` and `room` change no state.
    """

    def free_at(self, requests: int, tokens: int, now: float) -> float:
        """Returns when a call of this size may go. A time that is not in the future means now."""

    def room(self, call: CallSample, now: float) -> Room:
        """Returns the largest size that a call could grow to. The call must already have been passed to `on_sent`."""

    def on_sent(self, call: CallSample) -> None: ...

    def on_result(self, call: CallSample, headers: Mapping[str, str]) -> None:
        """Learns from a call that has been answered or refused."""
