"""Which keys are resting, why, and until when."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from rotator.failures.rules import SET_ASIDE, Kind
from rotator.failures.verdicts import Verdict
from rotator.model.key import Key
from rotator.pool.journal import Fact, Journal

MOST_COOLDOWNS = 100_000
PROBE_HOLD = 2.0  # refusals come quickly, so a probe that takes longer holds nobody back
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
    probe_until: float = 0.0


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
        self.switches: dict[str, Switch] = {}

    def of(self, key: Key) -> Iterator[tuple[str, Cooldown]]:
        for owner in {key.fingerprint, key.group}:
            yield from self._by_owner.get(owner, {}).items()

    def covering(self, key: Key, model: str) -> list[Cooldown]:
        own = self._by_owner.get(key.fingerprint)
        shared = self._by_owner.get(key.group) if key.group != key.fingerprint else None
        if not own and not shared:
            return []
        return [found for models in (own, shared) if models for name in ("", model) if (found := models.get(name))]

    def blocking(self, key: Key, model: str, now: float) -> tuple[float, Kind | None]:
        if self.switches and (switch := self.switches.get(key.fingerprint)) and switch.paused:
            return inf, Kind.PAUSED
        until, kind = now, None
        for cooldown in self.covering(key, model):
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

    def succeed(self, key: Key, model: str, started: float) -> None:
        """Only a call begun after a cooldown ended can clear it."""
        for owner in (key.fingerprint, key.group):
            if models := self._by_owner.get(owner):
                for name in ("", model):
                    if name in models and models[name].until <= started:
                        del models[name]
                        self._size -= 1

    def strike(self, key: Key, model: str, verdict: Verdict, started: float, now: float, set_aside: float) -> Cooldown:
        kind = verdict.kind
        owner = key.group if kind in (Kind.RATE, Kind.QUOTA, Kind.NO_CREDIT) else key.fingerprint
        model = "" if kind in (Kind.BAD_KEY, Kind.NO_CREDIT) else model
        old = self._by_owner.get(owner, {}).get(model)
        # Fifty calls that were refused together are one strike, not fifty.
        concurrent = old is not None and old.kind is kind and started <= old.since
        strikes = 1 if old is None or old.kind is not kind else old.strikes + (not concurrent)
        doubling = 2 ** min(strikes - 1, 6)
        if verdict.wait is not None and (kind not in SET_ASIDE or kind is Kind.NO_CREDIT):
            rest = max(verdict.wait, 0.05 * doubling)
        elif old and concurrent:
            return old
        elif kind is Kind.RATE:
            rest = doubling * random.uniform(1, 1.25)
        else:
            rest = min(set_aside, 30) if kind is Kind.NO_MODEL else set_aside * min(doubling, 4)
        cooldown = Cooldown(kind, now, now + rest, verdict.summary, strikes)
        if self._keep(owner, model, cooldown):
            self._journal.share(_fact(owner, model, cooldown))
        return cooldown

    def switch(self, key: Key, now: float, *, paused: bool, reset: bool) -> None:
        old = self.switches.get(key.fingerprint)
        if reset:
            owners = {key.fingerprint, key.group}
            self._journal.drop([f"cooldown|{o}|{model}" for o in owners for model in self._by_owner.get(o, {})])
        at = max(now, old.at + 0.001) if old else now
        fact = _switch_fact(
            key.fingerprint, Switch(at, paused, now if reset else old.reset_at if old else 0, key.group)
        )
        self.apply(fact)
        self._journal.share(fact)

    def apply(self, fact: Fact) -> bool:
        """Take in a fact from the store. True if it may have freed a key."""
        sort, owner, model = fact["name"].split("|", 2)
        if sort == "cooldown":
            self._keep(
                owner, model, Cooldown(Kind(fact["kind"]), fact["since"], fact["rank"], fact["detail"], fact["strikes"])
            )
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
        crowded = self._size >= MOST_COOLDOWNS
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
        if old is None and model and self._size >= 2 * MOST_COOLDOWNS:
            return False
        self._size += old is None
        models[model] = cooldown
        return True


def _fact(owner: str, model: str, cooldown: Cooldown) -> Fact:
    return {
        "name": f"cooldown|{owner}|{model}",
        "rank": cooldown.until,
        "expires": cooldown.until,
        "kind": cooldown.kind.value,
        "since": cooldown.since,
        "detail": cooldown.detail,
        "strikes": cooldown.strikes,
    }


def _switch_fact(owner: str, switch: Switch) -> Fact:
    return {
        "name": f"switch|{owner}|",
        "rank": switch.at,
        "expires": switch.at + REMEMBER_SWITCHES,
        "paused": switch.paused,
        "reset_at": switch.reset_at,
        "group": switch.group,
    }
