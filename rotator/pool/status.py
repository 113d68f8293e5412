"""Defines the words for a key's state, on the dashboard, in the admin API and in the metrics."""

from enum import StrEnum
from typing import Any, NamedTuple

from rotator.failures.rules import Kind
from rotator.model.words import in_words
from rotator.pool.health.key_health import KeyState

LONG_COOLDOWN = 300  # seconds; a key with a cooldown at least this long needs attention

Row = dict[str, Any]


class Condition(StrEnum):
    """How a key is doing, from the best to the worst. Each condition belongs to one `KeyState`."""

    READY = "ready"
    PARTLY_READY = "partly_ready"  # it fails, or has a long cooldown, on some models in use or kinds of request
    SUSPECT = "suspect"  # it has failed where another key answered
    ON_TRIAL = "on_trial"  # it failed when last tried, and its next call shows whether it works again
    BUSY = "busy"  # its calls in flight fill its concurrency cap or a limit
    COOLING = "cooling"
    SET_ASIDE = "set_aside"
    PAUSED = "paused"


STATES = tuple(state.value for state in KeyState)
_PART_OF = {Condition.PARTLY_READY: "ready", Condition.SUSPECT: "ready", Condition.BUSY: "cooling"}
_STATE = {condition: _PART_OF.get(condition, condition.value) for condition in Condition}
_RANK = {condition: rank for rank, condition in enumerate(Condition)}
_URGENCY = {Condition.SET_ASIDE: 3, Condition.ON_TRIAL: 3, Condition.SUSPECT: 2}


class HiddenFault(NamedTuple):
    """A fault in a key that can still be used."""

    kind: Kind | None
    detail: str | None = None


class Status(NamedTuple):
    """The condition of a key for one model, or for all that are in use, and its cause."""

    condition: Condition
    reason: Kind | None = None
    detail: str | None = None
    seconds_left: float = 0  # 0 if the end is unknown
    only_for: str | None = None  # a client, if the others may still use the key
    in_doubt: bool = False  # the cooldown is provisional, and is probed early if a request finds no other key
    hidden_fault: HiddenFault | None = None  # a fault that the condition does not show

    @property
    def state(self) -> str:
        return _STATE[self.condition]

    @property
    def urgency(self) -> int:
        """How much attention the key needs, from 0 (none) to 3."""
        if self.condition is Condition.ON_TRIAL and self.reason is Kind.QUOTA:
            return 0  # its quota has just renewed
        is_long = self.condition is Condition.COOLING and self.seconds_left >= LONG_COOLDOWN
        return _URGENCY.get(self.condition, 2 if self.hidden_fault else int(is_long))

    @property
    def badness(self) -> tuple[int, float]:
        """A sort key that orders statuses from the best to the worst."""
        return _RANK[self.condition], self.seconds_left

    @property
    def words(self) -> str:
        """The text that a search for keys is matched against."""
        fault = self.hidden_fault
        reason, detail = (fault.kind, fault.detail) if fault else (self.reason, self.detail)
        return f"{in_words(self.condition)} {reason or ''} {in_words(reason)} {detail or ''}"

    def state_fields(self) -> Row:
        return {"state": self.state, "condition": self.condition.value}

    def cause_fields(self) -> Row:
        return {
            "reason": self.reason.value if self.reason else None,
            "detail": self.detail,
            "seconds_left": self.seconds_left,
            "only_for": self.only_for,
            "in_doubt": self.in_doubt,
        }


READY = Status(Condition.READY)
