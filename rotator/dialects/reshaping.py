"""Writes a whole reply as a stream, or a stream as a whole reply, in the same dialect."""

import orjson

from rotator.dialects import requests, sse
from rotator.dialects.events import assemble
from rotator.dialects.fitting import Fitting
from rotator.dialects.lenient import json_object
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.relaying import Wanted
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.tools import as_functions
from rotator.dialects.writing import Recipient


def reshaped(content: bytes, wanted: Wanted, model: str, now: int) -> bytes | None:
    """Converts a whole reply to a stream if the request wants one, and otherwise a stream to a whole reply.

    Returns None if the conversion would lose anything.
    """
    dialect, body, prompt = wanted.dialect, wanted.request.body, wanted.prompt
    if not prompt or requests.wants_logprobs(body) or prompt.hosted_tools or as_functions(prompt)[1]:
        return None
    reader = dialect.reply_reader(Fitting("", ""))
    if body.get("stream"):
        reader.read_whole(json_object(content))
    else:
        for event in filter(None, map(sse.parse, sse.events(content))):
            reader.read_event(event)
    try:
        events = reader.finish()
    except UntranslatableReplyError:
        return None
    if any(isinstance(event, OpaqueState) and event.holds_state for event in events):
        return None
    recipient = Recipient(body, prompt, model, now)
    if body.get("stream"):
        return b"".join(map(dialect.stream_writer(recipient).write, events))
    return orjson.dumps(dialect.write_reply(assemble(events), recipient))
