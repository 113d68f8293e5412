"""The state of each key, for people to read. Whether a key may be used is asked of the scheduler, never worked out."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from math import inf
from typing import Any, NamedTuple

from rotator.failures.rules import SET_ASIDE, Kind
from rotator.limits.declared import Limit, Unit
from rotator.limits.windows import Windows
from rotator.model.key import Key
from rotator.model.price import MICRODOLLARS
from rotator.pool.pool import Pool
from rotator.pool.rotation import UNMETERED, Hold
from rotator.pool.upstream import Upstream
from rotator.routing.provider import Provider

MOST_MODELS = 20
LONG_REST = 300  # seconds, from which a cooling key needs attention
ANY_MODEL = ""  # stands for a model that the key has never been asked for

Row = dict[str, Any]


class Condition(StrEnum):
    """How a key is doing, from the best to the worst. Each is part of one of the four states."""

    READY = "ready"
    BUSY = "busy"  # it has as many calls as it may
    SUSPECT = "suspect"  # it has failed where another key answered
    COOLING = "cooling"
    FAILED_LAST_TIME = "failed_last_time"  # its rest is over, and it has not answered since
    SET_ASIDE = "set_aside"
    PAUSED = "paused"


_BADNESS = {condition: rank for rank, condition in enumerate(Condition)}
_STATES = {
    Condition.READY: "ready",
    Condition.SUSPECT: "ready",
    Condition.FAILED_LAST_TIME: "ready",
    Condition.BUSY: "cooling",
    Condition.COOLING: "cooling",
    Condition.SET_ASIDE: "set_aside",
    Condition.PAUSED: "paused",
}
STATES = tuple(dict.fromkeys(_STATES.values()))
_URGENCY = {Condition.SET_ASIDE: 4, Condition.FAILED_LAST_TIME: 3, Condition.SUSPECT: 2}
_BY_LIMIT = {
    Kind.UNPRICED: "The {} budget cannot count its calls until the model is given a price.",
    Kind.UNAFFORDABLE: "Its smallest call costs more than the whole {} budget.",
}


class Status(NamedTuple):
    """The condition of a key for one model, and its cause."""

    condition: Condition
    reason: Kind | None = None
    detail: str | None = None
    seconds_left: float = 0  # 0 where no time can be told
    only_for: str | None = None  # a client, if the others may still use the key

    @property
    def state(self) -> str:
        """It is "ready" exactly if the key can be leased."""
        return _STATES[self.condition]

    @property
    def urgency(self) -> int:
        """0 if it needs no attention."""
        if self.condition is Condition.COOLING and self.seconds_left >= LONG_REST:
            return 1
        return _URGENCY.get(self.condition, 0)

    def cause(self) -> Row:
        reason = self.reason.value if self.reason else None
        return {"reason": reason, "detail": self.detail, "seconds_left": self.seconds_left, "only_for": self.only_for}


_READY = Status(Condition.READY)


class ProviderReport:
    """Reports on the keys of one provider.

    A key has a status for each model in use: one that the provider has answered, or that was asked for and that the
    key has trouble with. Its overall status is the best of those, so it is ready while it can serve any of them.
    """

    def __init__(self, pool: Pool, provider: Provider, served_elsewhere: list[str], only_model: str = "") -> None:
        """`served_elsewhere` are models that have answered in other processes, or before a restart."""
        self._pool, self._state, self.provider, self._only_model = pool, pool.state, provider, only_model
        asked = {model: up for (name, model), up in reversed(pool.upstreams.items()) if name == provider.name}
        served = [model for model, upstream in asked.items() if upstream.served] + served_elsewhere
        self._served = [only_model] if only_model else _metered(served)
        self._unserved = _metered(model for model in asked if model not in self._served)
        self._upstreams: dict[str, Upstream] = {}

    @property
    def has_limits(self) -> bool:
        return any(self._upstream(model).rotation.limited for model in [ANY_MODEL, *self._served, *self._unserved])

    def overall(self, key: Key, now: float) -> Status:
        statuses = []
        for _, status in self._in_use(key, now):
            if status is _READY:
                return status
            statuses.append(status)
        return min(statuses, key=_badness) if statuses else self.status(key, ANY_MODEL, now)

    def status(self, key: Key, model: str, now: float) -> Status:
        upstream = self._upstream(model)
        if hold := upstream.holds(key, now):
            return self._held(key, model, hold, now)
        if fault := self._state.faults.of(key, model):
            return Status(Condition.FAILED_LAST_TIME, fault.kind, fault.detail)
        if upstream.health.is_suspect(key.fingerprint):
            return Status(Condition.SUSPECT, Kind.FAILING)
        return _READY

    def limits(self, key: Key) -> list[Limit]:
        """The declared limits that its report may show."""
        models = [ANY_MODEL, *self._served, *self._unserved]
        return [limit for model in models for limit in self._upstream(model).rotation.limits(key)]

    def describe(self, key: Key, now: float) -> Row:
        overall, general = self.overall(key, now), self.status(key, ANY_MODEL, now)
        budgets = [limit for limit in self._upstream(ANY_MODEL).rotation.limits(key) if limit.unit is Unit.MONEY]
        models = [model for model, _ in self._in_use(key, now)]
        if not self._only_model:
            models += self._resting(key, now) + [name for name in self._unserved if self._upstream(name).outage.active]
        rows = [row for model in dict.fromkeys(models) if (row := self._model_row(key, model, general, budgets, now))]
        rows.sort(key=lambda row: row["reason"] is None)
        return {
            "label": key.label,
            "provider": self.provider.name,
            "group": key.group.partition(":")[2] or None,
            "priority": key.priority,
            "state": overall.state,
            "condition": overall.condition.value,
            "attention": overall.urgency > 0,
            **general.cause(),
            "other_models": general.state,
            "in_flight": self._state.in_flight[key.fingerprint],
            "quota": [quota(limit, self._state.windows, now) for limit in budgets],
            "models": rows[:MOST_MODELS],
            "models_omitted": len(rows[MOST_MODELS:]),
        }

    def learned(self, key: Key, now: float) -> list[Row]:
        """What providers' headers have told this process, which no store knows."""
        quotas = {model: self._upstream(model).pacer.describe(key.group, now)["quota"] for model in self._served}
        return [{"model": model, "quota": quota} for model, quota in quotas.items() if quota]

    def _upstream(self, model: str) -> Upstream:
        if model not in self._upstreams:
            # Looking must not count as use, or a model that is only looked at would push out one that is called.
            known = self._pool.upstreams.get((self.provider.name, model))
            newest = self._pool.snapshot.providers.get(self.provider.name, self.provider)
            self._upstreams[model] = known or self._pool.upstream(newest, model)
        return self._upstreams[model]

    def _in_use(self, key: Key, now: float) -> Iterator[tuple[str, Status]]:
        for model in self._served:
            yield model, self.status(key, model, now)
        if self._only_model:
            return
        fault = self._state.faults.last(key)
        others = _metered([*self._resting(key, now), fault.model if fault else ANY_MODEL, *self._unserved])
        general = self.status(key, ANY_MODEL, now) if others else _READY
        for model in others:
            # A name that no key has answered and that this key does not know is most likely a caller's typing error.
            status = self.status(key, model, now)
            if model not in self._served and status != general and status.reason is not Kind.NO_MODEL:
                yield model, status

    def _resting(self, key: Key, now: float) -> list[str]:
        """The models for which the key has a rest of their own."""
        return [model for model, rest in self._state.cooldowns.of(key) if model and rest.until > now][: 2 * MOST_MODELS]

    def _held(self, key: Key, model: str, hold: Hold, now: float) -> Status:
        if hold.kind is Kind.PAUSED:
            fault = self._state.faults.of(key, model)
            return Status(Condition.PAUSED, fault.kind, fault.detail) if fault else Status(Condition.PAUSED)
        if hold.kind is Kind.BUSY:
            return Status(Condition.BUSY, hold.kind)
        seconds_left = hold.until - now if hold.until < inf else 0
        condition = Condition.COOLING if seconds_left and hold.kind not in SET_ASIDE else Condition.SET_ASIDE
        if hold.limit:
            detail = _BY_LIMIT.get(hold.kind, "Declared {} is used up.").format(hold.limit.name)
            return Status(condition, hold.kind, detail, seconds_left)
        for cooldown in self._state.cooldowns.covering(key, model):
            if cooldown.until == hold.until:
                return Status(condition, hold.kind, cooldown.detail, seconds_left, cooldown.client or None)
        detail = "It is used only as a last resort." if hold.kind is Kind.HANGING else "Held to its learned limit."
        return Status(condition, hold.kind, detail, seconds_left)

    def _model_row(self, key: Key, model: str, general: Status, budgets: list[Limit], now: float) -> Row | None:
        """None if there is nothing to say of the model that has not been said of the key."""
        upstream, status = self._upstream(model), self.status(key, model, now)
        learned = upstream.pacer.describe(key.group, now)
        limits = [limit for limit in upstream.rotation.limits(key) if limit not in budgets]
        quotas = [quota(limit, self._state.windows, now) for limit in limits] + learned.pop("quota")
        if group := learned.get("shared_account"):
            alone = self.provider.by_fingerprint.get(group)
            learned["shared_account"] = alone.label if alone else group.rpartition(":")[2]
        if upstream.outage.active:
            learned["outage"] = True
        if status == general and not quotas and not learned:
            return None
        own = _READY if status == general else status
        standing = {"state": status.state, "condition": status.condition.value}
        return {"model": model, **standing, **own.cause(), "quota": quotas, **learned}


def _metered(models: Iterable[str]) -> list[str]:
    return [model for model in dict.fromkeys(models) if model and not model.endswith(UNMETERED)][:MOST_MODELS]


def _badness(status: Status) -> tuple[bool, int, float]:
    return status.state != "ready", _BADNESS[status.condition], status.seconds_left


def quota(limit: Limit, windows: Windows, now: float) -> Row:
    """A declared limit, and what is left of it. Money is in dollars."""
    row = {"name": limit.name, "limit": limit.amount, "left": windows.left(limit, now), "learned": False}
    if limit.unit is Unit.MONEY:
        row |= {"limit": limit.amount / MICRODOLLARS, "left": windows.left(limit, now) / MICRODOLLARS}
        row["of_provider"] = "|provider:" in limit.window  # all of its keys draw on it
    return row
