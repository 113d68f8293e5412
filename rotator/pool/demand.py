"""What a call asks of a key, and the answer when no key can give it."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from rotator.failures.rules import Kind
from rotator.model.usage import Size


@dataclass(slots=True)
class Demand:
    """The size of a call, whose it is, and which keys may carry it. Keys go by their fingerprints."""

    requests: int = 1
    tokens: int = 1
    client: str = "default"
    size: Size | None = None  # for limits that reserve output; without it, the call has none
    ticket: int = 0  # its request's place in arrival order
    refusals: int = 0  # the 429s that its request has drawn so far
    preferred: str | None = None  # holds the conversation's prompt cache, or makes the best witness
    required: str | None = None  # issued what the request refers to
    avoided: frozenset[str] = frozenset()  # used only when no other of their priority is free
    excluded: frozenset[str] = frozenset()
    last_resort: bool = False  # a key that seems to hang is better than none

    def allows(self, key: str) -> bool:
        return key not in self.excluded and self.required in (None, key)


class Room(NamedTuple):
    """The most that a call could grow to."""

    requests: float
    tokens: float


class Barred(Enum):
    """Who else would find no key."""

    EVERYONE = auto()
    AS_LARGE = auto()  # room is filling up for this call, and smaller ones would take it
    ONLY_THIS = auto()


class Unavailable(NamedTuple):
    """Why no key can take a call now."""

    until: float  # when to look again; never, if no key is worth waiting for
    reasons: Counter[Kind]  # how many keys each holds back
    barred: Barred = Barred.EVERYONE

    def outlasts(self, deadline: float) -> bool:
        """A busy key may free at any moment, so it is always worth waiting for."""
        return self.until > deadline and not self.reasons[Kind.BUSY]
