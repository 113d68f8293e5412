"""Callers who share upstream calls, and must not notice each other."""

import asyncio
import random

import pytest

from rotator import BadRequestError, EmbeddingBatcher, RotatorError
from rotator.embeddings.shares import share_out
from tests.embeddings.checks import numbered, right, together
from tests.embeddings.simulated import Simulated, virtual
from tests.harness import until
from tests.provider import after, embedded, error, limited, reply


async def quoting(call):
    """Refuses a call that holds a bad text, and quotes all of it."""
    return await error(400, f"Bad: {call.inputs}")(call) if any("bad" in text for text in call.inputs) else None


async def test_concurrent_requests_leave_as_one_call_and_share_its_usage(serve, provider):
    inputs = [["a" * 30], ["b" * 300, "c"], ["a" * 30]]
    answers = await together((await serve()).client, inputs)
    assert all(map(right, answers, inputs))
    [call] = provider.calls
    assert sorted(call.inputs) == ["a" * 30, "b" * 300, "c"]
    shares = [answer.usage.total_tokens for answer in answers]
    assert sum(shares) == embedded(call.body)["usage"]["total_tokens"] and shares[1] > shares[0] > shares[2] == 0


async def test_a_text_in_flight_is_not_sent_again_and_batches_run_side_by_side(serve, provider):
    provider.script, proxy = {"*": after(release := asyncio.Event())}, await serve()
    first = together(proxy.client, ["x"])
    await until(lambda: provider.calls)
    second = together(proxy.client, [["x", "y"]])
    await until(lambda: len(provider.calls) == 2)
    release.set()
    assert right(*await first, ["x"]) and right(*await second, ["x", "y"])
    assert [(call.key, call.inputs) for call in provider.calls] == [("a", ["x"]), ("b", ["y"])]


async def test_a_model_that_fuses_inputs_is_sent_single_ones_from_then_on(serve, provider):
    async def fusing(call):
        return await reply(embedded(call.body | {"input": [" ".join(call.inputs)]}))(call)

    provider.script, proxy = {"*": fusing}, await serve()
    for texts in ("abc", "xyz"):
        assert all(map(right, await together(proxy.client, texts), texts))
    assert [len(call.inputs) for call in provider.calls] == [3] + [1] * 6


async def test_five_hundred_callers_fit_in_ten_requests_a_minute(serve, provider):
    texts = [f"text {number}" for number in range(500)]
    answers = await together((await serve("a", MOCK_RPM=10, MOCK_EMBED_BATCH=100)).client, texts)
    assert all(right(answer, [text]) for answer, text in zip(answers, texts, strict=True))
    assert len(provider.calls) == 5


async def test_a_bad_input_fails_only_its_caller_who_sees_no_other_text(serve, provider):
    provider.script, texts = {"*": quoting}, [f"private {number}" for number in range(99)]
    answers = await together((await serve()).client, [*texts[:40], "bad one", *texts[40:]])
    failure = answers.pop(40)
    assert isinstance(failure, BadRequestError) and "bad one" in str(failure) and "private" not in str(failure)
    assert all(right(answer, [text]) for answer, text in zip(answers, texts, strict=True))
    assert len(provider.calls) <= 15


async def test_a_providers_failure_that_quotes_a_shared_call_is_not_relayed(serve, provider):
    async def down(call):
        return await error(503, f"Could not embed {call.inputs}")(call)

    provider.script = {"*": down}
    failures = await together((await serve(ROTATOR_MAX_WAIT=0.05)).client, ["private 1", "private 2"])
    assert [(failure.status, "private" in str(failure)) for failure in failures] == [(503, False)] * 2


async def test_inputs_that_affect_each_other_are_never_merged_split_or_cached(serve, provider):
    client = (await serve(MOCK_EMBED_BATCH=2)).client
    for _ in range(2):
        await together(client, [["a", "b", "a"], ["c"]], late_chunking=True)
    assert sorted(call.inputs for call in provider.calls) == [["a", "b", "a"]] * 2 + [["c"]] * 2


