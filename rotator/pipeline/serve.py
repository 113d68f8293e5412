"""The entry point for every route except embeddings, which go through the batcher to share their calls."""

from collections.abc import Awaitable

from rotator.model.request import RESPONSES_ROUTES, Reply, Request
from rotator.pipeline.cached import serve_with_cache
from rotator.pipeline.context import Context
from rotator.pipeline.conversation import serve_in_conversation
from rotator.pipeline.phases import run_phases
from rotator.pipeline.stream import Stream


def serve(context: Context, request: Request) -> Awaitable[Reply | Stream]:
    """Returns the answer as bytes in the caller's dialect. If it is a stream, close it before the context.

    A request passes through stored conversations, then the reply cache, and then the phases.
    """
    if request.route in RESPONSES_ROUTES:
        return serve_in_conversation(context, request, _serve_stateless)
    return _serve_stateless(context, request)


def _serve_stateless(context: Context, request: Request) -> Awaitable[Reply | Stream]:
    if context.settings.reply_cache or "cache-control" in request.headers:
        return serve_with_cache(context, request, run_phases)
    return run_phases(context, request)
