"""Which keys are resting, why, and until when."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import SET_ASIDE, Kind
from rotator.model.key import Key
from rotator.replication.journal import Fact, Journal

MAX_COOLDOWNS = 100_000
MAX_UNDONE = 1000
PROBE_HOLD = 2.0  # refusals come quickly, so a probe that takes longer holds nobody back
FIRST_FAILING_REST = 10.0
UNKNOWN_MODEL_REST = 30.0
REMEMBER_STRIKES = 3600
REMEMBER_SWITCHES = 366 * 86400


@dataclass(slots=True)
class Cooldown:
    """One rest of a key or a quota group."""

    kind: Kind
    since: float
    until: float
    detail: str = ""
    strikes: int = 1
    doubt: str = ""  # unless the rest is certain: a name for the request that caused it
    client: str = ""  # the only one that it holds for, until a second agrees
    probe_until: float = 0.0


class Cause(NamedTuple):
    """Why a key is to rest."""

    kind: Kind
    detail: str  # to store and show
    seconds: float | None  # None for the usual rest of that kind
    doubt: str = ""
    client: str = ""

    @classmethod
    def of(cls, verdict: ClassifiedError) -> "Cause":
        """Of the faults that set a key aside, only a lack of credit comes with a true time."""
        stated = max(verdict.wait, 1) if verdict.kind is Kind.NO_CREDIT and verdict.wait is not None else None
        return cls(verdict.kind, verdict.summary, stated)


@dataclass(slots=True)
class Switch:
    """An operator's last word on a key."""

    at: float
    paused: bool
    reset_at: float
    group: str


