"""Describes what a call needs, which keys may carry it, and why none can."""

from collections import Counter
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from rotator.errors import RotatorError
from rotator.failures.rules import Kind
from rotator.model.usage import Size

SMALL_PROMPT = 256  # tokens; no key is thought to fail because of a size below this


class Demand(NamedTuple):
    """What a call needs from a key, and what kind of call it is. Keys go by their fingerprints."""

    requests: int = 1
    tokens: int = 1
    client: str = "default"
    tier: str = ""  # a service tier with limits of its own, such as flex
    features: frozenset[str] = frozenset()  # such as streaming, tools and media
    size: Size | None = None  # for limits and prices; without it, the call has no output
    preferred: str | None = None  # holds the conversation's prompt cache
    required: str | None = None  # issued what the request refers to


class Scope(NamedTuple):
    """The calls that something learned applies to. A field that is empty matches every call."""

    client: str = ""
    tier: str = ""
    tokens: int = 0  # at least
    features: frozenset[str] = frozenset()

    @classmethod
    def like(cls, demand: Demand) -> "Scope":
        """Returns the calls of the same client and kind, and of about its size or larger."""
        tokens = 1 << (demand.tokens.bit_length() - 1) if demand.tokens >= SMALL_PROMPT else 0
        return cls(demand.client, demand.tier, tokens, demand.features)

    def covers(self, other: "Demand | Scope") -> bool:
        return (
            self.client in ("", other.client)
            and self.tier in ("", other.tier)
            and self.tokens <= other.tokens
            and self.features <= other.features
        )

    def joined(self, other: "Scope") -> "Scope":
        """Returns the narrowest scope that covers both."""
        return Scope(
            self.client if self.client == other.client else "",
            self.tier if self.tier == other.tier else "",
            min(self.tokens, other.tokens),
            self.features & other.features,
        )


EVERY_CALL = Scope()


class KeyChoice(NamedTuple):
    """Which of a target's keys a request's next call may go to, given what the request has met so far."""

    preferred: str | None = None  # in place of the demand's
    avoided: frozenset[str] = frozenset()  # used only when no other key of their priority is free
    excluded: frozenset[str] = frozenset()
    charged: frozenset[str] = frozenset()  # a call on one of these draws on the client's retry budget
    rate_limits: int = 0  # how many the request has met on this target
    may_probe: bool = True  # it may test a key whose cooldown is due for that
    last_resort: bool = False  # a key that is held only on suspicion is better than none
    max_priority: float = inf


ANY_KEY = KeyChoice()


class Room(NamedTuple):
    """The most that a call could grow to."""

    requests: float = inf
    tokens: float = inf

    def within(self, other: "Room") -> "Room":
        return Room(min(self.requests, other.requests), min(self.tokens, other.tokens))


class Barred(Enum):
    """Who else would find no key."""

    EVERYONE = auto()
    AS_LARGE = auto()  # room is filling up for this call, and smaller ones would take it
    THIS_CLIENT = auto()  # its budget is clearing for this call, and its later calls would take it
    ONLY_THIS = auto()


class Unavailable(NamedTuple):
    """Why no key can take a call now."""

    until: float  # when a key frees; never, if no key is worth waiting for
    reasons: Counter[Kind]  # how many keys each holds back
    barred: Barred = Barred.EVERYONE
    probe_at: float = inf  # when a key may be probed
    client_error: RotatorError | None = None  # if it is the client's own limit that is in the way

    def outlasts(self, deadline: float) -> bool:
        """Returns True if no key frees in time. A busy one may at any moment, so it is always worth waiting for."""
        return self.until > deadline and not self.reasons[Kind.BUSY]

    @property
    def is_temporary(self) -> bool:
        return self.until < inf or self.reasons[Kind.BUSY] > 0
