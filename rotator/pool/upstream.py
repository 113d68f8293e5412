"""What the pool knows of one target, and a request's claim on it."""

from collections import Counter
from dataclasses import dataclass

from rotator.failures.rules import Kind
from rotator.limits.retry_budget import EARNED_BY_SUCCESS, RetryBudget
from rotator.model.key import Key
from rotator.pool.demand import Barred, Demand, Unavailable
from rotator.pool.health import Health
from rotator.pool.outage import Outage
from rotator.pool.rotation import Hold, Rotation
from rotator.pool.shares import Shares
from rotator.pool.state import State
from rotator.routing.provider import Provider, Target

# How often one client's requests may cut short a rest that is in doubt.
MAX_APPEALS = 6
APPEALS_A_SECOND = 0.2


class Upstream:
    """The running state of one target. It outlives a reload."""

    def __init__(self, provider: Provider, model: str, state: State) -> None:
        self.model, self._state = model, state
        self.health, self.outage = Health(), Outage()
        self.pacer = state.pacing.of(provider.name, model)
        self.rotation = Rotation(provider, model, state, self.pacer, self.health)
        self.served: set[str] = set()  # the routes on which the model has answered
        self._shares: Shares | None = None
        self._retries: dict[str, RetryBudget] = {}  # by client, like the appeals
        self._appeals: dict[str, RetryBudget] = {}

    def load(self, provider: Provider | None) -> None:
        """Take up a provider's keys, or none if it has gone."""
        if provider is not self.rotation.provider:
            self.health.keep_only(provider.by_fingerprint if provider else ())
            self._shares, self._retries, self._appeals = None, {}, {}
        self.rotation.load(provider)

    def expect(self, demand: Demand, now: float) -> None:
        """A request has come for a proxy that has several clients."""
        self._shares = self._shares or Shares(self.rotation.minute_totals())
        self._shares.ask(demand, now)

    def choose(self, demand: Demand, now: float) -> Key | Unavailable:
        if self._shares and (until := self._shares.free_at(demand, now)) > now:
            return Unavailable(until, Counter({Kind.RATE: len(self.rotation.provider.keys)}), Barred.ONLY_THIS)
        choice = self.rotation.choose(demand, now)
        if self._shares and isinstance(choice, Key):
            self._shares.grant(demand, now)
        return choice

    def holds(self, key: Key, now: float) -> Hold | None:
        """Why the key cannot take a call now, for everyone or for some client."""
        return self.rotation.holds(
            key, {"default", *self.health.accusers(key.fingerprint), *self._resting_for(key)}, now
        )

    def _resting_for(self, key: Key) -> set[str]:
        return {cooldown.client for cooldown in self._state.cooldowns.covering(key, self.model) if cooldown.client}

    def answered(self, route: str, client: str, now: float) -> None:
        self.served.add(route)
        self.outage.answered(now)
        if budget := self._retries.get(client):
            budget.add(EARNED_BY_SUCCESS)
        self._appeals.pop(client, None)

    def retries(self, client: str) -> RetryBudget:
        if client not in self._retries:
            keys = self.rotation.provider.keys
            self._retries[client] = RetryBudget.within(self.rotation.limits(keys[0]), len({key.group for key in keys}))
        return self._retries[client]

    def appeal(self, demand: Demand, now: float) -> bool:
        """End the rest of one key that is resting only on suspicion, so that this call can test it."""
        budget = self._appeals.setdefault(demand.client, RetryBudget(MAX_APPEALS, APPEALS_A_SECOND))
        if not budget.has_any(now):
            return False
        keys = [key for key in self.rotation.all_keys() if demand.allows(key.fingerprint)]
        if not (key := self._state.cooldowns.appeal(keys, self.model, now)):
            return False
        self.rotation.unpark(key)
        return budget.take(now)


@dataclass(slots=True, eq=False)
class Candidate:
    """One target that could serve a request, and what the request would ask of a key there."""

    target: Target
    upstream: Upstream
    demand: Demand
    unavailable: Unavailable | None = None  # the pool's last answer, if that was no
