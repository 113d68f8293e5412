"""Defines `Upstream`, the pool's state for one target, and `Candidate`, one request's view of it."""

from collections import Counter, defaultdict
from collections.abc import Collection
from math import inf
from typing import NamedTuple

from rotator.failures.attribution import Charge, ChargeKind
from rotator.failures.demand import Barred, Demand, KeyChoice, Unavailable
from rotator.failures.rules import Kind
from rotator.limits.retry_budget import (
    EARNED_BY_SUCCESS,
    HEDGES_A_SECOND,
    HEDGES_EARNED_BY_SUCCESS,
    MAX_HEDGES_SAVED,
    REFUND_FOR_A_WIN,
    RetryBudget,
)
from rotator.model.key import Key
from rotator.pool.health.evidence import Rank
from rotator.pool.health.target_health import TargetHealth
from rotator.pool.hedging import FirstOutputTimes
from rotator.pool.hold import Hold, strongest
from rotator.pool.ratelimit.rate_limits import RateLimits
from rotator.pool.ratelimit.reviewer import Reviewer
from rotator.pool.rotation import Rotation
from rotator.pool.shares import Shares
from rotator.pool.state import State
from rotator.pool.token_ceilings import TokenCeilings
from rotator.routing.provider import Provider, Target

# How often one client's requests may probe a provisional cooldown early, as their last resort.
MAX_EARLY_PROBES = 6
EARLY_PROBES_A_SECOND = 0.2


class Upstream:
    """The running state of one target. It outlives a reload."""

    def __init__(self, provider: Provider, model: str, state: State, reviewer: Reviewer) -> None:
        self.name, self.model, self._state = (provider.name, model), model, state
        self.health = TargetHealth(model, state)
        self.learned = RateLimits(provider.name, model, state, reviewer)
        self.rotation = Rotation(provider, model, state, self.learned, self.health.evidence)
        self.first_output_times, self.ceilings = FirstOutputTimes(), TokenCeilings()
        self.served: set[str] = set()  # the routes on which the model has answered
        self.shares: Shares | None = None  # set only if the proxy has several clients
        self._reset_budgets()

    def load(self, provider: Provider | None) -> None:
        """Switches to the provider's current keys, or to no keys if it has been removed."""
        is_new = provider is not self.rotation.provider
        self.rotation.load(provider)
        if is_new:
            self.health.evidence.keep_only(self.rotation.keys)
            self._reset_budgets()

    def hold(self, key: Key, now: float) -> Hold | None:
        """Returns why the key cannot take a small, plain call now, for everyone or for some client."""
        evidence, cooldowns = self.health.evidence, self._state.health.on_model(key, self.model)
        clients = {cooldown.scope.client for cooldown in cooldowns} | evidence.clients_with_own_rank(key.fingerprint)
        for demand in (Demand(client=client) for client in sorted({"", *clients})):
            if holds := self.rotation.holds(key, demand, now):
                return strongest(holds)
            if evidence.rank(key.fingerprint, demand, now) is Rank.LAST:
                return Hold(inf, Kind.HANGING, key.fingerprint, "It is used only as a last resort.")
        return None

    def free_at(self, demand: Demand, size: int, now: float) -> float:
        """Returns when a key could take a call, whose prompt and cap together have `size` tokens."""

        def is_large_enough(key: Key) -> bool:
            is_within_headers = demand.tokens <= self.learned.stated_token_limit(key.group)
            return is_within_headers and not self.ceilings.forbid(key.group, demand, size, now)

        free_at = self.rotation.free_at(demand, now, is_large_enough)
        return max(free_at, now + 1) if self.health.breaker.is_open(demand, now) else free_at

    def retry_budget(self, client: str) -> RetryBudget:
        """Returns the client's retry budget, for reading only: a client that has none gets a temporary one."""
        return self._retries.get(client) or self._new_retry_budget()

    def hedge_budget(self, client: str) -> RetryBudget:
        """Returns the client's hedge budget, for reading only: a client that has none gets a temporary one."""
        return self._hedges.get(client) or self._new_hedge_budget()

    def on_hedged(self, client: str, now: float) -> None:
        self._hedges[client].add(-1, now)

    def on_hedge_won(self, client: str, now: float) -> None:
        self._hedges[client].add(REFUND_FOR_A_WIN, now)

    def expect(self, demand: Demand) -> None:
        """Notes what a client asks for, so that the others leave room for it."""
        if self._state.has_several_clients:
            self.shares = self.shares or Shares(self.rotation.declared.minute_totals())
            self.shares.ask(demand, self._state.now())

    def choose(self, demand: Demand, choice: KeyChoice, now: float) -> Key | Unavailable:
        """Returns the key for a call, or why there is none. The client's own limits and share are checked first."""
        if self._state.call_limits.get(demand.client) and (held := self.rotation.declared.client_hold(demand, now)):
            return held
        if self.shares and (until := self.shares.free_at(demand, now)) > now:
            return Unavailable(until, Counter({Kind.RATE: len(self.rotation.keys)}), Barred.ONLY_THIS)
        if choice.last_resort and not self._early_probes[demand.client].has_any(now):
            choice = choice._replace(may_probe=False)
        return self.rotation.choose(demand, choice, now)

    def on_leased(self, key: Key, demand: Demand, choice: KeyChoice, now: float, *, is_probe: bool) -> None:
        """Charges a new lease to the client's share and, where they apply, to its retry and probe budgets."""
        if self.shares:
            self.shares.grant(demand, now)
        if key.fingerprint in choice.charged:
            self._retries[demand.client].add(-1, now)
        if is_probe and choice.last_resort:
            self._early_probes[demand.client].add(-1, now)

    def on_first_output(self, route: str, client: str, now: float) -> None:
        self.served.add(route)
        if budget := self._retries.get(client):
            budget.add(EARNED_BY_SUCCESS, now)
        if budget := self._hedges.get(client):
            budget.add(HEDGES_EARNED_BY_SUCCESS, now)
        self._early_probes.pop(client, None)

    def charge(self, charge: "Charge[Candidate]", answering_key: str, now: float) -> None:
        """Applies one result of attribution, once a request has ended, to the retry budget or to key health."""
        kind, call = charge
        if kind is ChargeKind.WASTED:
            self._retries[call.view.demand.client].add(-1, now)
        elif key := self.rotation.keys.get(call.key):
            self.health.charge(kind, call, key, answering_key, now)

    def _reset_budgets(self) -> None:
        self.shares = None
        self._groups = 0  # counted when first needed
        self._retries: defaultdict[str, RetryBudget] = defaultdict(self._new_retry_budget)  # by client
        self._hedges: defaultdict[str, RetryBudget] = defaultdict(self._new_hedge_budget)
        self._early_probes: defaultdict[str, RetryBudget] = defaultdict(_new_probe_budget)

    def _new_hedge_budget(self) -> RetryBudget:
        return self._new_retry_budget(MAX_HEDGES_SAVED, HEDGES_A_SECOND)

    def _new_retry_budget(self, *size_and_rate: float) -> RetryBudget:
        keys = self.rotation.provider.keys
        self._groups = self._groups or len({key.group for key in keys})
        return RetryBudget.within(self.rotation.declared.of(keys[0]), self._groups, *size_and_rate)


