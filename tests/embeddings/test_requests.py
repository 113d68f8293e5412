"""One caller's embedding request: its shapes, its parameters, its size and the cache."""

import asyncio
import json

import pytest

from tests.embeddings.checks import capped, right, vectors_in
from tests.provider import after, embedded, error, limited, reply, vector


def edited(change, floats=False):
    async def step(call):
        answer = embedded(call.body, floats)
        change(answer)
        return await reply(answer)(call)

    return step


async def test_each_caller_gets_its_own_format_whatever_upstream_sends(serve, provider):
    provider.script = {"*": edited(dict, floats=True)}
    proxy = await serve()
    asked = [proxy.client.aembedding(model="mock/e", input=form, encoding_format=form) for form in ("base64", "float")]
    packed, plain = await asyncio.gather(*asked)
    assert isinstance(packed.data[0].embedding, str) and plain.data[0].embedding == vector("float").tolist()
    assert vectors_in(packed) == [vector("base64").tolist()] and len(provider.calls) == 1
    assert (await proxy.openai.embeddings.create(model="mock/e", input="x")).data[0].embedding == vector("x").tolist()


async def test_indexes_are_the_callers_and_cached_inputs_are_free(serve, provider):
    provider.script = {"*": edited(lambda answer: answer["data"].reverse())}
    proxy = await serve()
    await proxy.embed(["a"])
    answer = await proxy.embed(["b", "a", "c", "b"])
    assert right(answer, ["b", "a", "c", "b"]) and answer.json["usage"]["total_tokens"] == 4
    assert [call.inputs for call in provider.calls] == [["a"], ["b", "c"]]
    again = await proxy.embed("c")
    assert (again.json["usage"]["total_tokens"], again.headers["x-rotator-key"]) == (0, "cache")


async def test_the_cache_is_private_bounded_and_can_be_passed_by(serve, provider):
    proxy = await serve(
        PROXY_API_KEY="own", ROTATOR_CLIENTS__APP__KEY="app", ROTATOR_CACHE_MB=0.01, ROTATOR_DISK_CACHE_MB=0
    )
    for options, calls in (({}, 1), ({}, 1), ({"key": "app"}, 2), ({"headers": {"Cache-Control": "no-cache"}}, 3)):
        await proxy.embed("x", **options)
        assert len(provider.calls) == calls
    hundred = [str(number) for number in range(100)]
    await proxy.embed(hundred)
    await proxy.embed(hundred)
    assert 70 < len(provider.calls[-1].inputs) < 100
    uncached = await serve(ROTATOR_CACHE_MB=0)
    assert [(await uncached.embed("x")).headers["x-rotator-attempts"] for _ in range(2)] == ["1", "1"]


async def test_a_large_request_is_split_and_a_limited_part_retries_alone(serve, provider):
    provider.script, texts = {"b": [limited(60)]}, [f"text {number}" for number in range(250)]
    answer = await (await serve(MOCK_EMBED_BATCH=100)).embed(texts)
    assert right(answer, texts) and answer.json["usage"]["total_tokens"] == sum(len(text) + 1 for text in texts)
    assert sorted(len(call.inputs) for call in provider.calls if call.key == "a") == [50, 100, 100]
    assert provider.keys().count("b") == 1


async def test_fifty_thousand_inputs_come_back_in_order_and_more_than_the_limit_is_refused(serve, provider):
    async def numbered(call):
        return await reply({"data": [{"embedding": [float(text) + 1]} for text in call.inputs]})(call)

    provider.script, proxy = {"*": numbered}, await serve(MOCK_EMBED_BATCH=500)
    answer = await proxy.embed([str(number) for number in range(50_001)])
    assert [(row["index"], *row["embedding"]) for row in answer.json["data"]] == [(n, n + 1) for n in range(50_001)]
    assert sum(provider.most_open.values()) <= 32
    assert (await proxy.embed(["x"] * 65_537)).status == 413


