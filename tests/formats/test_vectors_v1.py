"""A vectors.db as release 0.2 wrote it opens whole: its good vectors are hits, and only those."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest

from rotator.cache.file import VERSION, VectorFile
from tests.embeddings.checks import SPOT
from tests.formats.record_vectors import AFTER, BEFORE, FIXTURE, GOOD, LONG, SHORT, ZERO, WithDisk, shouting
from tests.provider import vector
from tests.tiny_model import expected, whole


@pytest.fixture
def file(tmp_path):
    return shutil.copyfile(FIXTURE, tmp_path / "vectors.db")


@pytest.fixture
async def world(file):
    async with contextlib.aclosing(WithDisk()) as world:
        yield world


def test_the_migration_keeps_every_row(file):
    def contents():
        with contextlib.closing(sqlite3.connect(file)) as db:
            rows = db.execute("SELECT id, digest, run, checksum, kept, safe_until, vector FROM vectors").fetchall()
            return db.execute("PRAGMA user_version").fetchone()[0], rows

    version, rows = contents()
    with contextlib.closing(VectorFile(file.parent)) as opened:
        assert (version, opened.count()) == (1, 45)
    assert contents() == (VERSION, rows)


async def test_good_vectors_are_hits_and_a_zero_one_is_a_miss(world):
    assert await world.sizes(GOOD + ZERO) == [SPOT, 1] and world.calls[-1].inputs == ZERO


async def test_a_vector_from_after_a_change_does_not_vouch_for_those_before(world):
    world.upstream = shouting
    for texts in (AFTER, BEFORE):
        assert await world.embed(texts, model="p/changed") == [vector(text.upper()).tobytes() for text in texts]


async def test_a_cut_vector_is_a_miss_unless_a_cut_is_asked_for(world, monkeypatch):
    async def embed(texts, **fields):
        return [np.frombuffer(packed, "<f4") for packed in await world.embed(texts, model="local/tiny", **fields)]

    async def counted(request, target, key):
        computed.extend(request.body["input"])
        return await send(request, target, key)

    computed, send = [], world.local.send
    monkeypatch.setattr(world.local, "send", counted)
    await embed([SHORT])  # its check vouches for the vector that was written after it
    np.testing.assert_allclose(await embed([SHORT, LONG]), [expected(SHORT), whole(LONG, 4)], atol=1e-5)
    assert computed == [SHORT, LONG]
    np.testing.assert_allclose(await embed([LONG], truncate=True), [expected(SHORT)], atol=1e-5)
