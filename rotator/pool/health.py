"""How each key of one target has been doing: the evidence that blame goes by.

A key that is found at fault is a suspect, and carries one call at a time. Its next answer clears it. If
it is found at fault again, it rests. A key whose calls hang far past the usual time is passed over.

What only one client has seen counts only for that client, so that nobody can turn the pool against others.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from math import inf
from typing import NamedTuple

from rotator.failures.blame import Credit
from rotator.routing.provider import Provider

ANSWERING_FOR = 30.0  # seconds after an answer in which words alone do not rest a key
SUSPECT_FOR = 60.0  # unless it answers sooner
AVOIDED_FOR = 10.0  # by a client that has twice found it at fault, where no other client has
SHUNNED_FOR = 30.0  # after a caller gave up on it; this doubles each time
MAX_SHUN_SECONDS = 300.0
UNKNOWN_OVERDUE = 30.0  # seconds to first output that are too many for a target that has never answered
MIN_HANG_SECONDS = 0.4  # a caller who leaves sooner was just impatient
CLIENT_MEMORY = 300.0
DOUBTED_AFTER = 2  # unexplained refusals in a row
WITNESSES = 16  # how many keys of each sort are looked at for a second opinion


def holds_for(client: str, accusers: Collection[str]) -> bool:
    return client in accusers or len(accusers) > 1


class Standing(Enum):
    """Whether a key should get a client's next call."""

    GOOD = auto()
    AVOIDED = auto()  # only if no other key of its priority is free
    ON_TRIAL = auto()  # not until the call that it has is over
    SHUNNED = auto()  # only as a last resort


class _Pending(NamedTuple):
    """A call that has had no output yet."""

    started: float
    client: str


@dataclass(slots=True)
class _Trouble:
    """What has gone wrong on a key since its last answer."""

    since: float
    refusals: Counter[str] = field(default_factory=Counter)  # unexplained, by client
    unchecked: int = 0  # those of them that no other key has been seen to share
    convictions: int = 0
    convicted_at: float = -inf
    hangs: int = 0
    shunned_until: float = -inf
    accusers: set[str] = field(default_factory=set)


