"""A local model embeds a long text whole, as the length-weighted mean of its windows."""

import asyncio
import random
import threading

import numpy as np
import pytest

from rotator.embeddings.batch import Batch
from rotator.transports import local
from rotator.transports.onnx_encoder import Encoder
from rotator.transports.windows import PIECE_LENGTH
from tests.embeddings.checks import vectors_in
from tests.harness import until
from tests.tiny_model import WORDS, build, expected, states, unit, whole

LONG = "red green blue cat dog red green blue dog dog"
LIMIT = {"sentence_bert_config.json": {"max_seq_length": 6}}  # four words, with [CLS] and [SEP]


@pytest.fixture
def start(serve, tmp_path):
    """Serve a model, and return a function that gives a request's vectors and its usage."""

    async def start(files=LIMIT, **options):
        folder = build(tmp_path / "model", files=files, **options)
        proxy = await serve(ROTATOR_LOCAL_MODELS=folder)

        async def embed(texts, **fields):
            answer = await proxy.embed(texts, f"local/{folder}", **fields)
            if answer.status != 200:
                return answer.status, answer.json["error"]
            return vectors_in(answer.json), answer.json["usage"]["total_tokens"]

        return embed

    return start


def same(vectors, wanted):
    np.testing.assert_allclose(vectors, wanted, atol=1e-5)


async def test_every_word_counts_in_the_vector_and_the_usage(start):
    embed, texts = await start(), [LONG, LONG + " cat", "red green blue cat", "red green blue cat dog"]
    vectors, tokens = await embed(texts)
    same(vectors, [whole(text, 4) for text in texts])
    assert tokens == sum(len(text.split()) + 2 for text in texts)


async def test_truncate_gives_the_cut_and_the_two_are_cached_apart(start):
    embed = await start()
    for _ in range(2):
        same((await embed(LONG, truncate=True))[0], [expected("red green blue cat")])
        same((await embed(LONG))[0], [whole(LONG, 4)])
    assert (await embed(LONG, truncate=False))[0] == 400


@pytest.mark.parametrize("leaky", [False, True])
async def test_a_vector_is_the_same_alone_batched_or_cached(start, leaky):
    embed, fresh = await start(leaky=leaky), {"Cache-Control": "no-cache"}
    [alone], _ = await embed(LONG)
    [short, batched, _], _ = await embed(["cat", LONG, "dog " * 30], headers=fresh)
    assert await embed(LONG) == ([alone], 0) and batched == alone
    assert (await embed("cat", truncate=True))[0] == [short]


async def test_each_window_has_the_prompt(start):
    embed = await start(prompts={"query": "query: "})
    vectors, tokens = await embed("red green blue", input_type="query")
    same(vectors, [unit(2 * expected("query : red green") + expected("query : blue"))])
    assert tokens == 7


async def test_dimensions_are_dropped_after_the_mean(start):
    same((await (await start())(LONG, dimensions=3))[0], [unit(whole(LONG, 4)[:3])])


async def test_a_model_that_does_not_normalise_gets_the_plain_mean(start):
    vectors, _ = await (await start(pooling={}, steps=[]))("red green blue cat dog")
    same(vectors, [(4 * states("red green blue cat").mean(0) + states("dog").mean(0)) / 5])


async def test_no_word_is_split_where_a_text_is_tokenized_in_pieces(start):
    text = " ".join(random.Random(0).choices(WORDS[7:], k=PIECE_LENGTH))
    vectors, tokens = await (await start({"sentence_bert_config.json": {"max_seq_length": 502}}))(text)
    same(vectors, [whole(text, 500)])
    assert tokens == PIECE_LENGTH + 2


async def test_a_text_past_the_bound_is_refused_by_its_place(start, monkeypatch):
    monkeypatch.setattr(local, "MAX_TOKENS", 9)
    status, error = await (await start())(["cat", LONG])
    assert (status, error["param"]) == (400, "input[1]") and "truncate: true" in error["message"]


async def test_a_huge_text_holds_up_no_other_request_of_its_client(start, monkeypatch):
    def held_if_huge(self, ids, skip):
        if WORDS.index("dog") in ids:
            running.set()
            release.wait(20)
        return run_window(self, ids, skip)

    embed = await start({"sentence_bert_config.json": {"max_seq_length": 502}})
    run_window, running, release = Encoder.run_window, threading.Event(), threading.Event()
    monkeypatch.setattr(Encoder, "run_window", held_if_huge)
    monkeypatch.setattr(Batch, "overdue", False)  # or the lane would make way after a while
    huge = asyncio.create_task(embed("dog " * 50_000))
    await until(running.is_set)
    try:
        for text in ("cat", "cat red " * 1000, "cat red " * 4000):
            same((await asyncio.wait_for(embed(text), 10))[0], [whole(text, 500)])
        assert not huge.done()
    finally:
        release.set()
    assert (await huge)[1] == 50_002
