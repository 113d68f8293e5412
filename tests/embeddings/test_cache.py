"""Never paying twice: across restarts and processes, through scans, and whatever happens to the file."""

import asyncio
import contextlib
import json
import logging
import resource
import sqlite3
import stat
import threading

import pytest

from rotator.cache.disk import DiskCache
from rotator.cache.entry import SPACE_BYTES, Cached
from rotator.cache.file import DAY, VERSION, VectorFile
from tests.embeddings.checks import SPOT, as_model, numbered, right, sent, together
from tests.embeddings.simulated import Simulated, virtual
from tests.harness import until
from tests.provider import limited, reply, vector


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_after_a_restart_only_the_changed_texts_and_a_spot_check_are_paid_for(run):
    texts, changed = numbered(1500), numbered(15, "changed")
    assert sorted(await run(texts)) == sorted(texts)
    texts[::100] = changed
    paid = await run(texts)
    assert set(changed) <= set(paid) and len(paid) == len(changed) + SPOT


async def test_the_file_is_private_and_holds_no_text(run, file):
    await run(["a confidential sentence"])
    content = file.read_bytes()
    assert vector("a confidential sentence").tobytes() in content and b"confidential" not in content
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_a_killed_process_has_already_shared_what_it_paid_for(spawn, run, file):
    proxy, texts = await spawn("a", ROTATOR_STATE_DIR=file.parent), numbered(50)
    assert right(await proxy.embed(texts), texts)
    with contextlib.closing(VectorFile(file.parent)) as reader:
        await until(lambda: reader.count() == 50)
    await proxy.command.kill()
    assert len(await run(texts)) == SPOT


async def test_after_a_restart_single_callers_share_one_spot_check(run, start, provider):
    old, new = numbered(300), numbered(300, "new")
    await run(old)
    provider.calls.clear()
    async with start() as client:
        answers = await together(client, old + new)
    assert all(right(answer, [text]) for answer, text in zip(answers, old + new, strict=True))
    [checked] = [text for text in sent(provider) if text in old]  # that of whichever caller came first
    assert sorted(sent(provider)) == sorted([checked, *new])


@virtual
async def test_a_spot_check_and_the_misses_of_callers_who_arrive_together_share_one_call():
    world, old, new = Simulated(), numbered(300), numbered(300, "new")
    await world.embed(old)
    await asyncio.sleep(3601)
    world.calls.clear()
    assert await world.each(old + new) == [True] * 600
    assert [call.inputs for call in world.calls] == [[old[0], *new]]


@pytest.mark.parametrize(
    ("settings", "lasts"),
    [({"disk_cache_mb": 0}, False), ({"cache_mb": 0}, False), ({"cache_mb": 0, "disk_cache_mb": 5}, True)],
)
async def test_either_size_of_zero_turns_the_disk_off_unless_it_has_its_own(run, file, settings, lasts):
    await run(numbered(10), **settings)
    assert (len(await run(numbered(10), **settings)), file.exists()) == ((SPOT, True) if lasts else (10, False))


async def test_clients_share_vectors_only_within_a_cache_group(serve, provider):
    groups = {"one": "team", "two": "team", "team": None, "alone": None, "job": "default"}
    clients = {name: {"key": name, "cache_group": group} for name, group in groups.items()}
    proxy = await serve(PROXY_API_KEY="own", ROTATOR_CLIENTS=json.dumps(clients))
    keys = ["one", "two", "team", "alone", "own", "job"]
    attempts = [(await proxy.embed("x", key=key)).headers["x-rotator-attempts"] for key in keys]
    assert attempts == ["1", "0", "1", "1", "1", "0"]


async def test_a_client_made_through_the_admin_api_has_a_cache_group_too(serve):
    proxy = await serve(PROXY_API_KEY="own", ROTATOR_ADMIN_KEY="admin")
    made = [{"name": "job", "cache_group": "default"}, {"name": "alone"}]
    keys = ["own"] + [(await proxy.post("/admin/clients", client)).json["key"] for client in made]
    attempts = [(await proxy.embed("x", key=key)).headers["x-rotator-attempts"] for key in keys]
    assert attempts == ["1", "0", "1"]


