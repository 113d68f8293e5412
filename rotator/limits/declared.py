"""Defines the limits and budgets that can be declared for provider keys and client keys."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from rotator.failures.retry_after import next_midnight, next_month
from rotator.model.caller import Caller
from rotator.model.price import MICRODOLLARS


class Unit(Enum):
    """What a limit counts."""

    REQUESTS = auto()
    TOKENS = auto()
    MONEY = auto()  # microdollars


class Period(Enum):
    """How long spending counts against a limit."""

    MINUTE = auto()
    DAY = auto()
    MONTH = auto()


# The unit and period of each limit, by the name of its setting.
KINDS = {
    "rpm": (Unit.REQUESTS, Period.MINUTE),
    "tpm": (Unit.TOKENS, Period.MINUTE),
    "rpd": (Unit.REQUESTS, Period.DAY),
    "tpd": (Unit.TOKENS, Period.DAY),
    "usd_per_day": (Unit.MONEY, Period.DAY),
    "usd_per_month": (Unit.MONEY, Period.MONTH),
}


class Limit(NamedTuple):
    """One declared limit: at most `amount` of a unit in each period."""

    window: str  # the name of the `Window` that counts its spending
    name: str
    amount: int
    unit: Unit
    zone: str  # the time zone whose midnight ends its day; empty for a per-minute limit
    period: Period = Period.MINUTE
    reserves: bool = False  # a call holds a reservation until it ends; otherwise it spends its estimate at once
    is_budget: bool = False  # a hard cap promised to the user; other limits only avoid a provider's 429s

    def expiry(self, now: float) -> int:
        """Returns when spending made now stops counting.

        For a per-minute limit this is rounded up, so that no span of sixty seconds exceeds the limit.
        """
        if self.period is Period.MINUTE:
            return int(now) + 61
        return next_midnight(now, self.zone) if self.period is Period.DAY else int(next_month(now))

    def shown(self, amount: float) -> str:
        """Formats an amount in this limit's unit for a message."""
        if self.unit is not Unit.MONEY:
            return f"{amount:.0f}"
        dollars, _, fraction = f"{amount / MICRODOLLARS:,.6f}".partition(".")
        return f"${dollars}.{fraction.rstrip('0'):0<2}"


def limits_of(owner: str, model: str, amounts: Mapping[str, int], zone: str) -> list[Limit]:
    """Returns the limits of a key or a provider.

    Request limits and per-minute limits are charged when a call is sent, as the provider does. The others reserve.
    """
    limits = []
    for name, amount in amounts.items():
        unit, period = KINDS[name]
        is_lasting = period is not Period.MINUTE
        limit = Limit(f"{name}|{owner}|{model}", name, amount, unit, zone if is_lasting else "", period)
        limits.append(limit._replace(reserves=is_lasting and unit is not Unit.REQUESTS, is_budget=unit is Unit.MONEY))
    return limits


def caller_limits(caller: Caller) -> list[Limit]:
    """Returns a client's limits. All but `rpm` reserve, and each that lasts a day or more is a budget."""
    return [
        limit._replace(reserves=limit.name != "rpm", is_budget=limit.period is not Period.MINUTE)
        for limit in limits_of(f"client:{caller.identity}", "", caller.limits, "UTC")
    ]
