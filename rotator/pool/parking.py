"""Keeps the keys that no call can use out of the rotation, so that the cost of a choice does not grow with the pool."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from math import inf

from rotator.failures.rules import SET_ASIDE, Kind
from rotator.model.key import Key
from rotator.pool.hold import Hold, LastResort


class WakeIndex:
    """Indexes the parked keys of all targets by what they wait on, such as a window or a concurrency cap."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, dict[tuple[Parking, Key], None]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, cause: Hashable, parking: "Parking", key: Key) -> None:
        self._waiting.setdefault(cause, {})[parking, key] = None

    def remove(self, cause: Hashable, parking: "Parking", key: Key) -> None:
        del self._waiting[cause][parking, key]
        if not self._waiting[cause]:
            del self._waiting[cause]

    def wake(self, causes: Iterable[Hashable]) -> list[Hashable]:
        """Unparks the keys that wait on these, and returns the names of their targets."""
        woken: dict[Hashable, None] = {}
        for cause in filter(self._waiting.__contains__, causes):
            for parking, key in list(self._waiting[cause]):
                parking.unpark(key)
                woken[parking.target] = None
        return list(woken)


class _Schedule:
    """A heap of parked keys, ordered by a time. An entry whose key has since been unparked is skipped."""

    def __init__(self, holds: dict[Key, Hold]) -> None:
        self._holds, self._order = holds, itertools.count()
        self._heap: list[tuple[float, int, Key, Hold]] = []

    def add(self, time: float, key: Key) -> None:
        heapq.heappush(self._heap, (time, next(self._order), key, self._holds[key]))
        if len(self._heap) > 2 * len(self._holds) + 64:
            self._heap = sorted(entry for entry in self._heap if self._holds.get(entry[2]) is entry[3])

    def first_time(self) -> float:
        while self._heap and self._holds.get(self._heap[0][2]) is not self._heap[0][3]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    def pop(self) -> Key:
        return heapq.heappop(self._heap)[2]


class Parking:
    """One target's parked keys. A key leaves when its hold ends, or when what the hold waits on changes."""

    def __init__(self, target: Hashable, index: WakeIndex, give_back: Callable[[Key, Hold], None]) -> None:
        self.target, self._index, self._give_back = target, index, give_back
        self.holds: dict[Key, Hold] = {}
        self.reasons: Counter[Kind] = Counter()
        self.due_for_probe: dict[Key, None] = {}
        self.last_resorts: dict[Key, None] = {}
        self._ends, self._probes = _Schedule(self.holds), _Schedule(self.holds)

    def park(self, key: Key, hold: Hold) -> None:
        self.holds[key] = hold
        self.reasons[hold.kind] += 1
        self._index.add(hold.waits_on, self, key)
        self._ends.add(hold.until, key)
        if hold.probe_at < hold.until:
            self._probes.add(hold.probe_at, key)
        if hold.last_resort is not LastResort.NOTHING:
            self.last_resorts[key] = None

    def unpark(self, key: Key) -> None:
        hold = self.holds.pop(key)
        self.reasons[hold.kind] -= 1
        self._index.remove(hold.waits_on, self, key)
        self.due_for_probe.pop(key, None)
        self.last_resorts.pop(key, None)
        self._give_back(key, hold)

    def advance(self, now: float) -> None:
        """Unparks the keys whose holds have ended, and notes those that may now be probed."""
        while self._ends.first_time() <= now:
            self.unpark(self._ends.pop())
        while self._probes.first_time() <= now:
            self.due_for_probe[self._probes.pop()] = None

    def has_any_due(self, now: float) -> bool:
        """Returns whether any key's hold has ended, or may be probed."""
        return bool(self.due_for_probe) or min(self._ends.first_time(), self._probes.first_time()) <= now

    def next_free(self) -> float:
        """Returns when the first hold ends, or infinity if every parked key is set aside."""
        is_worth_a_wait = any(count and kind not in SET_ASIDE for kind, count in self.reasons.items())
        return self._ends.first_time() if is_worth_a_wait else inf

    def next_probe(self) -> float:
        return self._probes.first_time()
