"""System clocks that are wrong, step back, or jump forward."""

import time

import fakeredis
import pytest

from rotator import clock
from rotator.clock import Clock
from rotator.limits.windows import CallSize
from rotator.store import redis as redis_store
from tests.provider import limited
from tests.store.support import Process

HOUR = 3600


class Machine:
    """Its system clock can be set, and its uptime cannot."""

    def __init__(self):
        self.time, self.uptime = 1_925_000_000.0, 50.0

    def run(self, seconds):
        self.time += seconds
        self.uptime += seconds


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(clock, "uptime", lambda: machine.uptime)
    return machine


def test_after_a_step_back_time_goes_on_and_meets_the_systems_again(machine):
    ours = Clock(lambda: machine.time)
    began = ours.now()
    machine.time -= HOUR
    machine.run(10)
    assert ours.now() - began == pytest.approx(10, abs=0.02)
    machine.run(50 * 86400)
    assert ours.now() == machine.time


def test_a_jump_forward_is_followed_but_one_that_undoes_a_step_back_changes_nothing(machine):
    ours = Clock(lambda: machine.time)
    began = ours.now()
    for step in (-HOUR, HOUR):
        machine.time += step
        assert ours.now() == began
    machine.time += 8 * HOUR  # asleep, on a system whose uptime stands still meanwhile
    assert ours.now() == began + 8 * HOUR


async def test_a_step_back_does_not_stretch_a_rest(serve, provider, monkeypatch):
    wrong_by = 0
    monkeypatch.setattr(Clock.__init__, "__defaults__", (lambda: time.time() + wrong_by,))
    provider.script = {"a": limited(1)}
    proxy = await serve("a", ROTATOR_MAX_WAIT=0)
    await proxy.chat()
    wrong_by = -HOUR
    answer = await proxy.chat()
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")


async def assert_full_for_a_minute(process):
    debits = process.debit(rpm=1)
    assert not await process.sync.reserve(debits)
    now = process.state.now()
    at = process.state.windows.shortfall([debits[0].limit], CallSize(1, 1), now).until
    assert 50 < at - now < 62


async def test_processes_on_one_folder_keep_one_time_through_a_step_back_and_a_restart(stack, tmp_path):
    first = await Process(state_dir=tmp_path).start(stack)
    assert await first.spend(rpm=1)
    first.wrong_by = -HOUR
    second = await Process(-HOUR, state_dir=tmp_path).start(stack)
    for process in (first, second):
        await assert_full_for_a_minute(process)
        await process.sync.aclose()
    await assert_full_for_a_minute(await Process(-HOUR, state_dir=tmp_path).start(stack))


@pytest.mark.parametrize("wrong_by", [-HOUR, HOUR])
async def test_a_replica_with_a_wrong_clock_keeps_rediss_time(stack, redis, wrong_by):
    wrong = await Process(wrong_by, redis_url=redis.url).start(stack)
    assert await wrong.spend(rpm=1)
    await assert_full_for_a_minute(await Process(redis_url=redis.url).start(stack))


async def test_a_step_back_of_rediss_own_clock_stretches_nothing(stack, monkeypatch):
    server, real_time = fakeredis.FakeServer(), time.time
    monkeypatch.setattr(
        redis_store, "connect", lambda *_: redis_store.RedisStore(fakeredis.FakeAsyncRedis(server=server), 5)
    )
    first = await Process(redis_url="redis://127.0.0.1:1").start(stack)
    assert await first.spend(rpm=1)
    monkeypatch.setattr(time, "time", lambda: real_time() - HOUR)  # for fakeredis and the processes alike
    await assert_full_for_a_minute(await Process(redis_url="redis://127.0.0.1:1").start(stack))
    await assert_full_for_a_minute(first)
