"""The phases in order, for every route but embeddings, whose requests share their calls."""

import asyncio

import orjson

from rotator.dialects import requests
from rotator.dialects.replies import DIALECTS
from rotator.model.request import COUNT_TOKENS, Reply, Request
from rotator.model.usage import Usage
from rotator.pipeline.admit import admit
from rotator.pipeline.context import Context
from rotator.pipeline.order import able, keep_conversation, order
from rotator.pipeline.relay import Relay
from rotator.pipeline.resolve import resolve
from rotator.pipeline.retry import retry
from rotator.pipeline.stream import Stream
from rotator.transports.registry import is_direct


async def serve(context: Context, request: Request) -> Reply | Stream:
    """The provider's answer as bytes. Close a stream, and then the context."""
    services, record = context.services, context.record
    targets = await resolve(context, request)
    requests.check(request)
    targets = able(context, request, targets)
    estimate = requests.prompt_tokens(request)
    if request.route == COUNT_TOKENS:
        if not is_direct(targets[0].provider, COUNT_TOKENS):
            return Reply({"Content-Type": "application/json"}, orjson.dumps({"input_tokens": estimate}))
        targets = [target for target in targets if is_direct(target.provider, COUNT_TOKENS)]

    await admit(context, estimate)
    conversation = requests.conversation(request, context.caller.name) if request.route in DIALECTS else None
    candidates = await order(context, request, targets, estimate, conversation)
    if request.size > 8 * requests.SLICE:
        for _ in requests.encode_ahead(request.body):
            await asyncio.sleep(0)

    call = Relay(context, request, estimate)
    try:
        answer, attempt = await retry(services, call, candidates, context.settings.max_wait)
    except asyncio.CancelledError:
        if record.attempts and record.attempts[-1].outcome == "cancelled":
            record.usage = Usage(estimate)  # a caller who leaves in mid-call has still had the prompt read
        raise
    context.attempt, record.target = attempt, str(attempt.target)
    if conversation:
        keep_conversation(services.pool.state, conversation, attempt.lease)
    if isinstance(answer, Reply):
        attempt.close(record.usage.total)  # a slow reader of a whole reply holds no key
    return answer
