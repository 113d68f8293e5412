"""Records what has happened to one request. It is the request's only retry state."""

from collections.abc import Collection, Hashable, Mapping
from enum import Enum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import Demand, Unavailable


class TargetView(Protocol):
    """A read-only view of one of a request's targets, for the retry policy."""

    @property
    def target(self) -> Hashable: ...

    @property
    def demand(self) -> Demand: ...

    @property
    def key_count(self) -> int: ...

    @property
    def has_answered(self) -> bool:
        """Whether the model has ever answered, and so is known to exist."""

    @property
    def has_scarce_quota(self) -> bool:
        """Whether a declared limit is so small that even calls to untried keys must be rationed."""

    def has_key_other_than(self, keys: Collection[str]) -> bool:
        """Returns whether the target has any key other than these."""

    def is_breaker_open(self, now: float) -> bool: ...

    def is_paced(self, key: str) -> bool:
        """Returns whether the key is held to a limit that was learned from its refusals."""

    def has_retry_budget(self, now: float) -> bool: ...

    def answered_client_since(self, time: float) -> bool:
        """Returns whether any key has since answered another request of the same client."""

    def control_key(self, excluded: Collection[str], as_cheap_as: str | None) -> str | None:
        """Returns the key most likely to be healthy.

        If `as_cheap_as` names a key, the priority is no later than its.
        """


V = TypeVar("V", bound=TargetView)


class Trust(Enum):
    """How far a key's error can be trusted as evidence against the request, judging by the key's recent results."""

    UNKNOWN = auto()  # it has never answered
    UNTESTED = auto()  # it has never answered a call so large, or of this kind, and another key may
    DOUBTED = auto()  # it fails calls like this one, which other keys answer
    GOOD = auto()  # it has been answering
    PROVEN = auto()  # it has answered a call that was sent after this one


class FailedCall(NamedTuple, Generic[V]):
    """An upstream call that gave no output."""

    view: V
    key: str
    error: ClassifiedError
    began: float
    ended: float
    trust: Trust = Trust.GOOD
    holds_key: bool = True  # any stated wait applies to the key, and not only to this request
    was_probe: bool = False
    was_charged: bool = False  # it was charged to the retry budget
    has_rewrite: bool = False  # the error names a change to the request that may get it accepted
    is_divisible: bool = False  # it is a batch that can be split in two, which is better than resending it
    is_suspected: bool = False  # it is part of a larger call that was found to be at fault
    jitter: float = 1.0  # a random factor for the pause that follows


class NoKey(NamedTuple):
    """A wait for a key that ended without one."""

    unavailable: Mapping[Hashable, Unavailable]  # by target
    retry_at: float  # when a key that had failed could be retried, as known when the wait began
    was_last_resort: bool


class Rewritten(NamedTuple):
    """Records that the request was rewritten for one target. That target's earlier errors then no longer count."""

    target: Hashable


class AttemptLog(Generic[V]):
    """The append-only list of one request's failed calls, failed waits and rewrites. Times use the pool's clock."""

    __slots__ = ("began", "cut_by", "deadline", "events", "number")

    def __init__(self, number: int, began: float, deadline: float, cut_by: frozenset[str] = frozenset()) -> None:
        """`number` is the request's place in the order of arrival, and `cut_by` the keys that broke off its answer."""
        self.number, self.began, self.deadline, self.cut_by = number, began, deadline, cut_by
        self.events: list[FailedCall[V] | NoKey | Rewritten] = []

    @property
    def calls(self) -> list[FailedCall[V]]:
        return [event for event in self.events if isinstance(event, FailedCall)]

    @property
    def rewrites(self) -> int:
        return sum(isinstance(event, Rewritten) for event in self.events)

    def by_target(self) -> dict[Hashable, list[FailedCall[V]]]:
        """Returns each target's failed calls since the request was last rewritten for it, oldest first."""
        calls: dict[Hashable, list[FailedCall[V]]] = {}
        for event in self.events:
            if isinstance(event, FailedCall):
                calls.setdefault(event.view.target, []).append(event)
            elif isinstance(event, Rewritten):
                del calls[event.target]
        return calls


def last_of_each_key(calls: list[FailedCall[V]]) -> list[FailedCall[V]]:
    """Returns each key's last call, the newest last."""
    last: dict[str, FailedCall[V]] = {}
    for call in calls:
        last.pop(call.key, None)
        last[call.key] = call
    return list(last.values())
