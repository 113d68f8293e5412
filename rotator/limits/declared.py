"""Declared limits and budgets, for provider keys and client keys alike."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from rotator.failures.retry_after import next_midnight, next_month
from rotator.limits.estimate import CostEstimate
from rotator.model.caller import Caller
from rotator.model.price import MICRODOLLARS


class Unit(Enum):
    """What a limit counts."""

    REQUESTS = auto()
    TOKENS = auto()
    MONEY = auto()  # microdollars


class Period(Enum):
    """For how long what is spent counts."""

    MINUTE = auto()
    DAY = auto()
    MONTH = auto()


# By the name of the setting.
KINDS = {
    "rpm": (Unit.REQUESTS, Period.MINUTE),
    "tpm": (Unit.TOKENS, Period.MINUTE),
    "rpd": (Unit.REQUESTS, Period.DAY),
    "tpd": (Unit.TOKENS, Period.DAY),
    "usd_per_day": (Unit.MONEY, Period.DAY),
    "usd_per_month": (Unit.MONEY, Period.MONTH),
}


class Limit(NamedTuple):
    """So much of a unit in a period."""

    window: str
    name: str
    amount: int
    unit: Unit
    zone: str  # whose midnight ends its period; empty for a minute
    period: Period = Period.MINUTE
    reserves_output: bool = False

    def expiry(self, now: float) -> int:
        """When what is spent now stops counting. For a minute that is late enough that no sixty seconds hold more."""
        if self.period is Period.MINUTE:
            return int(now) + 61
        return next_midnight(now, self.zone) if self.period is Period.DAY else int(next_month(now))

    def shown(self, amount: float) -> str:
        if self.unit is not Unit.MONEY:
            return f"{amount:.0f}"
        dollars, _, fraction = f"{amount / MICRODOLLARS:,.6f}".partition(".")
        return f"${dollars}.{fraction.rstrip('0'):0<2}"

    def need(self, requests: int, tokens: int, estimate: CostEstimate | None) -> "Requirement":
        if self.unit is Unit.REQUESTS:
            return Requirement(requests, requests, requests)
        if not (estimate and self.reserves_output):
            return Requirement(tokens, tokens, tokens)
        prompt, most = estimate.money if self.unit is Unit.MONEY else estimate.tokens
        if self.period is Period.MINUTE:
            return Requirement(prompt, prompt, most if estimate.capped else prompt)
        # Agents ask for far more output than they use, so a token limit below their cap must not bar them for good.
        insists = estimate.capped and (self.unit is Unit.MONEY or most <= self.amount)
        return Requirement(prompt, most if insists else max(prompt, min(most, 1)), most)


class Requirement(NamedTuple):
    """What a call asks of one limit."""

    certain: float  # it uses this much, however short its answer
    least: float  # it is held back unless this much is left
    most: float  # it reserves this much, or all that is left


def limits_of(owner: str, model: str, amounts: Mapping[str, int], zone: str) -> list[Limit]:
    limits = []
    for name, amount in amounts.items():
        unit, period = KINDS[name]
        lasting = period is not Period.MINUTE
        limits.append(Limit(f"{name}|{owner}|{model}", name, amount, unit, zone if lasting else "", period, lasting))
    return limits


def caller_limits(caller: Caller) -> list[Limit]:
    """A key's limit on tokens a minute follows its provider's way of counting, but a client's is ours to hold."""
    limits = limits_of(f"client:{caller.identity}", "", caller.limits, "UTC")
    return [limit._replace(reserves_output=True) for limit in limits]
