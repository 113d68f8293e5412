"""Checks calls against declared limits and budgets, and keeps this process's count of them."""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from cachetools import FIFOCache

from rotator.limits.declared import Limit, Unit
from rotator.limits.estimate import CostEstimate
from rotator.limits.needs import Balance, Need, need_of, output_within
from rotator.limits.window import Window

MAX_WINDOWS = 200_000
RECHECK = 0.25  # seconds between checks while a call waits for other processes' calls to end


@dataclass(slots=True)
class Debit:
    """What one call has taken from one window, until it is settled."""

    limit: Limit
    expiry: int
    amount: int
    forfeit: int = 0  # for a reservation, what is charged if this process dies
    recorded: bool = False  # the store has it, or will get it from the journal


class CallSize(NamedTuple):
    """The size of a call, to check against its limits. Only limits that reserve use `estimate`."""

    requests: int
    tokens: int
    estimate: CostEstimate | None = None


class ShortfallReason(Enum):
    """Why a limit has no room for a call, from the least severe to the most."""

    WAITING = auto()  # the call must wait for others to end, or for past spending to be read from the store
    SPENT = auto()
    UNKNOWN = auto()  # the store is unreachable, and this process may not spend more without it
    TOO_LARGE = auto()
    UNPRICED = auto()


class Shortfall(NamedTuple):
    """The limit that blocks a call, with the reason and the time until which it does."""

    why: ShortfallReason
    until: float
    limit: Limit
    need: Need


class Windows:
    """This process's view of every window. With a shared store, the store makes the final decision."""

    def __init__(self) -> None:
        self.by_name: FIFOCache[str, Window] = FIFOCache(MAX_WINDOWS)
        self.unread: set[str] = set()  # the budgets whose spending this process has yet to learn
        self.reserving: set[Limit] = set()  # the limits in which the store may hold a reservation of ours
        self._sharers = 0  # how many processes divide what is left while the store is unreachable; otherwise 0

    # Queries

    def used(self, limit: Limit, now: float) -> int:
        window = self.by_name.get(limit.window)
        return window.used(now) if window else 0

    def left(self, limit: Limit, now: float) -> int:
        return max(limit.amount - self.used(limit, now), 0)

    def balance(self, limit: Limit, now: float) -> Balance:
        """Returns what this process may still spend, and how much of that no call has reserved."""
        window, left = self.by_name.get(limit.window) or _UNUSED, self.left(limit, now)
        if self._sharers and limit.is_budget:
            left = max((left + window.spent_alone) // self._sharers - window.spent_alone, 0)
        return Balance(left, max(left - window.all_reserved(now), 0))

    def shortfall(self, limits: list[Limit], claim: CallSize, now: float) -> Shortfall | None:
        """Returns the most severe reason why the call cannot go now, or None if it can."""
        needs = self._needs(limits, claim, now)
        found = [self._shortfall(limit, need, now) for limit, need in zip(limits, needs, strict=True) if need.most]
        return max(filter(None, found), key=lambda one: (one.why.value, one.until), default=None)

    def max_output(self, limits: list[Limit], claim: CallSize, now: float) -> int | None:
        """Returns the tokens of output that the budgets among these limits allow a call; None if there are none."""
        if (estimate := claim.estimate) is None:
            return None
        budgets = [limit for limit in limits if limit.is_budget and limit.unit is not Unit.REQUESTS]
        binding = [limit for limit in budgets if limit.unit is Unit.TOKENS or any(estimate.money)]
        return min((output_within(limit, estimate, self.balance(limit, now)) for limit in binding), default=None)

    # Changes

    def get(self, name: str) -> Window:
        if (window := self.by_name.get(name)) is None:
            window = self.by_name[name] = Window()
        return window

    def debit(self, limits: list[Limit], claim: CallSize, now: float) -> list[Debit]:
        """Charges or reserves the call in each limit, and returns the debits to settle when it ends."""
        debits = []
        for limit, need in zip(limits, self._needs(limits, claim, now), strict=True):
            window, debit = self.get(limit.window), Debit(limit, limit.expiry(now), int(need.most))
            if limit.reserves:
                debit.amount = int(max(min(need.most, self.balance(limit, now).free), need.least))
                debit.forfeit = int(min(need.forfeit, debit.amount))
                window.reserved += debit.amount
            else:
                window.add(debit.expiry, debit.amount)
            debits.append(debit)
        return debits

    def confirm(self, debit: Debit) -> None:
        """Notes that the store has the debit, or will get it from the journal."""
        debit.recorded = True
        if debit.limit.reserves:
            window = self.get(debit.limit.window)
            window.confirmed, window.forfeit = window.confirmed + debit.amount, window.forfeit + debit.forfeit
            if window.confirmed:
                self.reserving.add(debit.limit)

    def settle(self, debit: Debit, used: int, now: float) -> int:
        """Replaces a debit with what was used. Returns the change in what is spent. Settling again does nothing."""
        window, change = self.get(debit.limit.window), used - debit.amount
        if debit.limit.reserves:
            window.reserved -= debit.amount
            if debit.recorded:
                window.confirmed, window.forfeit = window.confirmed - debit.amount, window.forfeit - debit.forfeit
            if not window.confirmed:
                self.reserving.discard(debit.limit)
            change, debit.expiry, debit.amount, debit.forfeit = used, debit.limit.expiry(now), 0, 0
            window.spent_alone += used if self._sharers else 0
        else:
            debit.amount = used
        if change and debit.expiry > now:
            window.add(debit.expiry, change)
            window.shared += change if debit.recorded else 0
        return change

    def divide_among(self, sharers: int) -> None:
        """Restricts this process to an equal share of what is left of each budget. 0 lifts the restriction."""
        if bool(sharers) != bool(self._sharers):
            self._sharers = sharers
            for window in self.by_name.values():
                window.spent_alone = window.elsewhere = 0

    def sweep(self, now: float) -> None:
        self.reserving = {limit for limit in self.reserving if self.get(limit.window).confirmed}
        for name in [name for name, window in self.by_name.items() if not (window.used(now) or window.reserved)]:
            del self.by_name[name]

    def _needs(self, limits: list[Limit], claim: CallSize, now: float) -> list[Need]:
        cap, needs = self.max_output(limits, claim, now), []
        for limit in limits:
            if limit.reserves and limit.unit is not Unit.REQUESTS and claim.estimate:
                output = output_within(limit, claim.estimate, self.balance(limit, now))
                needs.append(need_of(limit, claim.estimate, output if cap is None else min(output, cap)))
            else:
                amount = claim.requests if limit.unit is Unit.REQUESTS else claim.tokens
                needs.append(Need(amount, amount, amount, amount))
        return needs

    def _shortfall(self, limit: Limit, need: Need, now: float) -> Shortfall | None:
        if need.least > limit.amount:
            return Shortfall(
                ShortfallReason.UNPRICED if need.least == inf else ShortfallReason.TOO_LARGE, inf, limit, need
            )
        window = self.by_name.get(limit.window) or _UNUSED
        if (until := window.free_at(limit.amount, need.least, now)) > now:
            return Shortfall(ShortfallReason.SPENT, until, limit, need)
        if not limit.reserves:
            return None
        (left, free), is_unread = self.balance(limit, now), limit.window in self.unread
        if self._sharers and (is_unread or need.least > left):
            return Shortfall(ShortfallReason.UNKNOWN, inf, limit, need)
        return (
            Shortfall(ShortfallReason.WAITING, now + RECHECK, limit, need)
            if is_unread or free < min(need.most, left)
            else None
        )


_UNUSED = Window()
