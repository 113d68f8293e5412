"""The words in which a key's state is told, on the dashboard, in the admin API and in the metrics."""

from enum import StrEnum
from typing import Any, NamedTuple

from rotator.failures.rules import Kind
from rotator.pool.faults import Fault

LONG_REST = 300  # seconds, from which a cooling key needs attention

Row = dict[str, Any]


class Condition(StrEnum):
    """How a key is doing, from the best to the worst. Each is part of one state."""

    READY = "ready"
    PARTLY_READY = "partly_ready"  # it failed on one of the models in use
    SUSPECT = "suspect"  # it has failed where another key answered
    ON_TRIAL = "on_trial"  # it failed when last tried, and its next call shows whether it has mended
    BUSY = "busy"  # it has as many calls as it may
    COOLING = "cooling"
    SET_ASIDE = "set_aside"
    PAUSED = "paused"


STATES = ("ready", "on_trial", "cooling", "set_aside", "paused")  # a key can be leased in just the first two
_PART_OF = {Condition.PARTLY_READY: "ready", Condition.SUSPECT: "ready", Condition.BUSY: "cooling"}
_STATE = {condition: _PART_OF.get(condition, condition.value) for condition in Condition}
_RANK = {condition: rank for rank, condition in enumerate(Condition)}
_URGENCY = {Condition.SET_ASIDE: 3, Condition.ON_TRIAL: 3, Condition.SUSPECT: 2}


class Status(NamedTuple):
    """The condition of a key for one model, or for all that are in use, and its cause."""

    condition: Condition
    reason: Kind | None = None
    detail: str | None = None
    seconds_left: float = 0  # 0 where no time can be told
    only_for: str | None = None  # a client, if the others may still use the key
    in_doubt: bool = False  # the rest is cut short if a request finds no other key
    hidden_fault: Fault | None = None  # one that the condition does not show

    @property
    def state(self) -> str:
        return _STATE[self.condition]

    @property
    def urgency(self) -> int:
        """0 if it needs no attention."""
        is_long = self.condition is Condition.COOLING and self.seconds_left >= LONG_REST
        return _URGENCY.get(self.condition, 2 if self.hidden_fault else int(is_long))

    @property
    def badness(self) -> tuple[int, float]:
        return _RANK[self.condition], self.seconds_left

    @property
    def words(self) -> str:
        """What a search finds it by."""
        reason, detail = self.hidden_fault[:2] if self.hidden_fault else (self.reason, self.detail)
        return f"{reason or ''} {detail or ''}"

    def standing(self) -> Row:
        return {"state": self.state, "condition": self.condition.value}

    def cause(self) -> Row:
        return {
            "reason": self.reason.value if self.reason else None,
            "detail": self.detail,
            "seconds_left": self.seconds_left,
            "only_for": self.only_for,
            "in_doubt": self.in_doubt,
        }


READY = Status(Condition.READY)
