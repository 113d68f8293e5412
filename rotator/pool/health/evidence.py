"""Keeps this process's recent results for each of one target's keys. Keys are identified by fingerprint."""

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

ANSWERING_FOR = 30.0  # seconds after an answer during which only a certain error sets the key aside
UNKNOWN_OVERDUE = 30.0  # seconds without output before a call is overdue, if the target has never answered
MIN_HANG_SECONDS = 0.4  # a caller who leaves sooner was just impatient
DOUBTED_AFTER = 2  # unexplained errors in a row, after which the key itself is suspected
CONTROL_KEYS = 16  # candidates for a control key: this many recent answerers, and this many of each priority


class Rank(Enum):
    """The order of preference among keys that are free to take a call."""

    FIRST = auto()
    SECOND = auto()  # only if no other key of its priority is free
    LAST = auto()  # only as a last resort


class _Pending(NamedTuple):
    """A call that has had no output yet."""

    started: float
    client: str


@dataclass(slots=True)
class _KeyRecord:
    """The recent results of one key."""

    answered: float = -inf  # when its newest answered call began
    max_tokens: int = 0  # the size of the largest call that it has answered
    features: frozenset[str] = frozenset()  # all features of the calls that it has answered
    pending: dict[object, _Pending] = field(default_factory=dict)  # oldest first
    failures: FailureRates = field(default_factory=FailureRates)  # counts only failures attributed to the key
    # `errors` counts the key's unexplained errors since its last answer, by client. `unchecked` counts those since
    # another key last failed the same request.
    errors: Counter[str] = field(default_factory=Counter)
    unchecked: int = 0
    unchecked_since: float = inf

    def has_answered_like(self, demand: Demand) -> bool:
        return demand.tokens <= max(self.max_tokens, SMALL_PROMPT) and demand.features <= self.features


_UNUSED = _KeyRecord()


class Evidence:
    """Judges from recent results which keys are hanging, how far to trust an error, and which key to retry on."""

    def __init__(self) -> None:
        self._keys: defaultdict[str, _KeyRecord] = defaultdict(_KeyRecord)
        self._answering: dict[str, None] = {}  # the last few keys that answered, the newest last
        self._clients: dict[str, float] = {}  # when each was last answered
        self.answered_at = -inf  # the time of the latest answer on any key
        # The token count of a call that several keys failed. It is cleared once a call that large is answered.
        self._too_large = inf
        self._usual: float | None = None  # the usual seconds to first output; it rises at once and decays slowly

    # Queries

    def rank(self, key: str, demand: Demand, now: float) -> Rank:
        """Returns the key's rank for this call.

        A key is SECOND if it has an overdue call, or if it is a suspect and already has a call waiting for output. It
        is LAST if it has several overdue calls, or has one and is a suspect.
        """
        record = self._keys.get(key)
        if record is None or not record.pending:
            return Rank.FIRST
        is_suspect = bool(record.failures) and record.failures.of(demand) > SUSPECT_ABOVE
        if not (hung := self._clients_of_hung_calls(record, now)):
            return Rank.SECOND if is_suspect else Rank.FIRST
        # If all the overdue calls are one client's, the key ranks last only for that client.
        is_agreed = len(hung) > 1 and (demand.client in hung or len(set(hung)) > 1)
        return Rank.LAST if is_agreed or is_suspect else Rank.SECOND

    def trust(self, key: str, demand: Demand, error: ClassifiedError, started: float) -> Trust:
        """Returns how far the key's error can be trusted as evidence against the request.

        `started` is when the failed call began. The error must already have been counted.
        """
        record = self._record(key)
        fails_alone = record.unchecked > DOUBTED_AFTER and self.answered_at > record.unchecked_since
        is_less_able = error.client_error is ClientError.UNSUITED and self._may_suit_another_key(record, demand)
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
        """Returns the best key to retry on: the one most likely to be healthy, so that its reply shows who is at fault.

        A key of a later priority, such as a paid one, is chosen only once the earlier ones keep failing.
        """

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
        """Returns the key's failure rates, for reading only. To record a failure, use `failures_to_change`."""
        return self._record(key).failures

    def clients_with_own_rank(self, key: str) -> set[str]:
        """Returns the clients for which the key may rank lower than for others.

        They have a call waiting for output on the key, or the key has been failing their calls.
        """
        record = self._record(key)
        failed = {scope.client for scope in record.failures.above(SUSPECT_ABOVE)} if record.pending else set()
        return failed | {call.client for call in record.pending.values()}

    def answered_after(self, key: str, started: float) -> bool:
        """Returns whether the key has answered a call that was sent after `started`."""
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
        """Returns whether a call that is abandoned now, with no output, waited long enough to count as a hang."""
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
        """Counts an error that may not be the key's fault. Returns True if it is the key's first unchecked error."""
        record = self._keys[key]
        record.errors[client] += 1
        record.unchecked, record.unchecked_since = record.unchecked + 1, min(record.unchecked_since, now)
        return record.unchecked == 1

    def on_request_at_fault(self, key: str, demand: Demand, now: float) -> None:
        """Records that other keys failed the same request, so this key's error was probably not its own fault."""
        self._keys[key].unchecked, self._keys[key].unchecked_since = 0, now
        if not self._record(key).has_answered_like(demand):
            self._too_large = min(self._too_large, Scope.like(demand).tokens or inf)

    def failures_to_change(self, key: str) -> FailureRates:
        return self._keys[key].failures

    def forget(self, key: str) -> None:
        """Clears the key's failures and errors, but keeps its pending calls and the time of its last answer."""
        if record := self._keys.get(key):
            self._keys[key] = _KeyRecord(record.answered, pending=record.pending)

    def keep_only(self, keys: Collection[str]) -> None:
        """Forgets the keys that a reload has removed."""
        for key in [key for key in self._keys if key not in keys]:
            del self._keys[key]

    def _record(self, key: str) -> _KeyRecord:
        return self._keys.get(key, _UNUSED)

    def _may_suit_another_key(self, record: _KeyRecord, demand: Demand) -> bool:
        """Returns whether this key has never answered a call of this size or kind, and another key might."""
        if record.has_answered_like(demand):
            return False
        is_untried_size = max(record.max_tokens, SMALL_PROMPT) < demand.tokens < self._too_large
        return is_untried_size or any(self._record(key).has_answered_like(demand) for key in self._answering)

    def _clients_of_hung_calls(self, record: _KeyRecord, now: float) -> list[str]:
        """Returns the client of each overdue call, up to four.

        A call is skipped if the key has answered a later one.
        """
        clients: list[str] = []
        for started, client in record.pending.values():
            if not self.is_overdue(started, now) or len(clients) == 4:
                break
            if started >= record.answered:
                clients.append(client)
        return clients
