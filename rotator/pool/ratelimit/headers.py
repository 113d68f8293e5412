"""Tracks the remaining quota that a provider reports in rate-limit headers, and counts it down between answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from rotator.failures.demand import Room
from rotator.failures.retry_after import provider_time, seconds
from rotator.pool.ratelimit.history import CallSample, Mark
from rotator.pool.ratelimit.limiter import MAX_HOLD_SECONDS, Limiter

# A reset of up to SHORT_RESET seconds is mostly rounding and travel time. Once a key has run out more than
# MAX_SHORT_WAITS times with such a reset, those headers are ignored, because a fitted rule paces it better.
SHORT_RESET, MAX_SHORT_WAITS = 2.0, 3
ROUNDING = 1.5  # seconds by which a reset time may move through rounding alone
TRAVEL = 0.05  # a provider counts a call about this long after it is sent, however long its answer takes

# For each `remaining` header: its unit, and the seconds until the reset if no reset header comes with it.
HEADERS = {
    "x-ratelimit-remaining": ("requests", 1.0),
    "x-ratelimit-remaining-requests": ("requests", 1.0),
    "x-ratelimit-remaining-tokens": ("tokens", 1.0),
    "x-ratelimit-remaining-requests-day": ("requests", 60.0),
    "x-ratelimit-remaining-tokens-minute": ("tokens", 60.0),
    "x-ratelimit-remaining-req-minute": ("requests", 60.0),
    "anthropic-ratelimit-requests-remaining": ("requests", 60.0),
    "anthropic-ratelimit-tokens-remaining": ("tokens", 60.0),
    "anthropic-ratelimit-input-tokens-remaining": ("tokens", 60.0),
}


@dataclass(slots=True)
class HeaderState:
    """What one header last said was left, less what was sent since."""

    unit: str
    limit: int  # 0 if it is not stated
    left: int
    seen: float
    reset: float  # seconds from `seen` until the limit is fully restored
    refill: float = 0.0  # the amount restored each second; 0 if it all returns at the reset
    drift: float = 0.0  # how far the moment of the reset has moved over the latest answers

    def follow(self, before: "HeaderState | None") -> None:
        """Infers the refill rate by comparing this state with the previous one.

        A fixed window's reset time stays put, but a token bucket's moves later as the bucket is used.
        """
        if before is None or not self.reset or self.left >= self.limit:
            return
        same_run = self.seen < before.seen + before.reset / 2
        if same_run:
            self.drift = before.drift + self.seen + self.reset - before.seen - before.reset
        moved_off = same_run and (self.reset > 1.05 * before.reset or self.drift > ROUNDING)
        if before.refill or moved_off:
            self.refill = (self.limit - self.left) / self.reset

    def charge(self, amount: int, now: float) -> None:
        if self.limit and self.room(now) >= self.limit > self.left:
            self.left, self.seen = self.limit, now
        self.left -= amount

    def free_at(self, need: int) -> float:
        if need <= self.left:
            return -inf
        if self.refill:
            return self.seen + (min(need, self.limit) - self.left) / self.refill
        return self.seen + self.reset

    def room(self, now: float) -> float:
        if self.refill:
            return min(self.left + self.refill * (now - self.seen), self.limit)
        return self.left if now < self.seen + self.reset else self.limit or inf


class HeaderLimiter(Limiter):
    """Limits one quota group by what its headers report. The answer to the most recently sent call takes precedence."""

    def __init__(self) -> None:
        self.by_header: dict[str, HeaderState] = {}
        self.is_contradicted = False  # a call that the headers allowed was refused
        self._sent = self._settled = {"requests": 0, "tokens": 0}  # running totals, for each call's `Mark`
        self._latest = self._burst_began = 0.0
        self._short_waits = 0

    def charge(self, requests: int, tokens: int, now: float) -> Mark:
        """Deducts a call from every header's count, and returns the running totals at that call."""
        if now > self._burst_began + TRAVEL:
            self._burst_began, self._settled = now, self._sent
        self._sent = {"requests": self._sent["requests"] + requests, "tokens": self._sent["tokens"] + tokens}
        for stated in self.by_header.values():
            stated.charge(tokens if stated.unit == "tokens" else requests, now)
        return Mark(self._sent, self._settled)

    def free_at(self, requests: int, tokens: int, now: float) -> float:
        return min(self.stated_free_at(requests, tokens), self._latest + MAX_HOLD_SECONDS)

    def stated_free_at(self, requests: int, tokens: int) -> float:
        """Returns when the headers say that the call may go, however far off that is."""
        shortest, until = SHORT_RESET if self._short_waits > MAX_SHORT_WAITS else 0, -inf
        for stated in self.by_header.values():
            if stated.reset > shortest:
                until = max(until, stated.free_at(tokens if stated.unit == "tokens" else requests))
        return until

    def room(self, call: CallSample, now: float) -> Room:
        room = Room()
        for stated in self.by_header.values():
            room = room.within(Room(**{stated.unit: call.amount(stated.unit) + max(stated.room(now), 0)}))
        return room

    def on_sent(self, call: CallSample) -> None:
        call.mark = self.charge(call.requests, call.tokens, call.sent)

    def on_result(self, call: CallSample, headers: Mapping[str, str]) -> None:
        if call.refused:
            self.is_contradicted |= call.mark is not None
        elif call.sent >= self._latest:
            self._read(headers, call, call.heard)

    def last_until(self) -> float:
        """Returns when the last of the reported limits resets."""
        return max((stated.seen + stated.reset for stated in self.by_header.values()), default=-inf)

    def describe(self, now: float) -> list[dict[str, Any]]:
        return [
            {"name": _short(header), "limit": seen.limit, "left": max(seen.left, 0), "learned": True}
            for header, seen in self.by_header.items()
            if now < seen.seen + seen.reset
        ]

    def _read(self, headers: Mapping[str, str], call: CallSample, now: float) -> None:
        self._latest = call.sent
        for name in HEADERS:
            if stated := _read_header(name, headers, min(call.sent + TRAVEL, now), now):
                before, unit = self.by_header.get(name), stated.unit
                self._short_waits += stated.left == 0 and stated.reset <= SHORT_RESET
                stated.follow(before)
                stated.left -= self._sent[unit] - (call.mark.through[unit] if call.mark else 0)
                if before and call.mark:
                    # This call may have overtaken those sent just before it, so that the header omits them. Our own
                    # lower count is preferred, by up to their amount.
                    overtaken = call.mark.through[unit] - call.mark.settled[unit] - call.amount(unit)
                    stated.left = int(max(min(stated.left, before.room(now)), stated.left - overtaken))
                self.by_header[name] = stated


def _read_header(name: str, headers: Mapping[str, str], seen: float, now: float) -> HeaderState | None:
    if (left := _number(headers.get(name))) is None:
        return None
    unit, window = HEADERS[name]
    limit = _number(headers.get(name.replace("remaining", "limit"))) or 0
    text = headers.get(name.replace("remaining", "reset"), "")
    if len(text) > 9 and not text.endswith("s"):  # a moment rather than a duration
        seen, now = now, provider_time(headers, now)
    reset = seconds(text, now) if text else None
    return HeaderState(unit, limit, left, seen, window if reset is None else reset)


def _short(header: str) -> str:
    return header.partition("-ratelimit-")[2].replace("remaining", "").strip("-") or "requests"


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 16 else None
