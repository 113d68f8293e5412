import asyncio
import gc

import pytest

import rotator
from rotator import RotatingClient, assemble_stream
from tests.harness import HI, TEXT, until
from tests.provider import REVOKED, chunk, error, limited, stream, vector


@pytest.fixture
async def client(provider):
    async with RotatingClient(api_keys={"openai": ["a", "b"]}, api_bases={"openai": provider.url}) as client:
        yield client


async def test_answers_have_openais_shape_and_attribute_access(client, provider):
    provider.script = {"a": REVOKED}
    whole = await client.acompletion(model="openai/m", messages=HI, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].message.tool_calls) == (TEXT, None)
    history = [*HI, whole.choices[0].message]
    chunks = [piece async for piece in await client.acompletion(model="m", messages=history, stream=True)]
    assert (chunks[1].choices[0].delta.content, assemble_stream(chunks)["choices"][0]["message"]["content"]) == (
        "Hello",
        TEXT,
    )
    assert (await client.aembedding(model="openai/e", input="x")).data[0].embedding == vector("x").tolist()


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (error(400), rotator.BadRequestError),
        (error(404, code="model_not_found"), rotator.ModelNotFoundError),
        (limited(600), rotator.RateLimitError),
        (REVOKED, rotator.NoUsableKeyError),
        (error(503, headers={"retry-after": "600"}), rotator.ProviderError),
        (stream(chunk("x")), rotator.StreamError),
    ],
)
async def test_errors_are_typed(client, provider, step, kind):
    provider.script = {"*": step}
    with pytest.raises(rotator.RotatorError) as raised:
        [piece async for piece in await client.acompletion(model="m", messages=HI, stream=True)]
    assert type(raised.value) is kind


async def test_a_stream_that_is_closed_or_dropped_unread_frees_its_key(client, provider):
    provider.script = {"*": stream(chunk("x"), 600)}
    closed, dropped = [await client.acompletion(model="m", messages=HI, stream=True) for _ in range(2)]
    assert client.operations.in_flight == 2
    await closed.aclose()
    await closed.aclose()
    del dropped
    gc.collect()
    await until(lambda: all(call.dropped for call in provider.calls))
    assert client.operations.in_flight == 0


@pytest.mark.parametrize("kind", ["whole", "stream", "embedding"])
async def test_a_cancellation_at_any_await_leaves_nothing_in_flight(serve, provider, redis, kind):
    client = (await serve(REDIS_URL=redis.url, MOCK_RPM=10_000, MOCK_CONCURRENCY=1)).client

    async def ask(text):
        if kind == "embedding":
            return await client.aembedding(model="e", input=text)
        answer = await client.acompletion(model="m", messages=HI, stream=kind == "stream")
        return [piece async for piece in answer] if kind == "stream" else answer

    cancelled = 0
    for turns in range(120):
        tasks = [asyncio.create_task(ask(f"{turns} {number}")) for number in range(3)]
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled += sum(task.cancel() for task in tasks)
        await asyncio.wait(tasks)
    await until(lambda: not client.operations.in_flight and not client.operations.waiting)
    assert cancelled > 20 and await ask("last")


async def test_it_reads_nothing_of_the_environment_unless_asked(provider, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_BASE", provider.url)
    async with RotatingClient() as client:
        with pytest.raises(rotator.ModelNotFoundError):
            await client.acompletion(model="openai/m", messages=HI)
    assert not list(tmp_path.iterdir())
    client = RotatingClient.from_env()
    assert (await client.acompletion(model="openai/m", messages=HI)).usage.total_tokens == 10
    await client.aclose()
    with pytest.raises(rotator.RotatorError, match="closed"):
        await client.acompletion(model="openai/m", messages=HI)