async def test_a_model_that_changed_between_runs_is_never_served_from_the_cache(run, start, provider, caplog):
    texts = numbered(40)
    await run(texts)
    provider.script = {"*": as_model("new")}
    async with start() as client:
        answers = await together(client, texts[:20])
    assert all(right(answer, [text], model="new") for answer, text in zip(answers, texts, strict=False))
    assert len(await run(texts, model="new")) == 20 + SPOT
    assert ["other vectors" in warning for warning in warnings_in(caplog)] == [True]


async def test_newer_vectors_that_pass_do_not_vouch_for_older_ones(run, provider):
    old, new = numbered(10, "old"), numbered(10, "new")
    await run(old)
    provider.script = {"*": as_model("new")}
    await run(new, model="new")
    assert set(old) <= set(await run(new + old, each=10, model="new"))


async def test_a_vector_that_follows_a_drop_is_kept_even_if_the_writer_was_busy(file, stack, monkeypatch):
    space, began, goes_on = bytes(SPACE_BYTES), threading.Event(), threading.Event()
    old, new = space.ljust(32, b"o"), space.ljust(32, b"n")
    monkeypatch.setattr(VectorFile, "renew", lambda *_: began.set() or goes_on.wait(10))
    disk = await stack.enter_async_context(contextlib.aclosing(DiskCache(file.parent, 2**20)))
    disk.put(old, Cached(b"old!", 1))
    await disk.flush()
    await disk.get([old])
    await until(began.is_set)
    disk.forget(space)
    disk.put(new, Cached(b"new!", 1))
    goes_on.set()
    await disk.flush()
    assert list(await disk.get([old, new])) == [new]


async def test_a_models_own_jitter_drops_nothing(run, start, provider):
    async def jittery(call):
        return await reply({"data": [{"embedding": (vector(text) + 1e-3).tolist()} for text in call.inputs]})(call)

    await run(numbered(20))
    provider.script = {"*": jittery}
    assert len(await run(numbered(20))) == SPOT


async def test_the_cache_answers_when_no_key_can_make_the_spot_check(run, provider):
    await run(numbered(20))
    provider.script = {"*": limited(3600)}
    assert len(await run(numbered(20), each=5)) == SPOT


@virtual
async def test_a_running_process_checks_again_every_hour():
    async def changed(call):
        return call.body | {"input": [text.upper() for text in call.inputs]}

    world, texts = Simulated(), numbered(20)
    await world.embed(texts)
    assert await world.sizes(texts) == []
    await asyncio.sleep(3601)
    assert (await world.sizes(texts), await world.sizes(texts)) == ([SPOT], [])
    world.upstream = changed
    await asyncio.sleep(3601)
    assert await world.embed(texts) == [vector(text.upper()).tobytes() for text in texts]


async def paid_in_memory(world, texts):
    return sum([sum(await world.sizes(texts[first : first + 50])) for first in range(0, len(texts), 50)])


ROOM_FOR_1000 = 1000 * (32 + 350) / 2**20


@virtual
async def test_a_scan_larger_than_memory_mostly_hits_on_each_later_pass():
    world, texts = Simulated(cache_mb=ROOM_FOR_1000), numbered(1200)
    assert [await paid_in_memory(world, texts) for _ in range(3)] == [1200, 400, 400]


@virtual
async def test_a_scan_leaves_memory_what_it_held_until_that_is_idle():
    world, held, later = Simulated(cache_mb=ROOM_FOR_1000), numbered(500, "held"), numbered(600, "later")
    await paid_in_memory(world, held + numbered(3000))
    assert await paid_in_memory(world, held) == 0
    await asyncio.sleep(3601)
    await paid_in_memory(world, later)
    assert await paid_in_memory(world, later) <= SPOT


