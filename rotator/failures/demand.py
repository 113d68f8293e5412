"""Describes what a call needs, which keys may carry it, and why none can."""

from collections import Counter
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from rotator.errors import RotatorError
from rotator.failures.rules import Kind
from rotator.model.usage import Size

SMALL_PROMPT = 256  # tokens; below this size, a failure is never attributed to the size of the prompt


class Demand(NamedTuple):
    """What a call needs from a key, and what kind of call it is. Keys are identified by fingerprint."""

    requests: int = 1
    tokens: int = 1
    client: str = "default"
    tier: str = ""  # a service tier with limits of its own, such as flex
    features: frozenset[str] = frozenset()  # such as streaming, tools and media
    size: Size | None = None  # for limits and prices; without it, the call has no output
    preferred: str | None = None  # the key that holds the conversation's prompt cache
    required: str | None = None  # the key that created something that the request refers to


class Scope(NamedTuple):
    """The calls that a cooldown or a failure rate applies to. An empty field matches every call."""

    client: str = ""
    tier: str = ""
    tokens: int = 0  # the minimum size
    features: frozenset[str] = frozenset()

    @classmethod
    def like(cls, demand: Demand) -> "Scope":
        """Returns the scope of calls from the same client, of the same kind, and of about the same size or larger."""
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
    """Which of a target's keys a request's next call may use, given the request's failures so far."""

    preferred: str | None = None  # overrides `Demand.preferred`
    avoided: frozenset[str] = frozenset()  # used only when no other key of their priority is free
    excluded: frozenset[str] = frozenset()
    charged: frozenset[str] = frozenset()  # a call on one of these draws on the client's retry budget
    rate_limits: int = 0  # how many rate limits the request has hit on this target
    may_probe: bool = True  # the call may go to a cooling key that is due for a probe
    last_resort: bool = False  # the call may use a key that is hanging or has a provisional cooldown
    max_priority: float = inf


ANY_KEY = KeyChoice()


class Room(NamedTuple):
    """The most that a call could grow to."""

    requests: float = inf
    tokens: float = inf

    def within(self, other: "Room") -> "Room":
        return Room(min(self.requests, other.requests), min(self.tokens, other.tokens))


class Barred(Enum):
    """Which other calls are blocked when one call finds no key. The queue uses it to decide who may overtake."""

    EVERYONE = auto()
    AS_LARGE = auto()  # calls at least as large; smaller ones could go, but would use the room that it waits for
    THIS_CLIENT = auto()  # the client's later calls, which would use the budget that this one waits for
    ONLY_THIS = auto()


class Unavailable(NamedTuple):
    """Why no key can take a call now."""

    until: float  # when a key becomes free; infinite if no key is worth waiting for
    reasons: Counter[Kind]  # the number of keys that are blocked for each reason
    barred: Barred = Barred.EVERYONE
    probe_at: float = inf  # when a key may be probed
    client_error: RotatorError | None = None  # set if the client's own limit blocks the call

    def outlasts(self, deadline: float) -> bool:
        """Returns True if no key will be free by the deadline. A busy key may be free at any moment, so it counts."""
        return self.until > deadline and not self.reasons[Kind.BUSY]

    @property
    def is_temporary(self) -> bool:
        return self.until < inf or self.reasons[Kind.BUSY] > 0
