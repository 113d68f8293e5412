"""Applies the declared limits and budgets of one target: those of its keys, and those of the client that calls it."""

from collections import Counter
from math import inf

from rotator.failures.demand import Barred, Demand, Room, Unavailable
from rotator.failures.rules import Kind
from rotator.limits.declared import Limit, Period, Unit, limits_of
from rotator.limits.errors import over_limit
from rotator.limits.estimate import MAX_ERROR, estimate_cost
from rotator.limits.windows import CallSize, Debit, Shortfall, ShortfallReason
from rotator.model.key import Key
from rotator.model.usage import Size
from rotator.pool.hold import Hold
from rotator.pool.state import State
from rotator.routing.budgets import budgets_of, has_budget
from rotator.routing.provider import Provider

# This suffix is added to a model's name for token counting, which providers limit separately.
UNMETERED = "#count"

_DETAILS = {
    Kind.UNPRICED: "The {} budget cannot count its calls until the model is given a price.",
    Kind.UNAFFORDABLE: "Its smallest call costs more than the whole {} budget.",
    Kind.UNCOUNTED: "The state store is unreachable, so what is left of the {} budget is unknown.",
    Kind.BUSY: "Calls under way have reserved what is left of {}.",
}


class KeyLimits:
    """The limits and budgets that one configuration declares for one provider and model."""

    def __init__(self, provider: Provider, model: str, state: State) -> None:
        self._provider, self._model, self._state, self._windows = provider, model, state, state.windows
        self._is_metered = not model.endswith(UNMETERED)
        self.has_limits = (provider.may_limit(model) or has_budget(provider)) and self._is_metered
        self._by_key: dict[Key, list[Limit]] = {}
        # Only a limit that reserves needs a call's full size, which is slow to work out.
        self.may_reserve = self.has_limits and (
            bool(provider.settings.keys) or any(limit.reserves for limit in self.of(provider.keys[0]))
        )

    def of(self, key: Key) -> list[Limit]:
        """Returns the declared limits and budgets that apply to the key on this model."""
        if not self.has_limits:
            return []  # skip `_by_key`, since in a large pool each lookup by key costs CPU cache misses
        if (limits := self._by_key.get(key)) is None:
            provider, model = self._provider, self._model
            declared = limits_of(key.group, model, provider.limits(key, model), provider.profile.day_zone)
            limits = self._by_key[key] = declared + budgets_of(provider, key, model)
        return limits

    def of_call(self, key: Key, demand: Demand) -> list[Limit]:
        """Returns every limit that a call on the key counts against."""
        own = self._state.call_limits.get(demand.client)
        return self.of(key) + own if own and self._is_metered else self.of(key)

    def minute_totals(self) -> dict[str, int]:
        """Returns what all keys together may send in a minute, in each unit that every key has a limit in."""
        groups = {key.group: key for key in self._provider.keys} if self.has_limits else {}
        declared = [self._provider.limits(key, self._model) for key in groups.values()]
        names = [name for name in ("rpm", "tpm") if declared and all(name in limits for limits in declared)]
        return {name: sum(limits[name] for limits in declared) for name in names}

    def hold(self, key: Key, demand: Demand, now: float) -> Hold | None:
        """Returns a hold for the key's limit with the most severe shortfall, or None if all have room for the call."""
        limits = self.of(key)
        if (short := self._windows.shortfall(limits, self.claim(limits, demand), now)) is None:
            return None
        kind = _kind_of(short)
        return Hold(
            short.until,
            kind,
            short.limit.window,
            _DETAILS.get(kind, "Declared {} is used up.").format(short.limit.name),
        )

    def client_hold(self, demand: Demand, now: float) -> Unavailable | None:
        """Returns why the client's own limits block the call, or None if they have room.

        The call waits only for a temporary shortfall, as when the client's other calls have reserved what is left.
        """
        limits = self._state.call_limits.get(demand.client) if self._is_metered else None
        if not limits or (short := self._windows.shortfall(limits, self.claim(limits, demand), now)) is None:
            return None
        error = over_limit(demand.client.partition("#")[0], short, (self._provider.name, self._model), now)
        if short.why is ShortfallReason.WAITING:
            return Unavailable(short.until, Counter([Kind.BUSY]), Barred.THIS_CLIENT, client_error=error)
        return Unavailable(inf, Counter(), Barred.ONLY_THIS, client_error=error)

    def claim(self, limits: list[Limit], demand: Demand) -> CallSize:
        """Returns the call's size to check against these limits. Its cost is estimated only if one of them reserves."""
        if not any(limit.reserves for limit in limits):
            return CallSize(demand.requests, demand.tokens)
        size = demand.size or Size(demand.tokens)
        tariffs = self._state.prices.tariffs_for(self._provider, self._model, size)
        return CallSize(demand.requests, demand.tokens, estimate_cost(size, tariffs))

    def room(self, debits: list[Debit], now: float) -> Room:
        """Returns the most that a call with these debits, and no output, could grow to."""
        room = Room()
        for debit in debits:
            limit = debit.limit
            free: float = self._windows.balance(limit, now).free + debit.amount
            if limit.unit is Unit.REQUESTS:
                room = room.within(Room(requests=free))
                continue
            if limit.unit is Unit.MONEY:
                per_token = estimate_cost(
                    Size(1), self._state.prices.tariffs_for(self._provider, self._model, Size(1))
                ).money.prompt
                free = free / per_token if per_token else inf
            room = room.within(Room(tokens=free / MAX_ERROR if limit.is_budget else free))
        return room


def _kind_of(short: Shortfall) -> Kind:
    match short.why:
        case ShortfallReason.SPENT:
            return Kind.RATE if short.limit.period is Period.MINUTE else Kind.QUOTA
        case ShortfallReason.TOO_LARGE:
            return Kind.UNAFFORDABLE if short.limit.unit is Unit.MONEY else Kind.OVER_TOKEN_LIMIT
    return {
        ShortfallReason.WAITING: Kind.BUSY,
        ShortfallReason.UNKNOWN: Kind.UNCOUNTED,
        ShortfallReason.UNPRICED: Kind.UNPRICED,
    }[short.why]
