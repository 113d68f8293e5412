"""Remembers how each of one target's keys has been doing, in this process. Keys go by their fingerprints."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from rotator.failures.attempt_log import Trust
from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import SMALL_PROMPT, Demand, Scope
from rotator.failures.rules import ClientError
from rotator.pool.health.failure_rates import SUSPECT_ABOVE, FailureRates
from rotator.routing.provider import Provider

ANSWERING_FOR = 30.0  # seconds after an answer in which words alone do not cool a key
UNKNOWN_OVERDUE = 30.0  # seconds to first output that are too many for a target that has never answered
MIN_HANG_SECONDS = 0.4  # a caller who leaves sooner was just impatient
DOUBTED_AFTER = 2  # unexplained errors in a row
CONTROL_KEYS = 16  # of each sort are looked at for a second opinion


class Rank(Enum):
    """How willingly a key that nothing holds is given a call."""

    FIRST = auto()
    SECOND = auto()  # only if no other key of its priority is free
    LAST = auto()  # only as a last resort


class _Pending(NamedTuple):
    """A call that has had no output yet."""

    started: float
    client: str


@dataclass(slots=True)
class _KeyRecord:
    """How one key has been doing."""

    answered: float = -inf  # when its newest answered call began
    max_tokens: int = 0  # of the calls that it has answered
    features: frozenset[str] = frozenset()  # likewise
    pending: dict[object, _Pending] = field(default_factory=dict)  # oldest first
    failures: FailureRates = field(default_factory=FailureRates)  # of calls that were shown to be its own fault
    # Its unexplained errors since its last answer: by client, and those that no other key was seen to share.
    errors: Counter[str] = field(default_factory=Counter)
    unchecked: int = 0
    unchecked_since: float = inf

    def has_answered_like(self, demand: Demand) -> bool:
        return demand.tokens <= max(self.max_tokens, SMALL_PROMPT) and demand.features <= self.features


_UNUSED = _KeyRecord()


class Evidence:
    """Answers which key to believe, which to ask for a second opinion, and which seems to hang."""

    def __init__(self) -> None:
        self._keys: defaultdict[str, _KeyRecord] = defaultdict(_KeyRecord)
        self._answering: dict[str, None] = {}  # the last few keys that answered, the newest last
        self._clients: dict[str, float] = {}  # when each was last answered
        self.answered_at = -inf  # on any key
        self._too_large = inf  # the tokens of a call that several keys failed, if none as large has been answered
        self._usual: float | None = None  # seconds to first output: it rises at once, and sinks slowly

    # Queries

    def rank(self, key: str, demand: Demand, now: float) -> Rank:
        """Returns SECOND for a suspect key that already has a call, and LAST for one whose calls hang."""
        record = self._keys.get(key)
        if record is None or not record.pending:
            return Rank.FIRST
        is_suspect = bool(record.failures) and record.failures.of(demand) > SUSPECT_ABOVE
        if not (hung := self._clients_of_hung_calls(record, now)):
            return Rank.SECOND if is_suspect else Rank.FIRST
        # What only one client's calls show holds only for that client.
        is_agreed = len(hung) > 1 and (demand.client in hung or len(set(hung)) > 1)
        return Rank.LAST if is_agreed or is_suspect else Rank.SECOND

    def trust(self, key: str, demand: Demand, error: ClassifiedError, started: float) -> Trust:
        """Returns what the error of a call begun at `started` says about its request. The error is counted already."""
        record = self._record(key)
        fails_alone = record.unchecked > DOUBTED_AFTER and self.answered_at > record.unchecked_since
        is_less_able = error.client_error is ClientError.UNSUITED and self._may_have_abler_key(record, demand)
        if record.failures.of(demand) > SUSPECT_ABOVE:
            return Trust.DOUBTED
        if is_less_able:
            return Trust.UNTESTED
        if record.answered > started:
            return Trust.PROVEN
        if fails_alone:
            return Trust.DOUBTED
        return Trust.GOOD if record.answered > -inf else Trust.UNKNOWN

    def control_key(
        self, provider: Provider, demand: Demand, excluded: Collection[str], max_priority: float = inf
    ) -> str | None:
        """Returns the key whose reply would count most. A paid one is asked once the free ones keep failing."""

        def doubt(key: str) -> tuple[bool, int, int, bool, bool, int]:
            record, priority = self._record(key), provider.by_fingerprint[key].priority
            is_suspect, errors = record.failures.of(demand) > SUSPECT_ABOVE, record.errors[demand.client]
            is_untested = record.answered == -inf
            return (
                is_suspect,
                errors // DOUBTED_AFTER,
                priority,
                is_untested,
                not record.has_answered_like(demand),
                errors,
            )

        firsts = (key.fingerprint for tier in provider.tiers.values() for key in tier[:CONTROL_KEYS])
        keys = filter(None, map(provider.by_fingerprint.get, (*reversed(self._answering), *firsts)))
        allowed = [key.fingerprint for key in keys if key.fingerprint not in excluded and key.priority <= max_priority]
        return min(allowed, key=doubt, default=None)

    def failures(self, key: str) -> FailureRates:
        """Returns the key's failure rates, to read."""
        return self._record(key).failures

    def clients_with_own_rank(self, key: str) -> set[str]:
        """Returns those for whom the key may rank lower than for others: they wait for it, or it has failed them."""
        record = self._record(key)
        failed = {scope.client for scope in record.failures.above(SUSPECT_ABOVE)} if record.pending else set()
        return failed | {call.client for call in record.pending.values()}

    def answered_after(self, key: str, started: float) -> bool:
        """Returns whether the key has answered a call that was sent later."""
        return self._record(key).answered > started

    def is_answering(self, key: str, now: float) -> bool:
        return self.answered_after(key, now - ANSWERING_FOR)

    def answered_client_since(self, client: str, time: float) -> bool:
        return self._clients.get(client, -inf) > time

    def only_fails(self, key: str, now: float) -> bool:
        """Returns whether the key has failed several calls, and has answered none for a while."""
        return self._record(key).errors.total() >= DOUBTED_AFTER and not self.is_answering(key, now)

    def is_overdue(self, started: float, now: float) -> bool:
        """Returns whether a call with no output yet is far past the usual time."""
        return now - started > (UNKNOWN_OVERDUE if self._usual is None else MIN_HANG_SECONDS + 4 * self._usual)

    def has_hung(self, key: str, started: float, now: float) -> bool:
        """Returns whether a call that is dropped now, with no output, took long enough to count against its key."""
        return now - started >= MIN_HANG_SECONDS + 2 * (self._usual or 0) and not self.answered_after(key, started)

    # Events

    def on_sent(self, key: str, call: object, client: str, now: float) -> None:
        self._keys[key].pending[call] = _Pending(now, client)

    def on_ended(self, key: str, call: object) -> None:
        self._record(key).pending.pop(call, None)

    def on_first_output(self, key: str, call: object, demand: Demand, started: float, now: float) -> None:
        record, seconds = self._keys[key], now - started
        record.pending.pop(call, None)
        record.answered, record.max_tokens = max(record.answered, started), max(record.max_tokens, demand.tokens)
        if demand.tokens >= self._too_large:
            self._too_large = inf
        if demand.features:
            record.features |= demand.features
        if record.errors and started >= record.unchecked_since:
            record.errors, record.unchecked, record.unchecked_since = Counter(), 0, inf
        self._answering.pop(key, None)
        self._answering[key] = None
        if len(self._answering) > CONTROL_KEYS:
            del self._answering[next(iter(self._answering))]
        self.answered_at = self._clients[demand.client] = now
        self._usual = seconds if self._usual is None else max(seconds, 0.95 * self._usual + 0.05 * seconds)

    def on_unexplained_error(self, key: str, client: str, now: float) -> bool:
        """Counts an error that may not be the key's fault. Returns True if it is the first that is unchecked."""
        record = self._keys[key]
        record.errors[client] += 1
        record.unchecked, record.unchecked_since = record.unchecked + 1, min(record.unchecked_since, now)
        return record.unchecked == 1

    def on_request_at_fault(self, key: str, demand: Demand, now: float) -> None:
        """Notes that other keys failed the call that this one last failed."""
        self._keys[key].unchecked, self._keys[key].unchecked_since = 0, now
        if not self._record(key).has_answered_like(demand):
            self._too_large = min(self._too_large, Scope.like(demand).tokens or inf)

    def failures_to_change(self, key: str) -> FailureRates:
        return self._keys[key].failures

    def forget(self, key: str) -> None:
        if record := self._keys.get(key):
            self._keys[key] = _KeyRecord(record.answered, pending=record.pending)

    def keep_only(self, keys: Collection[str]) -> None:
        """Forgets the keys that a reload has removed."""
        for key in [key for key in self._keys if key not in keys]:
            del self._keys[key]

    def _record(self, key: str) -> _KeyRecord:
        return self._keys.get(key, _UNUSED)

    def _may_have_abler_key(self, record: _KeyRecord, demand: Demand) -> bool:
        """Returns whether the call is of a size or kind that this key has never answered, and that another may."""
        if record.has_answered_like(demand):
            return False
        is_untried_size = max(record.max_tokens, SMALL_PROMPT) < demand.tokens < self._too_large
        return is_untried_size or any(self._record(key).has_answered_like(demand) for key in self._answering)

    def _clients_of_hung_calls(self, record: _KeyRecord, now: float) -> list[str]:
        """Returns the clients of a few overdue calls, if the key has answered nothing that was sent after them."""
        clients: list[str] = []
        for started, client in record.pending.values():
            if not self.is_overdue(started, now) or len(clients) == 4:
                break
            if started >= record.answered:
                clients.append(client)
        return clients
