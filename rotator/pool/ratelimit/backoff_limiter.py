"""Backs off after each refusal. It needs no history, so it works before any rule has been fitted."""

import random
from collections.abc import Mapping

from rotator.backoff import backoff
from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import SMALL_PROMPT, Room
from rotator.failures.rules import Kind
from rotator.pool.ratelimit.history import CallSample
from rotator.pool.ratelimit.limiter import MAX_HOLD_SECONDS, Limiter
from rotator.pool.ratelimit.sizes import MAX_GUESS_SECONDS, SizeHolds

# All in seconds.
INITIAL_COOLDOWN, INITIAL_COOLDOWN_IF_ANSWERING, MAX_COOLDOWN_SECONDS = 1.0, 0.125, 64.0
MIN_STATED_WAIT, MAX_MIN_STATED_WAIT = 0.05, 3.2  # a growing floor, so that a stated wait of 0 causes no busy loop


class BackoffLimiter(Limiter):
    """Counts the refusals that one client has had from a quota group since its last answer.

    Each refusal doubles the next cooldown, and halves the size of call that a token limit is assumed to have room for.
    """

    def __init__(self, is_answering: bool) -> None:
        self.refusals, self.refused_at = 0, 0.0
        self._sizes, self._is_answering = SizeHolds(), is_answering

    def free_at(self, requests: int, tokens: int, now: float) -> float:
        return self._sizes.free_at(tokens, now)

    def room(self, call: CallSample, now: float) -> Room:
        return Room(tokens=max(self._sizes.room(now), call.tokens))

    def on_sent(self, call: CallSample) -> None:
        """Does nothing: only results count."""

    def on_result(self, call: CallSample, headers: Mapping[str, str]) -> None:
        if not call.refused:  # an answer shows that the key works, even if the call was sent before the refusal
            self.refusals, self._is_answering = 0, True
            self._sizes.answered(call.tokens)
        elif call.sent > self.refused_at or not self.refusals:  # fifty calls that were refused together count once
            self.refusals, self.refused_at = self.refusals + 1, call.heard

    def hold_size(self, size: int, error: ClassifiedError, now: float) -> bool:
        """Holds back only calls of about this size or larger, if the error is a token limit that smaller ones may fit.

        Returns False if the error applies to calls of every size.
        """
        if error.kind is Kind.OVER_TOKEN_LIMIT:
            if size > SMALL_PROMPT:
                self._sizes.bar(size, now)
            return True
        # Without figures, each further refusal halves the size allowed, so a spent quota wastes few calls.
        fits = error.room if error.room is not None else (size - 1) >> max(self.refusals - 1, 0)
        if error.unit != "tokens" or fits < SMALL_PROMPT:
            return False
        self._sizes.hold(size, error.wait and min(error.wait, MAX_HOLD_SECONDS), now)
        if error.wait and fits + 1 < size:
            self._sizes.hold(fits + 1, min(error.wait, MAX_GUESS_SECONDS), now)
        return True

    def cooldown_seconds(self, stated: float | None) -> float:
        """Returns the length of the next cooldown: the stated wait, or else an exponential backoff with jitter."""
        if stated is not None:
            return max(stated, backoff(self.refusals, MIN_STATED_WAIT, MAX_MIN_STATED_WAIT))
        initial = INITIAL_COOLDOWN_IF_ANSWERING if self._is_answering else INITIAL_COOLDOWN
        return backoff(self.refusals, initial, MAX_COOLDOWN_SECONDS) * random.uniform(1, 1.25)
