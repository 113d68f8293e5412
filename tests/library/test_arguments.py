"""Arguments and answers, as users of the OpenAI SDK expect them."""

import asyncio
import copy
import json
import pickle
from enum import Enum

import httpx
import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionMessage

from rotator import BadRequestError, ProviderError, RateLimitError, RotatingClient
from rotator.library import arguments
from tests.harness import HI, TEXT, until
from tests.provider import after, chunk, completion, error, limited, reply, stream, vector


def test_options_are_not_sent_upstream(client, upstream):
    options = {"timeout": httpx.Timeout(30), "num_retries": 2, "max_retries": None, "extra_query": {"a": "b"}}
    options |= {"top_p": openai.NOT_GIVEN, "seed": openai.omit, "extra_body": {"own": 1}}
    options |= {"extra_headers": {"X-Title": "app", "Authorization": "Bearer other"}}
    client.completion(model="mock/m", messages=HI, **options)
    client.embedding(model="mock/e", input="x", **options)
    chat, embedding = upstream.calls
    assert chat.body == {"model": "m", "messages": HI, "own": 1}
    assert embedding.body.keys() - {"encoding_format"} == {"model", "input", "own"}
    assert (chat.headers["x-title"], chat.key, embedding.key) == ("app", "a", "a")


@pytest.mark.parametrize(
    ("method", "fields"),
    [("completion", {"messages": HI}), ("aembedding", {"input": "x"}), ("rerank", {"query": "q", "documents": ["a"]})],
)
async def test_a_timeout_ends_the_call_and_frees_its_key(client, upstream, method, fields):
    upstream.script["*"] = after(600)
    with pytest.raises(TimeoutError) as raised:
        await getattr(client, method)(model="mock/m", timeout=np.float32(0.1), **fields)
    assert isinstance(raised.value, ProviderError) and (raised.value.status, raised.value.code) == (504, "timeout")
    await until(lambda: not client.operations.in_flight and all(call.dropped for call in upstream.calls))


def test_a_streams_timeout_is_for_each_silence(client, upstream):
    upstream.script["*"] = stream(chunk("x"), 600)
    chunks = client.completion(model="mock/m", messages=HI, stream=True, timeout=1)
    assert next(chunks).choices[0].delta.content == "x"
    with pytest.raises(TimeoutError):
        next(chunks)


def test_retries_follow_a_failure_that_may_soon_pass_and_no_other(upstream, monkeypatch):
    monkeypatch.setattr(arguments, "INITIAL_PAUSE", 0)
    with RotatingClient(api_keys={"mock": "a"}, api_bases={"mock": upstream.url}, max_wait=0) as client:
        upstream.script["*"] = [limited(0.1)]
        assert client.completion(model="mock/m", messages=HI, num_retries=3).choices[0].message.content == TEXT
        for step, kind in [(error(400, param="messages"), BadRequestError), (limited(600), RateLimitError)]:
            upstream.script["*"], calls = step, len(upstream.calls)
            with pytest.raises(kind):
                client.completion(model="mock/m", messages=HI, num_retries=3)
            assert len(upstream.calls) == calls + 1


def test_numpy_values_iterables_and_the_sdks_objects(client, upstream):
    messages = (message for message in [*HI, ChatCompletionMessage(role="assistant", content="yes"), *HI])
    numbers = {"temperature": np.float32(0.7), "top_p": np.float64(0.5), "seed": np.int64(7), "logprobs": np.True_}
    client.completion(model=np.str_("mock/m"), messages=messages, logit_bias={np.int64(5): np.int8(-1)}, **numbers)
    sent = {"temperature": 0.7, "top_p": 0.5, "seed": 7, "logprobs": True, "logit_bias": {"5": -1}, "model": "m"}
    assert upstream.calls[0].body == sent | {"messages": [*HI, {"role": "assistant", "content": "yes"}, *HI]}
    texts = np.array(["x", "y"])
    for given in (texts, texts.astype(object), list(texts), tuple(texts), iter("xy")):
        answer = client.embedding(model="mock/e", input=given, dimensions=np.int32(4))
        assert [row.embedding for row in answer.data] == [vector(text, 4).tolist() for text in "xy"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"timeout": "soon"}, "'timeout'"), ({"max_retries": -1}, "'max_retries'"), ({"user": b"bytes"}, "JSON")],
)
def test_an_argument_that_cannot_be_used_is_named(client, upstream, fields, cause):
    with pytest.raises(BadRequestError, match=cause):
        client.completion(model="mock/m", messages=HI, **fields)
    assert upstream.calls == []


class Colour(Enum):
    RED = "red"


class Part(pydantic.BaseModel):
    colour: Colour
    note: str | None = None


class Machine(pydantic.BaseModel):
    parts: list[Part]
    count: int = 1


class Tree(pydantic.BaseModel):
    children: list["Tree"]
    part: Part = pydantic.Field(description="What it is made of")


def test_a_pydantic_class_is_sent_as_the_sdk_sends_it_and_parses_the_reply(client, upstream):
    machine = Machine(parts=[Part(colour=Colour.RED)])
    upstream.script["*"] = reply(completion({"content": machine.model_dump_json()}))
    with openai.OpenAI(base_url=upstream.url, api_key="a") as sdk:
        sdk.chat.completions.parse(model="m", messages=HI, response_format=Machine)
    message = client.completion(model="mock/m", messages=HI, response_format=Machine).choices[0].message
    assert upstream.calls[1].body["response_format"] == upstream.calls[0].body["response_format"]
    assert message.parsed == machine
    client.completion(model="mock/m", messages=[*HI, message, *HI])
    assert upstream.calls[2].body["messages"][1] == {"role": "assistant", "content": machine.model_dump_json()}


def test_a_reply_that_does_not_fit_its_class_is_still_returned(client, upstream):
    message = client.completion(model="mock/m", messages=HI, response_format=Tree).choices[0].message
    assert upstream.calls[0].body["response_format"]["json_schema"]["schema"]["required"] == ["children", "part"]
    assert message.content == TEXT
    with pytest.raises(pydantic.ValidationError):
        _ = message.parsed


@pytest.mark.parametrize("field", ["results", "data"])  # Cohere's, Voyage's
def test_rerank(client, upstream, field):
    upstream.script["*"] = reply({field: [{"index": 1, "relevance_score": 0.9}]})
    asked = {"model": "mock/r", "query": "q", "documents": np.array(["a", "b"]), "top_n": np.int64(1)}
    for ranking in (client.rerank(**asked), asyncio.run(client.arerank(**asked))):
        assert [(result.index, result.relevance_score) for result in ranking.results] == [(1, 0.9)]
    call = upstream.calls[0]
    assert (call.path, call.body) == ("/v1/rerank", {"model": "r", "query": "q", "documents": ["a", "b"], "top_n": 1})


def test_an_answer_is_plain_data(client):
    answer = client.completion(model="mock/m", messages=HI)
    assert json.loads(answer.model_dump_json()) == json.loads(json.dumps(answer)) == answer.model_dump() == answer
    for twin in (copy.deepcopy(answer), pickle.loads(pickle.dumps(answer))):
        assert twin.choices[0].message.content == TEXT
    answer.choices[0].message.content = "edited"
    assert answer["choices"][0]["message"]["content"] == "edited"


def test_retries_may_be_unlimited():
    assert arguments.take_options({"max_retries": float("inf")})[0].retries > 1000