class Health:
    """The record of one target's keys, which go by their fingerprints."""

    def __init__(self) -> None:
        self._answered: OrderedDict[str, float] = OrderedDict()  # when its newest answered call began; newest last
        self._answered_at = -inf  # on any key
        self._pending: dict[str, dict[object, _Pending]] = {}  # oldest first
        self._trouble: dict[str, _Trouble] = {}
        self._clients: dict[str, float] = {}  # when each was last answered
        self._usual: float | None = None  # seconds to first output: it rises at once, and sinks slowly

    def sent(self, key: str, call: object, client: str, now: float) -> None:
        self._pending.setdefault(key, {})[call] = _Pending(now, client)

    def ended(self, key: str, call: object) -> None:
        if (pending := self._pending.get(key)) and pending.pop(call, None) and not pending:
            del self._pending[key]

    def answered(self, key: str, client: str, started: float, now: float) -> None:
        self._answered[key] = max(started, self._answered.pop(key, started))
        self._answered_at = self._clients[client] = now
        seconds = now - started
        self._usual = seconds if self._usual is None else max(seconds, 0.95 * self._usual + 0.05 * seconds)
        if (trouble := self._trouble.get(key)) and started >= trouble.since:
            del self._trouble[key]

    def refused(self, key: str, client: str, now: float) -> int:
        """Note a refusal that may not be the key's fault, and return how many are unchecked."""
        trouble = self._trouble.setdefault(key, _Trouble(now))
        trouble.refusals[client] += 1
        trouble.unchecked += 1
        return trouble.unchecked

    def convict(self, key: str, client: str, started: float, now: float) -> bool:
        """Another key answered what this one refused in a call begun at `started`. True if it should now rest."""
        if self.answered_after(key, started):
            return False  # it has answered since, so that was a passing fault
        trouble = self._trouble.setdefault(key, _Trouble(now))
        trouble.accusers.add(client)
        if started >= trouble.convicted_at:  # calls that failed together are one piece of evidence
            trouble.convictions, trouble.convicted_at = trouble.convictions + 1, now
        others = any(name != client and now < seen + CLIENT_MEMORY for name, seen in self._clients.items())
        return trouble.convictions > 1 and (len(trouble.accusers) > 1 or not others)

    def gave_up(self, key: str, client: str, started: float, now: float) -> bool:
        """A call was dropped before its first output. True if it had hung."""
        if now - started < MIN_HANG_SECONDS + 2 * (self._usual or 0) or self.answered_after(key, started):
            return False
        trouble = self._trouble.setdefault(key, _Trouble(now))
        trouble.accusers.add(client)
        if now >= trouble.shunned_until:
            trouble.shunned_until = now + min(SHUNNED_FOR * 2**trouble.hangs, MAX_SHUN_SECONDS)
            trouble.hangs = min(trouble.hangs + 1, 8)
        return True

    def standing(self, key: str, client: str, now: float) -> Standing:
        pending, trouble = self._pending.get(key), self._trouble.get(key)
        hung = self._hung(key, pending.values(), now) if pending else None
        accused = trouble is not None and holds_for(client, trouble.accusers)
        if trouble and accused and (now < trouble.shunned_until or (trouble.hangs and pending)):
            return Standing.SHUNNED
        if hung:
            agreed = (len(hung) > 1 and holds_for(client, set(hung))) or accused
            return Standing.SHUNNED if agreed else Standing.AVOIDED
        if trouble and now < trouble.convicted_at + SUSPECT_FOR and accused:
            if pending:
                return Standing.ON_TRIAL
            if trouble.convictions > 1 and now < trouble.convicted_at + AVOIDED_FOR:
                return Standing.AVOIDED
        return Standing.GOOD

    def accusers(self, key: str) -> set[str]:
        """The clients for whom its standing may be less than good."""
        waiting = {call.client for call in self._pending.get(key, {}).values()}
        return waiting | (self._trouble[key].accusers if key in self._trouble else set())

    def is_suspect(self, key: str) -> bool:
        trouble = self._trouble.get(key)
        return trouble is not None and trouble.convictions + trouble.hangs > 0

    def only_refuses(self, key: str, now: float) -> bool:
        """Whether it has refused several calls, and has answered none for a while."""
        trouble = self._trouble.get(key)
        return trouble is not None and trouble.refusals.total() >= DOUBTED_AFTER and not self.answering(key, now)

    def credit(self, key: str, started: float) -> Credit:
        """What the refusal of a call begun at `started` says about the request."""
        if self.answered_after(key, started):
            return Credit.PROVEN
        trouble = self._trouble.get(key)
        alone_in_refusing = trouble and trouble.unchecked >= DOUBTED_AFTER and self._answered_at > trouble.since
        if alone_in_refusing or self.is_suspect(key):
            return Credit.DOUBTED
        return Credit.GOOD if key in self._answered else Credit.NONE

    def vindicate(self, key: str, now: float) -> None:
        """What it last refused was the request's fault, so others' earlier answers say nothing against it."""
        if (trouble := self._trouble.get(key)) and not self.is_suspect(key):
            trouble.since, trouble.unchecked = now, 0

    def witness(self, provider: Provider, client: str, excluded: Collection[str]) -> str | None:
        """The key whose word on a request would count most. A paid one is asked once the free ones keep refusing."""
        recent = islice(reversed(self._answered), WITNESSES)
        firsts = (key.fingerprint for tier in provider.tiers.values() for key in tier[:WITNESSES])

        def doubt(key: str) -> tuple[bool, int, int, bool, int]:
            refusals = self._trouble[key].refusals[client] if key in self._trouble else 0
            priority = provider.by_fingerprint[key].priority
            return self.is_suspect(key), refusals // DOUBTED_AFTER, priority, key not in self._answered, refusals

        keys = [key for key in (*recent, *firsts) if key in provider.by_fingerprint and key not in excluded]
        return min(keys, key=doubt, default=None)

    def answering(self, key: str, now: float) -> bool:
        return now < self._answered.get(key, -inf) + ANSWERING_FOR

    def answered_after(self, key: str, started: float) -> bool:
        """Whether it has answered a call that was sent later."""
        return self._answered.get(key, -inf) > started

    def answered_since(self, time: float) -> bool:
        return self._answered_at > time

    def overdue(self, started: float, now: float) -> bool:
        """Whether a call with no output yet is far past the usual time."""
        return now - started > (UNKNOWN_OVERDUE if self._usual is None else MIN_HANG_SECONDS + 4 * self._usual)

    def forget(self, key: str) -> None:
        self._trouble.pop(key, None)

    def keep_only(self, keys: Collection[str]) -> None:
        """After a reload, forget the keys that have gone."""
        self._answered = OrderedDict((key, at) for key, at in self._answered.items() if key in keys)
        self._trouble = {key: trouble for key, trouble in self._trouble.items() if key in keys}

    def _hung(self, key: str, pending: Iterable[_Pending], now: float) -> list[str]:
        """The clients of a few overdue calls, if the key has answered nothing that was sent after them."""
        clients: list[str] = []
        for started, client in pending:
            if not self.overdue(started, now) or len(clients) == 4:
                break
            if started >= self._answered.get(key, -inf):
                clients.append(client)
        return clients