class Filled:
    """A file of 2 MB, which takes about 1,300 of these vectors."""

    CAPACITY = 2 * 2**20

    def __init__(self, file):
        self.file, self.now = file, 0

    def scan(self, name, count, capacity=CAPACITY):
        """Look up, write what is missing, and return the hits."""
        hits = 0
        for first in range(0, count, 25):
            digests = [f"{name:12}{number:20}".encode() for number in range(first, first + 25)]
            found = self.file.read(digests, self.now)
            self.file.renew(found.to_renew, self.now)
            if missing := {digest: Cached(bytes(1200), 1) for digest in digests if digest not in found.vectors}:
                self.file.write(missing, capacity, self.now)
            hits += len(found.vectors)
        return hits


@pytest.fixture
def filled(file):
    with contextlib.closing(VectorFile(file.parent)) as opened:
        yield Filled(opened)


def test_a_scan_larger_than_the_file_mostly_hits_on_each_later_pass(filled):
    filled.scan("scan", 1600)
    assert filled.file.count() < 1400
    assert min(filled.scan("scan", 1600) for _ in range(2)) > 1000


def test_a_scan_leaves_the_file_what_it_held_and_within_its_size(filled):
    filled.scan("held", 700)
    filled.scan("scan", 4000)
    assert filled.scan("held", 700) == 700 and filled.file.size() < 1.1 * Filled.CAPACITY


def test_a_full_file_still_takes_new_vectors_and_gives_up_idle_ones(filled):
    filled.scan("old", 2000)
    for name in "abcdefghijklmn":  # each is promoted, until they alone would fill it
        assert (filled.scan(name, 100), filled.scan(name, 100)) == (0, 100)
    filled.now += 8 * DAY
    assert (filled.scan("new", 900), filled.scan("new", 900)) == (0, 900)


def test_the_file_shrinks_to_a_lower_size(filled):
    filled.scan("old", 1300)
    filled.scan("new", 25, capacity=2**19)
    filled.file.close()
    assert filled.file.size() <= 2**19


def garbage(file):
    file.write_bytes(b"not a database" * 1000)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:6000])


def from_a_later_release(file):
    with contextlib.closing(sqlite3.connect(file)) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")


@pytest.mark.parametrize("damage", [garbage, cut_short, from_a_later_release])
async def test_an_unreadable_file_is_one_warning_and_is_left_alone(run, file, caplog, damage):
    await run(numbered(30))
    damage(file)
    before = file.read_bytes()
    assert len(await run(numbered(30), each=10)) == 30
    [warning] = warnings_in(caplog)
    assert str(file) in warning and "rotator cache clear" in warning and file.read_bytes() == before


async def test_a_damaged_vector_is_bought_again(run, file):
    texts = numbered(30)
    await run(texts)
    good = vector(texts[7]).tobytes()
    file.write_bytes(file.read_bytes().replace(good, bytes(4) + good[4:]))
    paid = await run(texts)
    assert texts[7] in paid and len(paid) == 1 + SPOT


async def test_a_disk_that_takes_no_more_is_one_warning_and_is_still_read(run, caplog):
    await run(numbered(30))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        paid = await run([*numbered(3000, "more"), *numbered(30)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(paid) == 3000 + SPOT and sum("vector cache" in warning for warning in warnings_in(caplog)) == 1


async def test_another_processs_lock_delays_no_answer_and_loses_no_vector(run, start, file):
    await run(["first"])
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with start() as client:
            assert right(await client.aembedding(model="mock/e", input=numbered(20)), numbered(20))
            other.execute("COMMIT")
    assert len(await run(numbered(20))) == SPOT


async def test_the_command_shows_the_size_and_clears_even_a_damaged_file(run, command, file):
    async def cache(*arguments):
        started = await command("cache", *arguments, ROTATOR_STATE_DIR=file.parent)
        assert await started.wait() == 0
        return started.output

    await run(numbered(1200))
    assert "1,200 vectors" in await cache()
    assert json.loads(await cache("clear", "--json"))["vectors"] == 0
    assert len(await run(numbered(20))) == 20
    garbage(file)
    assert " 0 vectors" in await cache("clear") and not file.exists()