@virtual
async def test_a_bulk_job_does_not_starve_a_query():
    world = Simulated(keys="a", batch=10, limits={"concurrency": 1})
    bulk = asyncio.ensure_future(world.right(numbered(500)))
    await asyncio.sleep(0.01)
    assert await world.right(["query"]) and await bulk
    assert "query" in world.calls[1].inputs


async def test_a_call_goes_on_while_anyone_waits_for_it_and_no_longer(serve, provider):
    provider.script, client = {"*": after(release := asyncio.Event())}, (await serve()).client
    leaving, staying = (asyncio.create_task(client.aembedding(model="mock/e", input=text)) for text in "xy")
    await until(lambda: provider.calls)
    alone = asyncio.create_task(client.aembedding(model="mock/e", input="z"))
    await until(lambda: len(provider.calls) == 2)
    leaving.cancel()
    alone.cancel()
    await until(lambda: provider.calls[1].dropped)
    release.set()
    assert right(await staying, ["y"]) and len(provider.calls) == 2


async def test_closing_resolves_every_waiting_caller(serve, provider):
    provider.script = {"*": after(600)}
    client = (await serve(MOCK_EMBED_BATCH=1, MOCK_CONCURRENCY=1)).client
    waiting = together(client, "abcdef")
    await until(lambda: len(provider.calls) == 2)
    await client.aclose()
    assert [failure.code for failure in await waiting] == ["shutting_down"] * 6


async def test_a_batcher_of_ones_own(serve, provider):
    async with EmbeddingBatcher((await serve()).client, batch_size=2) as batcher:
        assert all(map(right, await together(batcher, "wxyz"), "wxyz"))
    assert [len(call.inputs) for call in provider.calls] == [2, 2]


@pytest.mark.parametrize("seed", range(4))
async def test_through_faults_and_cancellations_every_caller_gets_its_own_vectors(serve, provider, seed):
    chance, billed, leaves = random.Random(seed), [], seed % 2

    async def erratic(call):
        await asyncio.sleep(chance.choice([0, 0.001, 0.01]))
        if len(call.inputs) > 9:
            return await error(400, "Too many inputs")(call)
        if chance.random() < 0.1:
            return await limited(0.02)(call)
        if (refusal := await quoting(call)) is None:
            billed.append(embedded(call.body)["usage"]["total_tokens"])
        return refusal

    async def caller():
        await asyncio.sleep(chance.random() / 5)
        texts = [f"text {chance.randrange(300)}" for _ in range(chance.choice([1, 1, 2, 25]))]
        if bad := leaves and chance.random() < 0.1:
            texts[chance.randrange(len(texts))] = "bad"
        width, form = chance.choice([4, 8]), chance.choice(["float", "base64"])
        try:
            async with asyncio.timeout(chance.random() / 50 if leaves and chance.random() < 0.3 else None):
                answer = await client.aembedding(model="mock/e", input=texts, dimensions=width, encoding_format=form)
        except TimeoutError:
            return 0
        except RotatorError as failure:
            assert bad and failure.status == 400 and "text" not in str(failure)
            return 0
        assert right(answer, texts, width)
        return answer.usage.total_tokens

    provider.script, client = {"*": erratic}, (await serve("a b c", ROTATOR_CACHE_MB=seed // 4)).client
    async with asyncio.timeout(20):
        charged = await asyncio.gather(*(caller() for _ in range(150)))
    assert leaves or sum(charged) == sum(billed)
    await until(lambda: not client.operations.in_flight and not client.operations.waiting)
    assert not client.batcher._lanes._lanes


def test_shares_sum_to_the_bill_and_each_is_within_one_of_exact():
    chance = random.Random(0)
    for _ in range(500):
        total, weights = chance.randrange(10**4), [chance.randint(1, 500) for _ in range(chance.randint(1, 30))]
        shares = share_out(total, weights)
        assert sum(shares) == total
        assert all(abs(s - total * w / sum(weights)) < 1 for s, w in zip(shares, weights, strict=True))
