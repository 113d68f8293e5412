"""Order: which of each target's keys a request should or must go to."""

from rotator.dialects import requests, state
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.errors import BadRequestError
from rotator.model.request import RESPONSES, Request
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuers
from rotator.pipeline.sizes import size_of
from rotator.planning.planner import Plan
from rotator.pool.demand import Demand
from rotator.pool.lease import Lease
from rotator.pool.rotation import UNMETERED
from rotator.pool.state import State
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Provider


async def order(
    context: Context, request: Request, plans: list[Plan], issuers: Issuers, tokens: int, conversation: str | None
) -> list[Candidate]:
    pool, candidates = context.services.pool, []
    for plan in plans:
        provider, model = plan.target
        if plan.request.route in COUNTING:
            model += UNMETERED
        demand = Demand(tokens=tokens + _reserved_output(provider, plan.request), client=context.caller.identity)
        upstream = pool.upstream(provider, model)
        if upstream.rotation.limited:
            demand.size = size_of(request, tokens)
        if conversation:
            demand.preferred = _home_key(pool.state, provider, conversation)
        if plan.request.route != RESPONSES or await _bind_to_issuer(plan, demand, issuers):
            candidates.append(Candidate(plan.target, upstream, demand))
    if not candidates:
        message = f"The request refers to a response from another provider than '{context.record.model}'."
        field = "previous_response_id" if plans[0].request.body.get("previous_response_id") else "input"
        raise BadRequestError(f"{message} Send the whole history.", param=field)
    return candidates


def keep_conversation(pool_state: State, conversation: str, lease: Lease) -> None:
    """A conversation that had to move stays where it went, unless that is a paid key."""
    provider, key = lease.target.provider, lease.key.fingerprint
    if lease.candidate.demand.preferred not in (None, key) and provider.is_first(key):
        pool_state.move(f"{conversation}|{provider.name}", key)


def _reserved_output(provider: Provider, request: Request) -> int:
    """Some providers charge `max_tokens` against the limit on admission."""
    if provider.profile.reserved_tokens is None or request.route not in INSPECTORS:
        return 0
    return requests.output_tokens(request.body) or provider.profile.reserved_tokens


def _home_key(pool_state: State, provider: Provider, conversation: str) -> str | None:
    if len(provider.keys) == 1 or provider.sequential:
        return None
    first_home = provider.homes[int(conversation, 16) % len(provider.homes)]
    return pool_state.pins.get(f"{conversation}|{provider.name}", first_home)


async def _bind_to_issuer(plan: Plan, demand: Demand, issuers: Issuers) -> bool:
    """Send a follow-up to the key that issued what it refers to. If that is unknown, keys are asked in turn.

    False if it needs a response that another provider has stored.
    """
    stored = state.stored(plan.request.body)
    issuer = await issuers.key_of(stored + state.opaque_in(plan.request.body))
    if issuer not in plan.target.provider.by_fingerprint:
        return not (stored and issuers.provider_with(issuer))
    if plan.translation:
        demand.preferred = issuer  # on another key it goes on without its reasoning
    else:
        demand.required = issuer
    return True
