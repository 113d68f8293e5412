"""Runs the phases of one request, in order."""

import asyncio
from collections.abc import Awaitable, Callable

import orjson

from rotator.dialects import requests, state
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.dialects.overflow import is_overflow, is_overflow_by_size
from rotator.errors import BadRequestError
from rotator.failures.rules import Kind
from rotator.model.request import COMPACT, COUNT_CONTENT, INPUT_TOKENS, RESPONSES_ROUTES, Reply, Request
from rotator.pipeline.admit import admit
from rotator.pipeline.answer_stream import AnswerStream
from rotator.pipeline.context import Context
from rotator.pipeline.draft import Draft
from rotator.pipeline.issuers import Issuers, is_shared
from rotator.pipeline.requester import Requester
from rotator.pipeline.resolve import resolve
from rotator.pipeline.shortlist import AT_ONCE, Shortlist
from rotator.pipeline.stages import next_stage
from rotator.pipeline.stream import Stream
from rotator.planning.planner import Planner, PlanningInputs, dialect_of
from rotator.providers.facts import ModelFacts
from rotator.routing.provider import Provider, Target

Serve = Callable[[Context, Request], Awaitable[Reply | Stream]]  # the signature of `run_phases`


async def run_phases(context: Context, request: Request) -> Reply | Stream:
    """Resolves, plans, admits and sends a request, and returns its reply or stream.

    If no target can count tokens, a request to count them is answered with our own estimate.
    """
    await next_stage()
    targets, choices = await resolve(context, request)
    requests.check(request)
    estimate = requests.prompt_tokens(request)
    shortlist = None if choices is None else Shortlist(context, request, estimate, choices)
    if request.route in COUNTING:
        targets, shortlist = shortlist.all_choices()[:1] if shortlist else targets, None
        if not (targets and _can_count_tokens(targets[0].provider, request.route)):
            return _estimated_count(request, estimate)
        targets = [target for target in targets if _can_count_tokens(target.provider, request.route)]
    elif request.route == COMPACT:
        targets, shortlist = _compacting_targets(context, shortlist.all_choices() if shortlist else targets), None
    issuers = Issuers(context)
    inputs = await _planning_inputs(context, request, targets, issuers, shortlist.facts if shortlist else {})
    planner = Planner(request, estimate, inputs)
    plans = await (shortlist.first_plans(planner) if shortlist else planner.plan(targets))
    if request.route in RESPONSES_ROUTES:
        await issuers.check_access(request.body)

    if context.caller.limits:
        await admit(context)
    if request.size > requests.LARGE:
        for _ in requests.encode_ahead(plans[0].request.body):
            await asyncio.sleep(0)
    await next_stage()
    draft = Draft(request, estimate)
    requester = Requester(context, draft, targets, shortlist, inputs, issuers)
    try:
        call = await requester.first_call(planner, plans)
        answer, attempt = await requester.send(call)
    except BadRequestError as error:
        if request.route in COUNTING and error.code == Kind.NO_ROUTE:
            return _estimated_count(request, estimate)
        if request.route in INSPECTORS and _is_overflow(context, error, estimate, inputs.facts):
            # Coding agents compact their history on this code, so it replaces the provider's own.
            error.code = "context_length_exceeded"
        raise
    if not isinstance(answer, Reply):
        return AnswerStream(context, draft, requester, answer)
    if attempt.flaw:
        return await requester.without_flaw(call, answer, attempt)
    await next_stage()
    attempt.close()  # free the key now, so that a caller who reads slowly does not hold it
    return answer


async def _planning_inputs(
    context: Context, request: Request, targets: list[Target], issuers: Issuers, facts: dict[Target, ModelFacts]
) -> PlanningInputs:
    """Gathers what the planner needs. It adds each target's model facts to `facts`."""
    dialect, services = dialect_of(request), context.services
    if dialect and is_shared(context, dialect.name) and (referred := state.opaque_in(request.body)):
        await issuers.fetch(referred)
    if dialect or request.route in INSPECTORS:
        for target in targets:
            facts[target] = await services.catalog.facts(target, request.headers)
    model, client = context.record.model, context.caller.identity
    return PlanningInputs(context.settings, model, client, facts, services.overrides, issuers.provider_of)


def _is_overflow(context: Context, error: BadRequestError, tokens: int, facts: dict[Target, ModelFacts]) -> bool:
    """Returns whether the error means that the prompt does not fit in the model's context."""
    if is_overflow(error.detail):
        return True
    if not (error.detail and error.status in (400, 422)) or error.content_refused:
        return False
    refusing = {attempt.target for attempt in context.record.attempts}
    largest = max((known.context for target, known in facts.items() if str(target) in refusing), default=0)
    return is_overflow_by_size(error.detail, tokens, largest)


def _can_count_tokens(provider: Provider, route: str) -> bool:
    return COUNTING[route].name in provider.dialects and bool(provider.base) and not provider.rules.emulates_dialects


def _compacting_targets(context: Context, targets: list[Target]) -> list[Target]:
    """Returns the first few targets whose provider may compact a conversation."""
    if able := [target for target in targets if target.provider.stores_responses]:
        return able[:AT_ONCE]
    message = f"No provider of '{context.record.model}' compacts conversations. Ask the model for a summary instead."
    raise BadRequestError(message, status=404, code="unsupported_content", param="model")


def _estimated_count(request: Request, estimate: int) -> Reply:
    count: dict[str, object] = {"totalTokens" if request.route == COUNT_CONTENT else "input_tokens": estimate}
    if request.route == INPUT_TOKENS:
        count["object"] = "response.input_tokens"
    return Reply({"Content-Type": "application/json"}, orjson.dumps(count))
