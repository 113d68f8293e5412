"""Order: works out what a request needs at each target, and which keys it should or must go to."""

import asyncio
from functools import partial

from rotator.dialects import requests, state
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.errors import BadRequestError
from rotator.failures.demand import Demand
from rotator.model.request import RESPONSES_ROUTES, Request
from rotator.model.usage import Size
from rotator.pipeline.admit import prepare_prices
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuers
from rotator.pipeline.sizes import full_size
from rotator.planning.planner import Plan
from rotator.pool.key_limits import UNMETERED
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Provider


class Order:
    """Turns one request's plans into candidates."""

    def __init__(self, context: Context, request: Request, issuers: Issuers, tokens: int) -> None:
        self._context, self._request, self._issuers, self._tokens = context, request, issuers, tokens
        is_generation = request.route in INSPECTORS
        self._conversation = requests.conversation(request, context.caller.identity) if is_generation else None
        self._tier, self._features = requests.service_tier(request.body), requests.features(request.body)

    async def candidates(self, plans: list[Plan]) -> list[Candidate]:
        """Returns a candidate for each plan, except those whose provider lacks a stored response that it needs."""
        context, candidates = self._context, []
        for plan in plans:
            provider, model = plan.target
            upstream = context.services.pool.upstream(provider, model + UNMETERED * (plan.request.route in COUNTING))
            demand: Demand | None = Demand(
                1,
                self._tokens + reserved_output(provider, plan.request),
                context.caller.identity,
                self._tier,
                self._features,
                size=await self._size(plan)
                if upstream.rotation.declared.may_reserve or context.caller.limits
                else None,
                preferred=self._preferred_key(provider),
            )
            if demand and plan.request.route in RESPONSES_ROUTES:
                demand = await _bound_to_issuer(plan, demand, self._issuers)
            if demand:
                candidates.append(Candidate(plan.target, upstream, demand))
        if not candidates:
            message = f"The request refers to a response from another provider than '{context.record.model}'."
            field = "previous_response_id" if plans[0].request.body.get("previous_response_id") else "input"
            raise BadRequestError(f"{message} Send the whole history.", param=field)
        return candidates

    def keep_conversation(self, lease: Lease) -> None:
        """Pins a conversation to the key that served it in place of its preferred key.

        Only a key of the top priority is pinned, so that a conversation does not stay on a paid key.
        """
        provider, key = lease.target.provider, lease.key.fingerprint
        if self._conversation and lease.candidate.demand.preferred not in (None, key) and provider.is_top_priority(key):
            self._context.services.pool.state.move(f"{self._conversation}|{provider.name}", key)

    async def _size(self, plan: Plan) -> Size:
        """Returns the size that limits and budgets must allow for, after loading any prices that they need."""
        has_own_cap = not plan.translation or requests.output_tokens(self._request.body) > 0
        measure = partial(full_size, plan.request, self._tokens, has_own_cap=has_own_cap)
        size = await asyncio.to_thread(measure) if self._request.size > requests.LARGE else measure()
        await prepare_prices(self._context, plan.target, size)
        return size

    def _preferred_key(self, provider: Provider) -> str | None:
        """Returns the key that should hold the conversation's prompt cache: its pinned key, or else one by hash."""
        if not self._conversation or len(provider.keys) == 1 or provider.sequential:
            return None
        by_hash = provider.affinity_keys[int(self._conversation, 16) % len(provider.affinity_keys)]
        return self._context.services.pool.state.pins.get(f"{self._conversation}|{provider.name}", by_hash)


def reserved_output(provider: Provider, request: Request) -> int:
    """Returns the output tokens to count ahead: some providers charge `max_tokens` on admission."""
    if provider.profile.reserved_tokens is None or request.route not in INSPECTORS:
        return 0
    return requests.output_tokens(request.body) or provider.profile.reserved_tokens


async def _bound_to_issuer(plan: Plan, demand: Demand, issuers: Issuers) -> Demand | None:
    """Binds a follow-up to the key that issued what it refers to. If that is unknown, keys are asked in turn.

    Returns None if it needs a response that another provider has stored.
    """
    stored = state.stored(plan.request.body)
    issuer = await issuers.key_of(stored + state.opaque_in(plan.request.body))
    if issuer not in plan.target.provider.by_fingerprint:
        return None if stored and issuers.provider_with(issuer) else demand
    # On another key, a translated request goes on without its reasoning.
    return demand._replace(preferred=issuer) if plan.translation else demand._replace(required=issuer)
