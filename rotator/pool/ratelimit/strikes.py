"""What a refusal costs its own quota group at once, before any pace is known."""

import random

from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import Kind
from rotator.pool.ratelimit.history import CallSample
from rotator.pool.ratelimit.sizes import MAX_GUESS_SECONDS, SMALL, SizeHolds

FIRST_REST = 1.0
FIRST_REST_IF_ANSWERING = 0.125
MAX_DOUBLINGS = 6


class Strikes:
    """A group's refusals since it last answered. They lengthen its rests, and widen its holds on size."""

    def __init__(self, answering: bool) -> None:
        self.count, self.struck = 0, 0.0
        self.holds = SizeHolds()
        self._answering = answering

    def answered(self, call: CallSample) -> None:
        """Any answer counts, even to a call sent before the refusal: a key that answers is not shut."""
        self.count, self._answering = 0, True
        self.holds.answered(call.tokens)

    def strike(self, call: CallSample) -> None:
        if call.sent > self.struck or not self.count:  # fifty calls that were refused together are one strike
            self.count, self.struck = self.count + 1, call.heard

    def hold_size(self, size: int, verdict: ClassifiedError, now: float) -> bool:
        """Hold back what is as large, if a token limit may still have room for less."""
        if verdict.kind is Kind.TOO_BIG:
            if size > SMALL:
                self.holds.bar(size, now)
            return True
        # With no figures, each further refusal halves the size that may go, so a spent quota costs few calls.
        fits = verdict.room if verdict.room is not None else (size - 1) >> max(self.count - 1, 0)
        if verdict.unit != "tokens" or fits < SMALL:
            return False
        self.holds.hold(size, verdict.wait, now)
        if verdict.wait and fits + 1 < size:
            self.holds.hold(fits + 1, min(verdict.wait, MAX_GUESS_SECONDS), now)
        return True

    def rest(self, stated: float | None) -> float:
        doublings = max(self.count - 1, 0)
        if stated is not None:
            return max(stated, 0.05 * 2.0 ** min(doublings, MAX_DOUBLINGS))  # a stated 0 must not make a spin
        first = FIRST_REST_IF_ANSWERING if self._answering else FIRST_REST
        return min(first * 2.0 ** min(doublings, 20), FIRST_REST * 2**MAX_DOUBLINGS) * random.uniform(1, 1.25)