def _new_probe_budget() -> RetryBudget:
    return RetryBudget(MAX_EARLY_PROBES, EARLY_PROBES_A_SECOND)


class Candidate(NamedTuple):
    """One target that could serve a request, and what the request needs there. It is the policy's `TargetView`."""

    target: Target
    upstream: Upstream
    demand: Demand

    @property
    def key_count(self) -> int:
        return len(self.upstream.rotation.keys)

    @property
    def has_answered(self) -> bool:
        return bool(self.upstream.served)

    @property
    def has_scarce_quota(self) -> bool:
        return self.upstream.retry_budget(self.demand.client).is_scarce

    def has_key_other_than(self, keys: Collection[str]) -> bool:
        return any(key not in keys for key in self.upstream.rotation.keys)

    def is_breaker_open(self, now: float) -> bool:
        return self.upstream.health.breaker.is_open(self.demand, now)

    def is_paced(self, key: str) -> bool:
        found = self.upstream.rotation.keys.get(key)
        return found is not None and self.upstream.learned.is_paced(found.group)

    def has_retry_budget(self, now: float) -> bool:
        return self.upstream.retry_budget(self.demand.client).has_any(now)

    def answered_client_since(self, time: float) -> bool:
        return self.upstream.health.evidence.answered_client_since(self.demand.client, time)

    def control_key(self, excluded: Collection[str], as_cheap_as: str | None) -> str | None:
        provider = self.upstream.rotation.provider
        ceiling = provider.by_fingerprint.get(as_cheap_as or "")
        return self.upstream.health.evidence.control_key(
            provider, self.demand, excluded, ceiling.priority if ceiling else inf
        )
