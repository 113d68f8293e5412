"""What was wrong with each key when it was last tried. A rest ends by itself, but that does not mend a key."""

from collections.abc import Iterator
from typing import NamedTuple

from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.replication.journal import Fact, Journal

VERSION = 1
REMEMBER = 30 * 86400
_OF_THE_WHOLE_KEY = frozenset({Kind.BAD_KEY, Kind.NO_CREDIT})
_LASTING = _OF_THE_WHOLE_KEY | {Kind.NO_ACCESS, Kind.FAILING}


class Fault(NamedTuple):
    """A failure that waiting is unlikely to cure."""

    kind: Kind
    detail: str
    model: str  # empty for every model


class Faults:
    """One fact for each key that has had a fault: the fault, or that it is over. It holds no call back."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._facts: dict[str, Fact] = {}  # by fingerprint
        self._open: dict[str, Fault] = {}

    def of(self, key: Key, model: str) -> Fault | None:
        fault = self._open.get(key.fingerprint)
        return fault if fault and fault.model in ("", model) else None

    def last(self, key: Key) -> Fault | None:
        """On any model."""
        return self._open.get(key.fingerprint)

    def note(self, key: Key, model: str, kind: Kind, detail: str, now: float, doubt: str = "") -> None:
        if kind in _LASTING:
            model = "" if kind in _OF_THE_WHOLE_KEY else model
            self._share(key.fingerprint, now, {"kind": kind.value, "detail": detail, "model": model, "doubt": doubt})

    def answered(self, key: Key, model: str, started: float, now: float) -> None:
        """Only a call that began after the fault shows that it is over."""
        if self._open and self.of(key, model) and started >= self._facts[key.fingerprint]["rank"]:
            self.clear(key, now)

    def clear(self, key: Key, now: float) -> None:
        if key.fingerprint in self._open:
            self._share(key.fingerprint, now, {})

    def undo(self, doubt: str, now: float) -> None:
        """One request, and not the keys, turned out to be the cause of these."""
        for key in [key for key in self._open if self._facts[key].get("doubt") == doubt]:
            self._share(key, now, {})

    def apply(self, fact: Fact) -> None:
        key = fact["name"].split("|")[1]
        if fact["version"] != VERSION or (key in self._facts and self._facts[key]["rank"] >= fact["rank"]):
            return
        self._facts[key] = fact
        self._open.pop(key, None)
        if "kind" in fact:
            self._open[key] = Fault(Kind(fact["kind"]), fact["detail"], fact["model"])

    def facts(self) -> Iterator[Fact]:
        return iter(self._facts.values())

    def sweep(self, now: float) -> None:
        self._facts = {key: fact for key, fact in self._facts.items() if fact["expires"] > now}
        self._open = {key: fault for key, fault in self._open.items() if key in self._facts}

    def _share(self, key: str, now: float, fields: dict[str, str]) -> None:
        old = self._facts.get(key)
        rank = max(now, old["rank"] + 1e-6) if old else now
        fact = {"name": f"fault|{key}|", "rank": rank, "expires": now + REMEMBER, "version": VERSION}
        self.apply(fact | fields)
        self._journal.share(fact | fields)
