"""What a call asks of a key, and the answer when no key can give it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rotator.failures.rules import Kind


@dataclass(slots=True)
class Demand:
    """The size of a call, whose it is, and which keys may carry it. Keys go by their fingerprints."""

    requests: int = 1
    tokens: int = 1
    client: str = "default"
    preferred: str | None = None  # holds the conversation's prompt cache
    required: str | None = None  # issued what the request refers to
    avoided: set[str] = field(default_factory=set)  # used only when no other key is free
    excluded: set[str] = field(default_factory=set)


class Unavailable(NamedTuple):
    """Why no key can take a call now."""

    until: float  # when to look again; never, if no key is worth waiting for
    reasons: Counter[Kind]  # how many keys each holds back
    personal: bool = False  # another request might still be served

    def outlasts(self, deadline: float) -> bool:
        """A busy key may free at any moment, so it is always worth waiting for."""
        return self.until > deadline and not self.reasons[Kind.BUSY]
