"""Providers' limiters, to pace against. Time is passed in, so they serve the virtual clock and real sockets alike."""

import copy
import math
from collections import deque
from dataclasses import dataclass, field


@dataclass
class Limiter:
    """Takes `limit` requests, or tokens if `unit` says so."""

    limit: float
    unit: str = field(default="requests", kw_only=True)
    counts_refusals: bool = field(default=False, kw_only=True)
    stock_wait: int = field(default=0, kw_only=True)  # its Retry-After, whatever the truth

    def admit(self, tokens, now):
        """None if the call is taken; else the seconds until it would be."""
        cost = tokens if self.unit == "tokens" else 1
        if cost <= self.left(now) + 1e-9:
            self.charge(cost, now)
            return None
        if self.counts_refusals:
            self.charge(cost, now)
        return self.wait(cost, now)

    def end(self):
        """A call that was taken has ended."""

    def headers(self, now):
        values = {"limit": int(self.limit), "remaining": max(int(self.left(now)), 0)}
        values["reset"] = f"{self.wait(self.limit, now):.3f}s"
        return {f"x-ratelimit-{name}-{self.unit}": str(value) for name, value in values.items()}


@dataclass
class Bucket(Limiter):
    rate: float
    level: float = math.inf
    filled_at: float = 0.0

    def left(self, now):
        return min(self.level + (now - self.filled_at) * self.rate, self.limit)

    def charge(self, cost, now):
        self.level, self.filled_at = max(self.left(now) - cost, 0), now

    def wait(self, cost, now):
        return (cost - self.left(now)) / self.rate

    def most(self, seconds, call_seconds):
        return self.limit + self.rate * seconds


@dataclass
class Sliding(Limiter):
    span: float
    spent: deque = field(default_factory=deque)

    def left(self, now):
        while self.spent and self.spent[0][0] <= now - self.span:
            self.spent.popleft()
        return self.limit - sum(cost for _, cost in self.spent)

    def charge(self, cost, now):
        self.spent.append((now, cost))

    def wait(self, cost, now):
        left = self.left(now)
        for at, freed in self.spent:
            left += freed
            if left >= cost:
                return at + self.span - now
        return 0

    def most(self, seconds, call_seconds):
        return self.limit * math.ceil(seconds / self.span)


@dataclass
class Fixed(Limiter):
    span: float
    phase: float = 0.0  # how far into a window the run begins
    window: int = 0
    spent: float = 0

    def left(self, now):
        if (window := (now + self.phase) // self.span) != self.window:
            self.window, self.spent = window, 0
        return self.limit - self.spent

    def charge(self, cost, now):
        self.spent += cost

    def wait(self, cost, now):
        return self.span - (now + self.phase) % self.span

    def most(self, seconds, call_seconds):
        return self.limit * math.ceil((seconds + self.phase) / self.span)


@dataclass
class AtOnce(Limiter):
    busy: int = 0

    def left(self, now):
        return self.limit - self.busy

    def charge(self, cost, now):
        self.busy += 1

    def end(self):
        self.busy -= 1

    def wait(self, cost, now):
        return 1

    def headers(self, now):
        return {}

    def most(self, seconds, call_seconds):
        return self.limit * math.ceil(seconds / call_seconds)


class Provider:
    """Limiters behind keys: what each call is told, and the tally. `now` counts from the start of the run."""

    def __init__(self, limiter, keys, accounts, retry_after, headers):
        """Each account gets a copy of the limiter, and the keys are dealt out among them."""
        self.limiters = [copy.deepcopy(limiter) for _ in range(accounts)]
        self.limiter_of = {key: self.limiters[number % accounts] for number, key in enumerate(keys)}
        self._retry_after, self._headers = retry_after, headers
        self.taken, self.refused = [], []  # the time and the tokens of each call

    def admit(self, key, tokens, now):
        """The reply's headers, and its message if the call is refused."""
        limiter = self.limiter_of[key]
        wait = limiter.admit(tokens, now)
        headers = limiter.headers(now) if self._headers else {}
        if wait is None:
            self.taken.append((now, tokens))
            return headers, None
        self.refused.append((now, tokens))
        if self._retry_after:
            headers["retry-after"] = str(limiter.stock_wait or max(math.ceil(wait), 1))
        if limiter.unit == "tokens":
            return headers, "Rate limit reached on tokens per min (TPM)."
        return headers, "Too many requests."

    def share_used(self, seconds, call_seconds):
        """What was taken, over the most that would have been."""
        sizes = [tokens for at, tokens in self.taken if at < seconds]
        used = sum(sizes) if self.limiters[0].unit == "tokens" else len(sizes)
        return used / sum(limiter.most(seconds, call_seconds) for limiter in self.limiters)

    def refusals_per_answer(self, after=60):
        return sum(at >= after for at, _ in self.refused) / max(sum(at >= after for at, _ in self.taken), 1)
