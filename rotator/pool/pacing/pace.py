"""Limits that nobody declared, learned for one quota group and model from headers and refusals."""

from collections.abc import Mapping
from dataclasses import dataclass

from rotator.failures.retry_after import provider_time, seconds
from rotator.failures.rules import Kind

TRIAL_HOLD = 1.0
MEMORY = 60.0
# A reset header gives the time until the bucket is full. A short one is waited out, since a fixed
# window gives nothing back sooner; a long one is taken to refill steadily.
SHORT_RESET = 10.0

# The `remaining` header, whether it counts tokens, and the window where no reset header is sent.
_HEADERS = [
    ("x-ratelimit-remaining-requests", False, 1.0),
    ("x-ratelimit-remaining-tokens", True, 1.0),
    ("x-ratelimit-remaining-requests-day", False, 60.0),
    ("x-ratelimit-remaining-tokens-minute", True, 60.0),
    ("x-ratelimit-remaining-req-minute", False, 60.0),
    ("anthropic-ratelimit-requests-remaining", False, 60.0),
    ("anthropic-ratelimit-tokens-remaining", True, 60.0),
    ("anthropic-ratelimit-input-tokens-remaining", True, 60.0),
]


@dataclass(slots=True)
class Allowance:
    """What the provider last said was left, less what was sent since."""

    tokens: bool
    limit: int
    left: int
    seen: float
    reset: float
    refill: int

    def free_at(self, need: int, now: float) -> float:
        if need <= self.left:
            return now
        share = (need - self.left) / max(self.refill, 1)
        return self.seen + min(max(share * self.reset, SHORT_RESET), self.reset)


class Pace:
    def __init__(self) -> None:
        self.sent = 0
        self.strikes, self.struck = 0, 0.0
        self.allowances: dict[str, Allowance] = {}
        self._newest = 0
        self._recent, self._counted = 0, 0.0  # calls taken lately, and since when
        self._room, self._gate_until = 0, 0.0  # after a refusal: how many may go before trials begin
        self._trials: dict[int, float] = {}
        self._proven = 0

    def blocking(self, requests: int, tokens: int, now: float) -> tuple[float, Kind | None]:
        until, kind = now, None
        for allowance in self.allowances.values():
            if (at := allowance.free_at(tokens if allowance.tokens else requests, now)) > until:
                until, kind = at, Kind.RATE
        if kind is None and self._room <= 0 and now < self._gate_until:
            self._trials = {serial: end for serial, end in self._trials.items() if end > now}
            if len(self._trials) > self._proven // 8:
                return min(self._trials.values()), Kind.BUSY
        return until, kind

    def admit(self, requests: int, tokens: int, now: float) -> int:
        self.sent += 1
        if now - self._counted > MEMORY:
            self._recent, self._counted = self._recent // 2, now
        self._recent += 1
        if now < self._gate_until:
            self._room -= 1
            if self._room < 0:
                self._trials[self.sent] = now + TRIAL_HOLD
        self.charge(requests, tokens)
        return self.sent

    def charge(self, requests: int, tokens: int) -> None:
        for allowance in self.allowances.values():
            allowance.left -= tokens if allowance.tokens else requests

    def answered(self, serial: int, headers: Mapping[str, str], now: float) -> None:
        if self._trials.pop(serial, 0):
            self._proven += 1
        if serial < self._newest:
            return
        self._newest = serial
        for name, tokens, window in _HEADERS:
            if (text := headers.get(name)) and text.isdecimal() and len(text) < 16:
                left, stated = int(text), headers.get(name.replace("remaining", "limit"), "")
                limit = int(stated) if stated.isdecimal() and len(stated) < 16 else 0
                reset = headers.get(name.replace("remaining", "reset"), "")
                absolute = len(reset) > 9 and not reset.endswith("s")
                wait = seconds(reset, provider_time(headers, now) if absolute else now) if reset else None
                unseen = 0 if tokens else self.sent - serial
                self.allowances[name] = Allowance(
                    tokens, limit, left - unseen, now, window if wait is None else wait, limit - left
                )

    def refused(self, until: float, now: float) -> None:
        """The key reopens at `until` with as many calls as it took this time, and then by trials."""
        if self._counted <= now:
            self._room = self._recent
            self._recent, self._proven = 0, 0
        self._room -= 1  # this call was not taken, nor were any others refused along with it
        self._counted, self._gate_until = max(until, self._counted), until + MEMORY
        self._trials.clear()
        self.allowances.clear()

    def abandoned(self, serial: int) -> None:
        self._trials.pop(serial, None)
