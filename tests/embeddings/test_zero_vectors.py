"""An all-zero vector is a bad reply."""

import base64

import numpy as np
import pytest

from tests.embeddings.checks import numbered, right, together
from tests.provider import embedded, reply, vector

ZEROS = {
    "floats": [0.0] * 8,
    "whole numbers": [0] * 8,
    "negative": [-0.0] * 8,
    "too small for float32": [1e-60] * 8,
    "base64": base64.b64encode(bytes(32)).decode(),
    "negative base64": base64.b64encode(np.full(8, -0.0, "<f4")).decode(),
}


def zero_for(text, zeros=ZEROS["floats"]):
    async def step(call):
        answer = embedded(call.body)
        for given, row in zip(call.inputs, answer["data"], strict=True):
            if given == text:
                row["embedding"] = zeros
        return await reply(answer)(call)

    return step


@pytest.mark.parametrize("zeros", ZEROS.values(), ids=ZEROS)
async def test_one_among_good_ones_is_asked_of_another_key(serve, provider, zeros):
    provider.script, proxy, texts = {"*": [zero_for("text 3", zeros)]}, await serve(), numbered(5)
    assert right(await proxy.embed(texts), texts) and right(await proxy.embed(texts), texts)
    assert sorted(provider.keys()) == ["a", "b"]


async def test_a_text_that_always_gets_one_fails_only_its_caller_and_is_not_cached(serve, provider):
    provider.script, proxy = {"*": zero_for("bad")}, await serve()
    good, bad = await together(proxy.client, ["good", "bad"])
    assert right(good, ["good"]) and bad.status == 502 and "all zeros" in str(bad)
    provider.script = {}
    assert right(await proxy.embed("bad"), ["bad"])


async def test_one_on_a_providers_own_route_is_asked_again(serve, provider):
    answers = [reply({"embeddings": [{"values": values}]}) for values in (ZEROS["floats"], vector("x").tolist())]
    provider.script = {"*": answers}
    proxy = await serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai", GEMINI_API_KEYS="g,h")
    assert right(await proxy.embed("x", "gemini/e", input_type="query"), ["x"])
