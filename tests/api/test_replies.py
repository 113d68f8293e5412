"""Replies that look like answers and are not, and the other way round."""

import json

import pytest

from tests.harness import HI, events_of
from tests.provider import DONE, chunk, completion, reply, stream


@pytest.mark.parametrize(
    ("text", "logprob", "read"),
    [("cut \ud83d", -1.0, ("cut \ufffd", -1.0)), ("sure", float("-inf"), ("sure", -9999.0))],
)
async def test_an_answer_in_json_that_is_not_quite_valid_is_paid_for_once(serve, provider, text, logprob, read):
    answer = completion({"content": text})
    answer["choices"][0]["logprobs"] = {"content": [{"token": "x", "logprob": logprob}]}
    provider.script, proxy = {"*": reply(answer)}, await serve()
    for got in ((await proxy.chat()).json, await proxy.client.acompletion(model="mock/m", messages=HI)):
        [choice] = got["choices"]
        assert (choice["message"]["content"], choice["logprobs"]["content"][0]["logprob"]) == read
    provider.script = {"*": stream(chunk(text, "stop", logprobs=logprob))}
    assert (await proxy.chat(stream=True)).text.endswith(DONE) and len(provider.calls) == 3


async def test_a_byte_order_mark_before_a_stream_is_passed_over(serve, provider):
    provider.script = {"*": stream(f"\ufeffdata: {json.dumps(chunk('x', 'stop'))}\n\n")}
    answer = await (await serve()).chat(stream=True)
    assert (events_of(answer.text), len(provider.calls)) == ([chunk("x", "stop")], 1)
