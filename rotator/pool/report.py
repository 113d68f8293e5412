"""Builds the status report for each key. It asks the rotation whether a key is usable, so the two always agree."""

from collections.abc import Iterable, Iterator, Mapping
from math import inf

from rotator.failures.demand import Demand
from rotator.failures.rules import SET_ASIDE, Kind
from rotator.limits.declared import Limit, Period, Unit
from rotator.limits.windows import Windows
from rotator.model.key import Key
from rotator.model.price import MICRODOLLARS
from rotator.pool.health.cooldowns import Cooldown
from rotator.pool.health.failure_rates import SUSPECT_ABOVE
from rotator.pool.health.key_health import KeyState, state_of
from rotator.pool.hold import Hold, LastResort
from rotator.pool.key_limits import UNMETERED
from rotator.pool.pool import Pool
from rotator.pool.status import READY, Condition, HiddenFault, Row, Status
from rotator.pool.upstream import Upstream
from rotator.routing.budgets import shared_budgets
from rotator.routing.provider import Provider

MAX_MODELS = 20
ANY_MODEL = ""  # stands for a model that the key has never been asked for

_FAULTS = SET_ASIDE - {Kind.NO_MODEL, Kind.HANGING}


class ProviderReport:
    """Reports on the keys of one provider.

    A key has a status for each model in use. A model is in use if the provider has answered for it, or if it was
    requested and the key has trouble with it. The key's overall status is the best of those, so it is ready while it
    can serve any of them.
    """

    def __init__(self, pool: Pool, provider: Provider, on_record: Mapping[str, bool], only_model: str = "") -> None:
        """`on_record` has the models that any process has lately been asked for, and whether each was served."""
        self._pool, self._state, self.provider, self._only_model = pool, pool.state, provider, only_model
        here = {model: bool(up.served) for (name, model), up in pool.upstreams.items() if name == provider.name}
        asked = [*reversed(here.items()), *((provider.model_id(model), served) for model, served in on_record.items())]
        self.served = [only_model] if only_model else _metered(model for model, served in asked if served)
        self._unserved = [] if only_model else _metered(model for model, _ in asked if model not in self.served)
        self.shared_budgets = shared_budgets(provider)
        self._upstreams: dict[str, Upstream] = {}
        breakers = {model: self._upstream(model).health.breaker for model in [*self.served, *self._unserved]}
        self._failing = [model for model, breaker in breakers.items() if breaker.is_failing]
        self.has_limits = any(self._upstream(model).rotation.declared.has_limits for model in [ANY_MODEL, *breakers])

    def overall(self, key: Key, now: float) -> Status:
        """Returns the key's best status over the models in use, marked with any fault that this would hide."""
        best = self._best(key, now)
        if best.condition in (Condition.ON_TRIAL, Condition.SET_ASIDE, Condition.PAUSED):
            return best
        if not (hidden := next(self._hidden_faults(key, now), None)):
            return best
        if best is not READY:
            return best._replace(hidden_fault=hidden)
        is_down = hidden.kind is Kind.DOWN and set(self.served) <= set(self._failing)
        return Status(Condition.SUSPECT if is_down else Condition.PARTLY_READY, hidden_fault=hidden)

    def status(self, key: Key, model: str, now: float) -> Status:
        """Returns the key's status for one model."""
        upstream = self._upstream(model)
        cooldowns = [one for one in self._state.health.on_model(key, model) if state_of(one, now) is not KeyState.READY]
        if hold := upstream.hold(key, now):
            return _held(hold, cooldowns, now)
        # Any remaining cooldown has ended, or applies only to large prompts or to other kinds of request.
        for cooldown in cooldowns:
            if cooldown.scope.covers(Demand(client=cooldown.scope.client)):
                return Status(Condition.ON_TRIAL, cooldown.kind, cooldown.detail)
            if cooldown.kind in SET_ASIDE and now < cooldown.until:
                if upstream.health.evidence.answered_after(key.fingerprint, cooldown.since):
                    hidden = HiddenFault(cooldown.kind, cooldown.detail)
                    return Status(Condition.PARTLY_READY, cooldown.kind, cooldown.detail, hidden_fault=hidden)
                return Status(Condition.SET_ASIDE, cooldown.kind, cooldown.detail, cooldown.until - now)
        if upstream.health.evidence.failures(key.fingerprint).above(SUSPECT_ABOVE):
            return Status(Condition.SUSPECT, Kind.FAILING)
        return READY

    def limits(self, key: Key) -> list[Limit]:
        """Returns the declared limits that the key's report may show."""
        models = [*self.served, *self._unserved]
        return self._budgets(key) + [
            limit for model in models for limit in self._upstream(model).rotation.declared.of(key)
        ]

    def describe(self, key: Key, now: float) -> Row:
        """Returns the key's row for the admin API, with a row for each model that has something to report."""
        overall, general = self.overall(key, now), self.status(key, ANY_MODEL, now)
        models = [model for model, _ in self._in_use(key, now)]
        if not self._only_model:
            models += self._cooling(key, now) + self._failing
        rows = [row for model in dict.fromkeys(models) if (row := self._model_row(key, model, general, now))]
        rows.sort(key=lambda row: row["reason"] is None)
        return {
            "label": key.label,
            "provider": self.provider.name,
            "group": key.group.partition(":")[2] or None,
            "priority": key.priority,
            **overall.state_fields(),
            "attention": overall.urgency > 0,
            **general.cause_fields(),
            "other_models": general.state,
            "in_flight": self._state.in_flight[key.fingerprint],
            "limits": self.provider.limits(key, ANY_MODEL),
            "quota": [quota(limit, self._state.windows, now) for limit in self._budgets(key)],
            "models": rows[:MAX_MODELS],
            "models_omitted": len(rows[MAX_MODELS:]),
        }

    def describe_budgets(self, now: float) -> list[Row]:
        """Returns a row for each budget that all of the provider's keys share."""
        windows = self._state.windows
        return [quota(limit, windows, now) | {"models": glob or None} for limit, glob in self.shared_budgets.items()]

    def learned(self, key: Key, now: float) -> list[Row]:
        """Returns the key's quotas by model, as rate-limit headers showed them to this process. No store has these."""
        quotas = {model: self._upstream(model).learned.describe(key.group, now)["quota"] for model in self.served}
        return [{"model": model, "quota": quota} for model, quota in quotas.items() if quota]

    def _upstream(self, model: str) -> Upstream:
        if model not in self._upstreams:
            newest = self._pool.snapshot.providers.get(self.provider.name, self.provider)
            self._upstreams[model] = self._pool.peek(newest, model)
        return self._upstreams[model]

    def _budgets(self, key: Key) -> list[Limit]:
        """Returns the key's own budgets, which cover all models."""
        limits = self._upstream(ANY_MODEL).rotation.declared.of(key)
        return [limit for limit in limits if limit.unit is Unit.MONEY and limit not in self.shared_budgets]

    def _best(self, key: Key, now: float) -> Status:
        statuses = []
        for _, status in self._in_use(key, now):
            if status is READY:
                return status
            statuses.append(status)
        return min(statuses, key=lambda status: status.badness) if statuses else self.status(key, ANY_MODEL, now)

    def _hidden_faults(self, key: Key, now: float) -> Iterator[HiddenFault]:
        """Yields the faults that the key's best status may hide."""
        for fault in self._faults(key, now):
            if fault.model in (ANY_MODEL, *self.served):
                yield HiddenFault(fault.kind, fault.detail)
        if len(self.served) > 1 and (self.has_limits or self._state.health.has_record_of(key)):
            for status in (self.status(key, model, now) for model in self.served):
                if status.condition is Condition.COOLING and status.urgency:
                    yield HiddenFault(status.reason, status.detail)
        if any(model in self.served for model in self._failing) or (self._failing and not self.served):
            yield HiddenFault(Kind.DOWN)

    def _in_use(self, key: Key, now: float) -> Iterator[tuple[str, Status]]:
        for model in self.served:
            yield model, self.status(key, model, now)
        if self._only_model:
            return
        faulty = (fault.model for fault in self._faults(key, now))
        others = _metered([*self._cooling(key, now), *faulty, *self._unserved])
        general = self.status(key, ANY_MODEL, now) if others else READY
        for model in others:
            # A name that no key has answered and that this key does not know is most likely a caller's typing error.
            status = self.status(key, model, now)
            if model not in self.served and status != general and status.reason is not Kind.NO_MODEL:
                yield model, status

    def _cooling(self, key: Key, now: float) -> list[str]:
        """Returns the models for which the key has a model-specific cooldown."""
        return [one.model for one in self._state.health.of(key) if one.model and one.until > now][: 2 * MAX_MODELS]

    def _faults(self, key: Key, now: float) -> list[Cooldown]:
        """Returns the key's failures that waiting is unlikely to cure, and that no answer has disproved."""
        return [one for one in self._state.health.of(key) if one.kind in _FAULTS and now < one.forgotten_at]

    def _model_row(self, key: Key, model: str, general: Status, now: float) -> Row | None:
        """Returns the key's row for one model, or None if it would add nothing to the key's `general` status."""
        upstream, status = self._upstream(model), self.status(key, model, now)
        learned = upstream.learned.describe(key.group, now)
        limits = [limit for limit in upstream.rotation.declared.of(key) if limit.unit is not Unit.MONEY]
        quotas = [quota(limit, self._state.windows, now) for limit in limits] + learned.pop("quota")
        if group := learned.get("shared_account"):
            alone = self.provider.by_fingerprint.get(group)
            learned["shared_account"] = alone.label if alone else group.rpartition(":")[2]
        if model in self._failing:
            learned["outage"] = True
        if status == general and not quotas and not learned:
            return None
        own = READY if status == general else status
        return {"model": model, **status.state_fields(), **own.cause_fields(), "quota": quotas, **learned}


