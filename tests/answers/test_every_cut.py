"""Wherever a stream is cut, and in every crossing of dialects, the SDKs assemble exactly the uncut answer, or raise."""

import asyncio

import pytest

from tests.answers.callers import CALLERS, FAILURES
from tests.answers.scripted import Model, Said, events_on, obeys, starts_again, wanders
from tests.api.agents import WIRES

pytestmark = pytest.mark.slow

TEXT = "Oslo is mild, Oslo is mild, and so is Bergen — 北京 too,\n\nbut I will look them up"
ANSWERS = {
    "text": Said(text=TEXT),
    "all": Said("Two cities, two calls.", TEXT[-46:], ('{"city": "Oslo"}', '{"city": "Bergen"}')),
}


async def cut_everywhere(serve_wire, provider, client, wire, said, behaviour):
    """Returns what the SDK made of each cut, and the model."""
    proxy, model = await serve_wire(wire), Model(wire, said, behaviour)
    provider.script = {"*": model}
    asked = (CALLERS[client](proxy, f"mock/cut-{count}") for count in range(1, len(events_on(wire, said))))
    return await asyncio.gather(*asked, return_exceptions=True), model


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("client", CALLERS)
@pytest.mark.parametrize(("answer", "behaviour"), [("text", obeys), ("all", obeys), ("all", starts_again)])
async def test_a_model_that_obeys_or_starts_again_gives_the_whole_answer(
    serve_wire, provider, client, wire, answer, behaviour
):
    heard, model = await cut_everywhere(serve_wire, provider, client, wire, ANSWERS[answer], behaviour)
    assert [getattr(one, "said", one) for one in heard] == [ANSWERS[answer]] * len(heard)
    assert all(len(one.ids) == 1 for one in heard)
    assert all(calls[0].key != calls[1].key and len(calls) <= 3 for calls in model.calls.values() if calls[1:])
    assert sum(len(calls) > 1 for calls in model.calls.values()) >= len(heard) - 2


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("client", CALLERS)
async def test_a_model_that_wanders_is_never_joined_on(serve_wire, provider, client, wire):
    said = ANSWERS["all"]
    heard, model = await cut_everywhere(serve_wire, provider, client, wire, said, wanders)
    # Before any text has gone out, the other answer is as good as the first.
    assert {one.said for one in heard if not isinstance(one, FAILURES)} <= {said, wanders(said, [])}
    has_text = [said.text[:5] in str(events_on(wire, said)[:count]) for count in range(1, len(heard) + 1)]
    assert all(isinstance(one, FAILURES) or one.said == said for one, sent in zip(heard, has_text, strict=True) if sent)
    assert sum(isinstance(one, FAILURES) for one in heard) >= 5 and max(map(len, model.calls.values())) == 3
