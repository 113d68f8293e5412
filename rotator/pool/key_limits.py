"""Applies the declared limits and budgets of one target's keys."""

from math import inf

from rotator.failures.demand import Demand, Room
from rotator.failures.rules import Kind
from rotator.limits.declared import Limit, Unit, limits_of
from rotator.limits.estimate import CostEstimate, estimate_cost
from rotator.limits.windows import RECHECK_RESERVED, Debit, Windows
from rotator.model.key import Key
from rotator.model.price import MICRODOLLARS
from rotator.model.usage import Size
from rotator.pool.hold import Hold
from rotator.routing.provider import Provider
from rotator.routing.tariffs import budgets_of, has_budget, tariff_of

# Token counting has limits of its own, so it is scheduled as a model of its own.
UNMETERED = "#count"

_DETAILS = {
    Kind.UNPRICED: "The {} budget cannot count its calls until the model is given a price.",
    Kind.UNAFFORDABLE: "Its smallest call costs more than the whole {} budget.",
}


class KeyLimits:
    """What one configuration declares for one provider and model."""

    def __init__(self, provider: Provider, model: str, windows: Windows) -> None:
        self._provider, self._model, self._windows = provider, model, windows
        self.tariff = tariff_of(provider, model)
        self.apply = (provider.may_limit(model) or has_budget(provider)) and not model.endswith(UNMETERED)
        self._by_key: dict[Key, list[Limit]] = {}

    def of(self, key: Key) -> list[Limit]:
        if not self.apply:
            return []  # in a large pool, each table by key costs CPU cache misses
        if (limits := self._by_key.get(key)) is None:
            provider, model = self._provider, self._model
            limits = limits_of(key.group, model, provider.limits(key, model), provider.profile.day_zone)
            for (owner, models), budgets in budgets_of(provider, key, model).items():
                limits += limits_of(owner, models, budgets, "UTC")
            self._by_key[key] = limits
        return limits

    def minute_totals(self) -> dict[str, int]:
        """Returns what all keys together may send in a minute, in each unit that every key has a limit in."""
        groups = {key.group: key for key in self._provider.keys} if self.apply else {}
        declared = [self._provider.limits(key, self._model) for key in groups.values()]
        names = [name for name in ("rpm", "tpm") if declared and all(name in limits for limits in declared)]
        return {name: sum(limits[name] for limits in declared) for name in names}

    def hold(self, key: Key, demand: Demand, now: float) -> Hold | None:
        """Returns the hold of the limit that is last to have room for the call."""
        estimate = self._estimate(demand)
        free_at, limit = self._windows.free_at(self.of(key), demand.requests, demand.tokens, now, estimate)
        if limit is None:
            return None
        kind = _kind_of_wait(limit, estimate, free_at - now)
        return Hold(free_at, kind, limit.window, _DETAILS.get(kind, "Declared {} is used up.").format(limit.name))

    def debit(self, key: Key, demand: Demand, now: float) -> list[Debit]:
        if not self.apply:
            return []
        return self._windows.debit(self.of(key), demand.requests, demand.tokens, now, self._estimate(demand))

    def room(self, debits: list[Debit], now: float) -> Room:
        """Returns the most that the call with these debits could grow to."""
        room, price = Room(), self.tariff.price
        for debit in debits:
            left = self._windows.left(debit.limit, now) + debit.amount
            if debit.limit.unit is Unit.REQUESTS:
                room = room.within(Room(requests=left))
            elif debit.limit.unit is Unit.TOKENS:
                room = room.within(Room(tokens=left))
            elif price and price.rates and price.rates.input:
                room = room.within(Room(tokens=left / MICRODOLLARS / price.rates.input))
        return room

    def _estimate(self, demand: Demand) -> CostEstimate:
        return estimate_cost(demand.size or Size(demand.tokens, units=1), self.tariff)


def _kind_of_wait(limit: Limit, estimate: CostEstimate, seconds: float) -> Kind:
    if seconds == inf and limit.unit is Unit.MONEY:
        return Kind.UNPRICED if estimate.money.prompt == inf else Kind.UNAFFORDABLE
    if seconds == inf:
        return Kind.TOO_BIG
    if not limit.zone:
        return Kind.RATE
    return Kind.BUSY if seconds < 2 * RECHECK_RESERVED else Kind.QUOTA
