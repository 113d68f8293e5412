"""Stand-ins for testing one rule at a time, with no event loop and no provider."""

from dataclasses import dataclass, field

from rotator import Settings
from rotator.clock import Clock
from rotator.failures.attempt_log import AttemptLog, FailedCall
from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import Demand
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.pool.ratelimit.history import CallSample
from rotator.pool.state import State

STATUSES = {Kind.RATE: 429, Kind.QUOTA: 429, Kind.BAD_KEY: 401, Kind.CALLER: 400, Kind.TIMEOUT: 504}


def error(kind, message="no", **fields):
    return ClassifiedError(kind, fields.pop("status", STATUSES.get(kind, 500)), message, **fields)


@dataclass(eq=False)
class View:
    """A target as the retry policy sees it. Each answer holds from, or until, the time that is given for it."""

    target: str = "p"
    key_count: int = 20
    demand: Demand = field(default_factory=Demand)
    has_answered: bool = False
    has_scarce_quota: bool = False
    open_until: float = 0
    budget_from: float = 0
    answered_at: float = -1
    paced: str = ""

    def has_key_other_than(self, keys):
        return self.key_count > len(keys)

    def is_breaker_open(self, now):
        return now < self.open_until

    def is_paced(self, key):
        return key in self.paced

    def has_retry_budget(self, now):
        return now >= self.budget_from

    def answered_client_since(self, time):
        return self.answered_at > time

    def control_key(self, excluded, as_cheap_as):
        return f"not {''.join(sorted(excluded))}, as cheap as {as_cheap_as}"


def failed(view, keys, cause, *, at=1.0, **fields):
    """A call on each key, which fails at that time."""
    cause = error(cause) if isinstance(cause, Kind) else cause
    return [FailedCall(view, key, cause, at - 0.5, at, **fields) for key in keys]


def log_of(*events, deadline=30):
    log = AttemptLog(7, 0.25, deadline)
    for event in events:
        log.events += event if isinstance(event, list) else [event]
    return log


def key(name, group=None):
    return Key(name, name, name, name, group or name)


class Replica(State):
    """One process's state, at a time that the test sets."""

    def __init__(self, time=1000.0, **settings):
        self.time = time
        super().__init__(Clock(lambda: self.time))
        self.configure(Settings(**settings))

    def tell(self, *others):
        entries = list(self.journal.take().entries.values())
        for other in others:
            other.receive(entries)


def sample(sent, tokens=1, *, refused=False, took=0.01, **fields):
    """A call that has ended."""
    fields = {"group": "a", "requests": 1} | fields
    return CallSample(sent=sent, tokens=tokens, heard=sent + took, ended=sent + took, refused=refused, **fields)
