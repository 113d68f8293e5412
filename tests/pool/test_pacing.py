"""Limits that nobody declared. `python -m tests.pool.saturation` runs every limiter in every setup."""

import asyncio
import random

import pytest

from rotator.pool.ratelimit.accounts import SHARING_LASTS
from tests import clock
from tests.clock import virtual
from tests.pool.limiters import Bucket, Sliding
from tests.pool.saturation import CASES, MAX_REFUSALS, MIN_YIELD, SETUPS, Case, Saturation, saturate

pytestmark = pytest.mark.slow

WAIT, HEADERS = {"retry_after": True}, {"headers": True}


@pytest.fixture(autouse=True)
def seeded_jitter():
    random.seed(0)


@pytest.mark.parametrize(
    ("name", "setup", "told"),
    [
        ("5 a second, no burst", "3 keys", WAIT),
        ("4 at once, calls of 10 s", "3 keys", {}),
        ("4 at once, calls of 2 s", "3 keys", WAIT),
        ("20 in a sliding minute", "3 keys", {}),
        ("20 in a sliding minute", "3 replicas", {}),
        ("20 in a sliding minute, refusals count", "3 keys", {}),
        ("20 in a sliding minute, refusals count", "10 keys, 1 account", {}),
        ("30 in a fixed minute", "3 keys", HEADERS),
        ("bucket of 10, 1 a second", "3 keys", {}),
        ("bucket of 10, 1 a second", "3 replicas", WAIT),
        ("bucket of 10, 1 a second", "10 keys, 1 account", WAIT),
        ("tokens in a bucket, 100 to 5,000", "3 keys", WAIT),
    ],
)
def test_most_of_an_undeclared_quota_is_used_and_few_calls_are_refused(name, setup, told):
    used, refusals = saturate(CASES[name], **SETUPS[setup], **told)
    assert used >= MIN_YIELD and refusals <= MAX_REFUSALS


@virtual
async def test_small_requests_pass_while_large_ones_wait_for_a_token_limit():
    run = Saturation(CASES["tokens in a sliding minute, 100 and 20,000"], retry_after=True)
    await run.run()
    windows = 3 * 3  # of each key, with room for one large request and a hundred small ones
    assert run.answered[20_000] == windows and run.answered[100] >= MIN_YIELD * 100 * windows


@virtual
async def test_a_limit_that_is_raised_is_found_out():
    run = Saturation(Case(Bucket(1, 1)), keys=1)
    asyncio.get_running_loop().call_later(30, setattr, run.provider.limiters[0], "rate", 4)
    await run.run(150)
    assert sum(at >= 120 for at, _ in run.provider.taken) >= MIN_YIELD * 4 * 30


def accounts_shown(run):
    return {run.learned(key).get("shared_account") for key in run.replicas[0].pool.snapshot.providers["p"].keys}


@pytest.mark.parametrize(("accounts", "is_shared"), [(1, True), (3, False)])
def test_only_keys_that_share_a_limiter_are_shown_as_one_account(accounts, is_shared):
    async def main():
        run = Saturation(Case(Sliding(10, 5)), accounts=accounts)
        await run.run(60)
        return accounts_shown(run)

    assert bool(clock.run(main()) - {None}) == is_shared


@virtual
async def test_keys_that_stop_sharing_an_account_are_parted_within_the_hour():
    await asyncio.sleep(-clock.now() % SHARING_LASTS + SHARING_LASTS - 60)
    run = Saturation(Case(Sliding(10, 5)), accounts=1)
    own_limiters = {key: Sliding(10, 5) for key in run.provider.limiter_of}
    asyncio.get_running_loop().call_later(50, run.provider.limiter_of.update, own_limiters)
    await run.run(120)
    assert accounts_shown(run) == {None}
    assert sum(at >= 90 for at, _ in run.provider.taken) >= MIN_YIELD * 3 * 2 * 30
