"""The phases in order, for every route but embeddings, whose requests share their calls."""

import asyncio

import orjson

from rotator.dialects import requests, rewrites, state
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.errors import BadRequestError
from rotator.failures.rules import Kind
from rotator.model.request import COUNT_TOKENS, RESPONSES, Reply, Request
from rotator.pipeline.admit import admit
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuers, is_shared
from rotator.pipeline.order import Order
from rotator.pipeline.relay import Relay
from rotator.pipeline.resolve import resolve
from rotator.pipeline.retry import retry
from rotator.pipeline.stream import Stream
from rotator.planning.planner import Plan, Planner, PlanningInputs, dialect_of
from rotator.routing.provider import Provider, Target


async def serve(context: Context, request: Request) -> Reply | Stream:
    """The answer as bytes, in the caller's dialect. Close a stream, and then the context."""
    targets = await resolve(context, request)
    requests.check(request)
    estimate = requests.prompt_tokens(request)
    if request.route in COUNTING:
        if not _counts(targets[0].provider, request.route):
            return _estimated_count(request, estimate)
        targets = [target for target in targets if _counts(target.provider, request.route)]
    issuers = Issuers(context)
    planner = Planner(request, estimate, await _planning_inputs(context, request, targets, issuers))
    plans = await planner.plan(targets)
    if request.route == RESPONSES:
        await issuers.check_access(request.body)

    if context.caller.limits:
        await admit(context)
    if request.size > requests.LARGE:
        for _ in requests.encode_ahead(plans[0].request.body):
            await asyncio.sleep(0)
    try:
        return await _send(context, request, planner, Order(context, request, issuers, estimate), plans, estimate)
    except BadRequestError as error:
        if request.route in COUNTING and error.code == Kind.NO_ROUTE:
            return _estimated_count(request, estimate)
        if request.route in INSPECTORS and rewrites.is_overflow(error.detail):
            error.code = "context_length_exceeded"  # whatever the provider calls it: agents compact on this
        raise


async def _planning_inputs(
    context: Context, request: Request, targets: list[Target], issuers: Issuers
) -> PlanningInputs:
    dialect, services = dialect_of(request), context.services
    if dialect and is_shared(context, dialect.name) and (referred := state.opaque_in(request.body)):
        await issuers.fetch(referred)
    facts = {}
    if request.route in INSPECTORS or request.route in COUNTING:
        for target in targets:
            facts[target] = await services.catalog.facts(target)
    model, client = context.record.model, context.caller.identity
    return PlanningInputs(context.settings, model, client, facts, services.overrides, issuers.provider_of)


async def _send(
    context: Context, request: Request, planner: Planner, order: Order, plans: list[Plan], estimate: int
) -> Reply | Stream:
    record, call = context.record, Relay(context, request, estimate, planner, order)
    await call.aim_at(plans)
    call.candidates[0].upstream.expect(call.candidates[0].demand)
    won = await retry(context.services, call, context.settings.max_wait)
    assert won, "only a batch is ever withdrawn"
    answer, attempt = won
    context.attempt, record.target = attempt, str(attempt.target)
    order.keep_conversation(attempt.lease)
    if isinstance(answer, Reply):
        attempt.close()  # a slow reader of a whole reply holds no key
    return answer


def _counts(provider: Provider, route: str) -> bool:
    return COUNTING[route].name in provider.dialects and bool(provider.base) and not provider.rules.imitates


def _estimated_count(request: Request, estimate: int) -> Reply:
    count = {"input_tokens" if request.route == COUNT_TOKENS else "totalTokens": estimate}
    return Reply({"Content-Type": "application/json"}, orjson.dumps(count))