@pytest.mark.parametrize("said", ["batch size 40 > maximum allowed batch size 32", "Too many inputs", "Nope"])
async def test_an_unknown_cap_is_learned(serve, provider, said):
    provider.script, proxy = {"*": capped(32, said)}, await serve()
    for letter in "ab":
        provider.calls.clear()
        texts = [f"{letter}{number}" for number in range(100)]
        assert right(await proxy.embed(texts), texts)
    assert len(provider.calls) == 4


async def test_a_token_cap_is_learned(serve, provider):
    async def tight(call):
        return await error(400, "Too many tokens", code="3210")(call) if len("".join(call.inputs)) > 3000 else None

    provider.script, proxy = {"*": tight}, await serve()
    for letter in "ab":
        provider.calls.clear()
        texts = [f"{letter * 300}{number}" for number in range(40)]
        assert right(await proxy.embed(texts), texts)
    assert len(provider.calls) < 10 and sum(len(call.inputs) for call in provider.calls) == 40


async def test_a_model_that_changes_width_is_never_mixed_with_its_cached_vectors(serve, provider):
    async def narrow(call):
        return await reply(embedded(call.body | {"dimensions": 4}))(call)

    proxy = await serve()
    await proxy.embed("x")
    provider.script = {"*": narrow}
    assert right(await proxy.embed(["x", "y"]), ["x", "y"], 4)


async def test_geminis_own_embeddings_wire(serve, provider):
    provider.script = {"*": reply({"embeddings": [{"values": vector(text, 4).tolist()} for text in "xy"]})}
    proxy = await serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai", GEMINI_API_KEY="g", GEMINI_WIRE="litellm")
    assert right(await proxy.embed(["x", "y"], "gemini/e", dimensions=4, input_type="query"), ["x", "y"], 4)
    assert {"outputDimensionality": 4, "taskType": "RETRIEVAL_QUERY"}.items() <= provider.calls[0].body["requests"][
        0
    ].items()


async def test_the_wait_limit_applies_to_lack_of_progress(serve, provider):
    provider.script = {"a": [None, limited(0.3)] * 4}
    proxy = await serve("a", MOCK_EMBED_BATCH=1, MOCK_CONCURRENCY=1, ROTATOR_MAX_WAIT=0.8)
    assert right(await proxy.embed(list("vwxyz")), list("vwxyz"))


async def test_when_the_quota_runs_out_the_parts_in_flight_are_not_thrown_away(serve, provider):
    provider.script = {"a": [after(0.2), limited(600)]}
    proxy = await serve("a", MOCK_EMBED_BATCH=1)
    assert (await proxy.embed(["x", "y"])).status == 429
    assert right(await proxy.embed(provider.calls[0].inputs), provider.calls[0].inputs)


async def test_a_fatal_error_names_the_input_and_a_retry_pays_only_for_what_is_missing(serve, provider):
    async def picky(call):
        return await error(400, "Unusable")(call) if "bad" in call.inputs else None

    provider.script, proxy = {"*": picky}, await serve(MOCK_EMBED_BATCH=4, MOCK_CONCURRENCY=1)
    texts = [f"t{number}" for number in range(400)]
    answer = await proxy.embed([*texts[:6], "bad", *texts[6:]])
    assert (answer.status, answer.json["error"]["param"]) == (400, "input[6]") and "Unusable" in answer.text
    assert len(provider.calls) < 30
    provider.calls.clear()
    assert right(await proxy.embed(texts[:6]), texts[:6]) and not provider.calls


@pytest.mark.parametrize("ids", [[15339, 1917], [[15339, 1917]]])
async def test_token_ids_are_decoded_for_any_model_but_openais(serve, provider, ids):
    proxy = await serve(OPENAI_API_BASE=provider.url)
    assert right(await proxy.embed(ids), ["hello world"])
    assert len((await proxy.embed(ids, "openai/text-embedding-3-small")).json["data"]) == 1
    assert provider.calls[1].inputs == [[15339, 1917]]