def _held(hold: Hold, cooldowns: list[Cooldown], now: float) -> Status:
    if hold.kind is Kind.PAUSED:
        fault = next((cooldown for cooldown in cooldowns if cooldown.kind in _FAULTS), None)
        return Status(Condition.PAUSED, fault.kind, fault.detail) if fault else Status(Condition.PAUSED)
    if hold.kind is Kind.BUSY:
        return Status(Condition.BUSY, hold.kind)
    seconds_left = hold.until - now if hold.until < inf else 0
    condition = Condition.COOLING if seconds_left and hold.kind not in SET_ASIDE else Condition.SET_ASIDE
    only_for, provisional = hold.scope.client.partition("#")[0] or None, hold.last_resort is LastResort.PROBE
    return Status(condition, hold.kind, hold.detail, seconds_left, only_for, provisional)


def _metered(models: Iterable[str]) -> list[str]:
    return [model for model in dict.fromkeys(models) if model and not model.endswith(UNMETERED)][:MAX_MODELS]


def quota(limit: Limit, windows: Windows, now: float) -> Row:
    """Returns a row for a declared limit. `left` includes what is reserved, and money is in dollars."""
    row: Row = {"name": limit.name, "limit": limit.amount, "left": windows.left(limit, now), "learned": False}
    if limit.reserves:
        window = windows.by_name.get(limit.window)
        row["reserved"] = window.all_reserved(now) if window else 0
    if limit.unit is Unit.MONEY:
        row |= {name: row[name] / MICRODOLLARS for name in ("limit", "left", "reserved")}
    if limit.period is not Period.MINUTE:
        row["renews"] = limit.expiry(now)
    return row
