"""Order: which targets can take a request, and which of their keys it should or must go to."""

from typing import Any

from rotator.dialects import requests
from rotator.dialects.replies import DIALECTS
from rotator.errors import BadRequestError
from rotator.model.request import COUNT_TOKENS, RESPONSES, Request
from rotator.pipeline.context import Context
from rotator.pool.demand import Demand
from rotator.pool.lease import Lease
from rotator.pool.rotation import UNMETERED
from rotator.pool.state import State
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Provider, Target
from rotator.transports.registry import is_direct, serves


def able(context: Context, request: Request, targets: list[Target]) -> list[Target]:
    """The targets that could take the request at all."""
    targets = [target for target in targets if serves(target.provider, request.route)]
    if not targets:
        raise BadRequestError(f"'{context.record.model}' cannot serve /v1/{request.route}.", param="model")
    if request.route == RESPONSES and (field := _stored_field(request.body)):
        targets = [target for target in targets if is_direct(target.provider, RESPONSES)]
        if not targets:
            message = f"'{context.record.model}' stores no responses, so '{field}' cannot work."
            raise BadRequestError(f"{message} Send the whole history.", param=field)
    return targets


async def order(
    context: Context, request: Request, targets: list[Target], tokens: int, conversation: str | None
) -> list[Candidate]:
    pool, candidates = context.services.pool, []
    for target in targets:
        provider, model = target
        if request.route == COUNT_TOKENS:
            model += UNMETERED
        demand = Demand(tokens=tokens + _reserved_output(provider, request), client=context.caller.name)
        if conversation:
            demand.preferred = _home_key(pool.state, provider, conversation)
        candidates.append(Candidate(target, pool.upstream(provider, model), demand))
    if request.route == RESPONSES:
        return await _for_issuer(context, request, candidates)
    return candidates


def keep_conversation(state: State, conversation: str, lease: Lease) -> None:
    """A conversation that had to move stays where it went, unless that is a paid key."""
    provider, key = lease.target.provider, lease.key.fingerprint
    if lease.candidate.demand.preferred not in (None, key) and provider.is_first(key):
        state.move(f"{conversation}|{provider.name}", key)


def _reserved_output(provider: Provider, request: Request) -> int:
    """Some providers charge `max_tokens` against the limit on admission."""
    if provider.profile.reserved_tokens is None or request.route not in DIALECTS:
        return 0
    return requests.output_tokens(request.body) or provider.profile.reserved_tokens


def _home_key(state: State, provider: Provider, conversation: str) -> str | None:
    if len(provider.keys) == 1 or provider.sequential:
        return None
    first_home = provider.homes[int(conversation, 16) % len(provider.homes)]
    return state.pins.get(f"{conversation}|{provider.name}", first_home)


def _stored_field(body: dict[str, Any]) -> str | None:
    return next((name for name in ("previous_response_id", "conversation", "background") if body.get(name)), None)


async def _for_issuer(context: Context, request: Request, candidates: list[Candidate]) -> list[Candidate]:
    """Narrow a follow-up to the key that issued what it refers to. If that is unknown, keys are asked in turn."""
    references = requests.references(request.body)
    if not references or not (issuer := await context.services.store.owner(references)):
        return candidates
    issuing = [candidate for candidate in candidates if issuer in candidate.target.provider.by_fingerprint]
    for candidate in issuing:
        candidate.demand.required = issuer
    if not issuing and any(issuer in provider.by_fingerprint for provider in context.snapshot.remote):
        message = f"The request refers to a response or reasoning from another provider than '{context.record.model}'."
        raise BadRequestError(f"{message} Send the history without it.", param=_stored_field(request.body) or "input")
    return issuing or candidates