@pytest.mark.parametrize("given", [None, [], [[]], ["a", 1], [1, "a"], [[1, -1]], [[10**7]], {"a": 1}, [True], [1.5]])
async def test_any_other_shape_is_refused(serve, provider, given):
    answer = await (await serve()).embed(given)
    assert (answer.status, answer.json["error"]["param"][:5], provider.calls) == (400, "input", [])


async def test_widths_have_their_own_batches_and_cache_entries(serve, provider):
    proxy = await serve()
    for _ in range(2):
        answers = await asyncio.gather(*(proxy.embed("x", dimensions=width) for width in (256, 768)))
        assert right(answers[0], ["x"], 256) and right(answers[1], ["x"], 768)
    assert len(provider.calls) == 2


async def test_a_provider_that_ignores_dimensions_is_an_error(serve, provider):
    provider.script = {"*": reply(embedded({"model": "e", "input": ["x"]}))}
    answer = await (await serve()).embed("x", dimensions=4)
    assert (answer.status, answer.json["error"]["param"]) == (400, "dimensions")


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("voyage", {"output_dimension": 4, "input_type": "document", "encoding_format": "base64"}),
        ("jina", {"dimensions": 4, "task": "retrieval.passage", "embedding_type": "base64"}),
        ("nvidia", {"dimensions": 4, "input_type": "passage", "encoding_format": "base64"}),
        ("mistral", {"output_dimension": 4, "encoding_format": "base64"}),
        ("gemini", {"dimensions": 4}),
    ],
)
async def test_parameters_get_each_providers_names(serve, provider, name, sent):
    proxy = await serve(**{f"{name}_API_BASE": provider.url})
    assert right(await proxy.embed("x", f"{name}/e", output_dimension=4, task_type="RETRIEVAL_DOCUMENT"), ["x"], 4)
    assert provider.calls[0].body == {"model": "e", "input": ["x"], **sent}


async def test_where_each_input_is_a_request_the_limits_count_it_so(serve, provider):
    proxy = await serve("", GEMINI_API_BASE=provider.url, GEMINI_API_KEYS="a,b", GEMINI_RPM=5)
    assert right(await proxy.embed(list("01234567"), "gemini/e"), list("01234567"))
    assert sorted(len(call.inputs) for call in provider.calls) == [3, 5]
    assert (await proxy.embed(list("xyz"), "gemini/e")).status == 429


async def test_a_prompt_name_is_a_configured_prefix(serve):
    proxy = await serve(MOCK_PROMPTS=json.dumps({"query": "query: "}))
    assert right(await proxy.embed("x", prompt_name="query"), ["query: x"])
    assert right(await proxy.embed(["x", "y"], prompt_name="query"), ["query: x", "query: y"])
    assert (await proxy.embed("x", prompt_name="other")).status == 400


@pytest.mark.parametrize(
    "damage",
    [
        lambda answer: answer["data"].append(answer["data"][0]),
        lambda answer: answer["data"].clear(),
        lambda answer: answer["data"][0].update(index=7),
        lambda answer: answer["data"][0].update(embedding=[float("nan")] * 8),
        lambda answer: answer["data"][0].update(embedding=[1e39] * 8),
        lambda answer: answer["data"][0].update(embedding=[None] * 8),
        lambda answer: answer["data"][0].update(embedding=[[1.0] * 8]),
        lambda answer: answer["data"][0].update(embedding="not base64"),
    ],
)
async def test_a_damaged_answer_reaches_nobody(serve, provider, damage):
    provider.script = {"*": edited(damage)}
    assert (await (await serve()).embed(["x", "y"])).status == 502
    provider.script = {"a": [edited(damage)]}
    assert right(await (await serve()).embed(["x", "y"]), ["x", "y"])


async def test_embeddings_through_litellm_take_one_request_for_each_attempt(serve, provider):
    provider.script = {"a": limited(60)}
    assert right(await (await serve(MOCK_WIRE="litellm")).embed(["x", "y"], encoding_format="base64"), ["x", "y"])
    assert provider.keys() == ["a", "b"]
