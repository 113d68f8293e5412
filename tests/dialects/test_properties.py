"""What holds for any conversation and any reply, between any two dialects."""

import contextlib
import copy
import json
import random
import re

import orjson
import pytest

from rotator.dialects import sse
from rotator.dialects.apis import BY_NAME
from rotator.dialects.events import assemble
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Reasoning, Text, ToolResult, ToolUse
from rotator.dialects.opaque import plain_id
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.translation import Translation
from rotator.errors import BadRequestError
from tests.dialects.samples import NAMES, PAIRS, as_request, as_stream, as_whole, conversation, recipient, reply_events
from tests.replay.crossing import cross_request
from tests.replay.replies import hear
from tests.replay.requests import losses


def gist(parts):
    """What must survive of some parts, whatever their ids and states."""
    described = []
    for part in parts:
        match part:
            case Text() | Reasoning() if part.text:
                described.append((type(part), part.text))
            case ToolUse():
                described.append((plain_id(part.id), part.name, json.loads(part.arguments)))
            case ToolResult():
                described.append((part.call_id, part.text))
            case Text() | Reasoning():
                pass
            case _:
                described.append((part.mime, part.data))
    return described


def read_back(dialect, *, whole=None, stream=b""):
    reader = BY_NAME[dialect].reply_reader(Fitting("p", "model"))
    for event in [] if whole else sse.events(stream):
        reader.read_event(sse.parse(event))
    if whole:
        reader.read_whole(whole)
    answer = assemble(reader.finish())
    return gist(answer.parts), answer.finish


def translator(wire, client):
    asked = recipient()
    return Translation(BY_NAME[client], asked.request, asked.prompt, BY_NAME[wire], Fitting("p", "model")).reply(0)


@pytest.mark.parametrize(("client", "wire"), PAIRS)
def test_a_conversation_is_the_same_after_a_round_trip(client, wire):
    chance = random.Random(3)
    for _ in range(20):
        prompt = conversation(chance)
        request = as_request(prompt, client)
        untouched = copy.deepcopy(request)
        there = cross_request(request, client, wire).body
        back = BY_NAME[client].read_request(cross_request(there, wire, client).body)
        assert not losses(request, there) and request == untouched
        assert [(t.role, gist(t.parts)) for t in back.turns] == [(t.role, gist(t.parts)) for t in prompt.turns]
        assert [(t.name, t.schema) for t in back.tools] == [(t.name, t.schema) for t in prompt.tools]


@pytest.mark.parametrize(("wire", "client"), PAIRS)
def test_a_translated_stream_adds_up_to_the_translated_whole_reply(wire, client):
    chance = random.Random(4)
    for _ in range(20):
        events, streaming = reply_events(chance), translator(wire, client)
        whole = translator(wire, client).whole(as_whole(events, wire))
        stream = streaming.feed(as_stream(events, wire)) + streaming.finish()
        original = assemble(events)
        assert (
            read_back(client, stream=stream)
            == read_back(client, whole=whole)
            == (gist(original.parts), original.finish)
        )
        assert hear(client, stream.decode()) == hear(client, json.dumps(whole))


@pytest.mark.parametrize(("wire", "client"), PAIRS)
def test_any_split_of_a_stream_gives_the_same_translation(wire, client):
    def translated(pieces):
        framer, streaming = sse.Framer(), translator(wire, client)
        written = b"".join(streaming.feed(framer.feed(piece)) for piece in pieces) + streaming.finish()
        return re.sub(rb'"\w*[0-9a-f]{24}"|rotator1[\w+/-]*', b"", written)  # the ids that are made up on the way

    chance = random.Random(5)
    for _ in range(10):
        content = as_stream(reply_events(chance), wire).replace(b"\n", chance.choice([b"\n", b"\r\n"]))
        cuts = sorted(chance.sample(range(len(content)), chance.choice([1, 10, 200])))
        pieces = [content[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert translated(pieces) == translated([content])


def damaged(chance, value):
    """A copy with one node, anywhere, replaced by a value of some other type."""
    value = orjson.loads(orjson.dumps(value))
    places, unread = [], [value]
    while unread:
        holder = unread.pop()
        for place, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            places.append((holder, place))
            unread += [item] if isinstance(item, dict | list) else []
    holder, place = chance.choice(places)
    holder[place] = chance.choice([None, 7, True, "", "x", [], ["x"], [[]], {}, {"type": []}, [{}]])
    return value


@pytest.mark.parametrize("client", NAMES)
def test_a_damaged_request_is_translated_or_refused_by_name(client):
    chance = random.Random(6)
    for _ in range(300):
        request = damaged(chance, as_request(conversation(chance), client))
        BY_NAME[client].fit(request, Fitting("p", "model"))
        try:
            cross_request(request, client, chance.choice([name for name in NAMES if name != client]))
        except BadRequestError as error:
            assert error.param and error.param in error.message


@pytest.mark.parametrize("wire", NAMES)
def test_a_damaged_reply_is_well_formed_or_refused_when_translated(wire):
    chance = random.Random(7)
    for _ in range(150):
        events, client = reply_events(chance), chance.choice([name for name in NAMES if name != wire])
        with contextlib.suppress(UntranslatableReplyError):
            whole = translator(wire, client).whole(damaged(chance, as_whole(events, wire)))
            assert hear(client, json.dumps(whole)).stop
        chunks = damaged(chance, [sse.parse(event) for event in sse.events(as_stream(events, wire))])
        streaming = translator(wire, client)
        stream = (
            streaming.feed(b"".join(b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks)) + streaming.finish()
        )
        assert bool(hear(client, stream.decode()).stop) != bool(streaming.error)