class Cooldowns:
    """Every rest and pause. Of two rests the later deadline wins, so replicas may hear of them in any order."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_owner: dict[str, dict[str, Cooldown]] = {}  # then by model; "" is every model
        self._size = 0
        self._resets: dict[str, float] = {}
        self._undone: dict[str, float] = {}  # a store may yet bring these back
        self.switches: dict[str, Switch] = {}

    def of(self, key: Key) -> Iterator[tuple[str, Cooldown]]:
        for owner in {key.fingerprint, key.group}:
            yield from self._by_owner.get(owner, {}).items()

    def covering(self, key: Key, model: str) -> list[Cooldown]:
        if not self._size:
            return []
        own = self._by_owner.get(key.fingerprint)
        shared = self._by_owner.get(key.group) if key.group != key.fingerprint else None
        if not own and not shared:
            return []
        return [found for models in (own, shared) if models for name in ("", model) if (found := models.get(name))]

    def blocking(self, key: Key, model: str, now: float, client: str | None = None) -> tuple[float, Kind | None]:
        """Until when the key rests for this client or, with none named, for any."""
        if self.switches and (switch := self.switches.get(key.fingerprint)) and switch.paused:
            return inf, Kind.PAUSED
        until, kind = now, None
        for cooldown in self.covering(key, model):
            if cooldown.client and client not in (None, cooldown.client):
                continue
            if cooldown.until > until:
                until, kind = cooldown.until, cooldown.kind
            elif kind is None and cooldown.probe_until > until:
                until, kind = cooldown.probe_until, Kind.BUSY
        return until, kind

    def admit(self, key: Key, model: str, now: float) -> None:
        """A key back from a long rest carries one call until that call is answered."""
        for cooldown in self.covering(key, model):
            if cooldown.kind is not Kind.RATE:
                cooldown.probe_until = now + PROBE_HOLD

    def succeed(self, key: Key, model: str, started: float) -> str:
        """Only a call begun after a cooldown ended can clear it, or if it is in doubt, after it began.

        Returns its doubt, if it had one.
        """
        doubt = ""
        if not self._size:
            return doubt
        for owner in (key.fingerprint, key.group):
            if models := self._by_owner.get(owner):
                for name in ("", model):
                    if (found := models.get(name)) and started >= (found.since if found.doubt else found.until):
                        doubt = models.pop(name).doubt or doubt
                        self._size -= 1
        return doubt

    def rest(self, key: Key, model: str, cause: Cause, started: float, now: float, set_aside: float) -> None:
        """Rest a key, or its group, for a call that began at `started`."""
        kind = cause.kind
        owner = key.group if kind in (Kind.RATE, Kind.QUOTA, Kind.NO_CREDIT) else key.fingerprint
        model = "" if kind in (Kind.BAD_KEY, Kind.NO_CREDIT) else model
        old = self._by_owner.get(owner, {}).get(model)
        strikes, client = 1, cause.client
        if old and old.kind is kind:
            if old.client != client and now < old.until:
                client = old.client = ""
            # Fifty calls that were refused together are one strike, not fifty.
            together = started <= old.since and now < old.until
            if together and cause.seconds is None:
                return
            strikes = old.strikes if together else old.strikes + 1
        seconds = _usual_rest(kind, strikes, set_aside) if cause.seconds is None else cause.seconds
        cooldown = Cooldown(kind, now, now + seconds, cause.detail, strikes, cause.doubt, client)
        # Callers can invent any number of model names, so those are not worth storing.
        if self._keep(owner, model, cooldown) and kind is not Kind.NO_MODEL:
            self._journal.share(_fact(owner, model, cooldown))

    def confirm(self, key: Key, model: str, doubt: str) -> None:
        """Another key answered the request that caused this key's rest."""
        for owner in {key.fingerprint, key.group}:
            for name, cooldown in self._by_owner.get(owner, {}).items():
                if name in ("", model) and cooldown.doubt == doubt and cooldown.kind is not Kind.NO_MODEL:
                    cooldown.doubt = cooldown.client = ""
                    cooldown.until += 0.001  # so that it outranks itself
                    self._journal.share(_fact(owner, name, cooldown))

    def appeal(self, keys: Iterable[Key], model: str, now: float) -> Key | None:
        """End the oldest rest that is in doubt. Its key then carries one call, as after any rest."""
        doubted = {}
        for key in keys:
            rests = [cooldown for cooldown in self.covering(key, model) if cooldown.until > now]
            if rests and all(cooldown.doubt for cooldown in rests) and self.blocking(key, model, now)[1] != Kind.PAUSED:
                doubted[key] = rests
        if not doubted:
            return None
        key = min(doubted, key=lambda key: doubted[key][0].since)
        for cooldown in doubted[key]:
            cooldown.until, cooldown.probe_until = now, 0.0
        return key

    def undo(self, doubt: str, now: float) -> bool:
        """Lift every rest that one request caused. True if there was any."""
        lifted = [
            (owner, model)
            for owner, models in self._by_owner.items()
            for model, cooldown in models.items()
            if cooldown.doubt == doubt
        ]
        for owner, model in lifted:
            del self._by_owner[owner][model]
        self._size -= len(lifted)
        self._undone[doubt] = now
        if len(self._undone) > MAX_UNDONE:
            del self._undone[next(iter(self._undone))]
        self._journal.drop([f"cooldown|{owner}|{model}" for owner, model in lifted])
        return bool(lifted)

    def switch(self, key: Key, now: float, *, paused: bool, reset: bool) -> None:
        old = self.switches.get(key.fingerprint) or Switch(-inf, False, 0, key.group)
        if reset:
            owners = {key.fingerprint, key.group}
            self._journal.drop([f"cooldown|{o}|{model}" for o in owners for model in self._by_owner.get(o, {})])
        switch = Switch(max(now, old.at + 0.001), paused, now if reset else old.reset_at, key.group)
        fact = _switch_fact(key.fingerprint, switch)
        self.apply(fact)
        self._journal.share(fact)

    def apply(self, fact: Fact) -> bool:
        """Take in a fact from the store. True if it may have freed a key."""
        sort, owner, model = fact["name"].split("|", 2)
        if sort == "cooldown":
            self._keep(owner, model, _cooldown(fact))
        elif sort == "switch" and (owner not in self.switches or self.switches[owner].at < fact["rank"]):
            switch = self.switches[owner] = Switch(fact["rank"], fact["paused"], fact["reset_at"], fact["group"])
            for cleared in {owner, switch.group}:
                self._resets[cleared] = max(switch.reset_at, self._resets.get(cleared, 0))
                models = self._by_owner.get(cleared, {})
                self._by_owner[cleared] = {name: c for name, c in models.items() if c.since > switch.reset_at}
            return True
        return False

    def facts(self, now: float) -> Iterator[Fact]:
        for owner, models in self._by_owner.items():
            yield from (_fact(owner, model, cooldown) for model, cooldown in models.items() if cooldown.until > now)
        yield from (_switch_fact(owner, switch) for owner, switch in self.switches.items())

    def sweep(self, now: float) -> None:
        """Forget what is long over, and if that is not enough, the models that keys do not have."""
        crowded = self._size >= MAX_COOLDOWNS
        for owner, models in list(self._by_owner.items()):
            for model, cooldown in list(models.items()):
                spare = crowded and model and (cooldown.kind in SET_ASIDE or cooldown.until < now)
                if spare or cooldown.until < now - REMEMBER_STRIKES:
                    del models[model]
            if not models:
                del self._by_owner[owner]
        self._size = sum(map(len, self._by_owner.values()))

    def _keep(self, owner: str, model: str, cooldown: Cooldown) -> bool:
        models = self._by_owner.setdefault(owner, {})
        old = models.get(model)
        if (old and old.until >= cooldown.until) or cooldown.since <= self._resets.get(owner, -inf):
            return False
        if cooldown.doubt and cooldown.since <= self._undone.get(cooldown.doubt, -inf):
            return False
        if old is None and model and self._size >= 2 * MAX_COOLDOWNS:
            return False
        self._size += old is None
        models[model] = cooldown
        return True


def _usual_rest(kind: Kind, strikes: int, set_aside: float) -> float:
    doubling = 2.0 ** min(strikes - 1, 6)
    if kind is Kind.NO_MODEL:
        return min(UNKNOWN_MODEL_REST, set_aside)
    if kind is Kind.FAILING:
        return min(FIRST_FAILING_REST * doubling, set_aside)
    return set_aside * min(doubling, 4)


def _fact(owner: str, model: str, cooldown: Cooldown) -> Fact:
    return {
        "name": f"cooldown|{owner}|{model}",
        "rank": cooldown.until,
        "expires": cooldown.until,
        "kind": cooldown.kind.value,
        "since": cooldown.since,
        "detail": cooldown.detail,
        "strikes": cooldown.strikes,
        "doubt": cooldown.doubt,
        "client": cooldown.client,
    }


def _cooldown(fact: Fact) -> Cooldown:
    kind, doubt, client = Kind(fact["kind"]), fact.get("doubt", ""), fact.get("client", "")
    return Cooldown(kind, fact["since"], fact["rank"], fact["detail"], fact["strikes"], doubt, client)


def _switch_fact(owner: str, switch: Switch) -> Fact:
    return {
        "name": f"switch|{owner}|",
        "rank": switch.at,
        "expires": switch.at + REMEMBER_SWITCHES,
        "paused": switch.paused,
        "reset_at": switch.reset_at,
        "group": switch.group,
    }
