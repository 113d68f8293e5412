"""Nothing that the pool learns may do harm: each test gives it misleading evidence. On the virtual clock."""

import asyncio
import contextlib
import random
from collections import Counter
from datetime import UTC, datetime
from statistics import median

import pytest

from rotator import ProviderError, RateLimitError, RotatorError, Settings
from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.operations import Operations
from rotator.pool import shares
from rotator.pool.pool import MAX_UPSTREAMS
from tests import baseline, clock
from tests.clock import virtual
from tests.embeddings.simulated import Simulated
from tests.pool.limiters import Bucket, Sliding
from tests.pool.saturation import Case, Saturation
from tests.world import CUT, World, ask, gossip, provider, refusal, services_for

pytestmark = pytest.mark.slow

HOUR, DAY = 3600, 86400


@pytest.fixture(autouse=True)
def seeded_jitter():
    random.seed(0)


async def attempt(asking):
    """The key that answered, or the error."""
    try:
        return await asking
    except RotatorError as error:
        return error


async def steadily(asker, seconds, every):
    """The outcome of a request at each interval, with the time at which it was made."""
    began, asked = clock.now(), []
    while clock.now() < began + seconds:
        asked.append((clock.now() - began, asyncio.create_task(attempt(asker()))))
        await asyncio.sleep(every)
    return [(at, await task) for at, task in asked]


@pytest.mark.parametrize(
    "noise",
    [{}, {"noise_status": 503}, {"noise_wait": 1}, {"replicas": 3}, {"keys": 1, "noise": 0.5, "rate": 10}],
    ids=str,
)
def test_random_refusals_are_not_taken_for_a_limit(noise):
    scenario = baseline.Scenario(**{"keys": 3, "rate": 20, "case": Case(None, 0.2), "noise": 0.3} | noise)
    ours = baseline.play(scenario, baseline.Proxy)
    assert ours.answered >= 0.995 * ours.requests and ours.median_wait < 0.5


@pytest.mark.parametrize("wait", [None, 20])
@pytest.mark.parametrize(
    ("clients", "theirs"),
    [
        (["ann", "mallory"], {"client": "mallory", "service_tier": "flex"}),
        (["ann", "mallory"], {"client": "mallory", "text": "cursed"}),
        ([], {"service_tier": "flex"}),
    ],
    ids=["a client's tier", "a client's text", "a tier of the same client"],
)
@virtual
async def test_requests_that_always_get_a_429_do_not_slow_the_others(clients, theirs, wait):
    async def upstream(key):
        is_refused = world.asking == "cursed" or "service_tier" in world.body
        await asyncio.sleep(0.02 if is_refused else 0.2)
        if is_refused:
            raise refusal(429, wait, "Resource unavailable")

    async def timed():
        began = clock.now()
        await world.ask(client="ann" if clients else "default")
        return clock.now() - began

    world = World("abc", upstream, clients=clients)
    refused = asyncio.gather(*(attempt(world.ask(**theirs)) for _ in range(10)))
    assert max(seconds for _, seconds in await steadily(timed, 40, every=0.2)) < 0.3
    assert {type(error) for error in await refused} == {RateLimitError}


@pytest.mark.parametrize("declared", [{}, {"rpm": 300}], ids=["undeclared", "declared"])
@virtual
async def test_a_limiter_that_says_503_is_paced(declared):
    limiters = {key: Bucket(1, 5) for key in "ab"}

    async def upstream(key):
        await asyncio.sleep(0.002)
        if limiters[key].admit(1, world.elapsed) is not None:
            raise Failure(503, b"<html><title>503 Service Temporarily Unavailable</title></html>")

    world = World("ab", upstream, **declared)
    await world.crowd(12, 10)
    assert world.elapsed < 20 and len(world.calls) < 250


@pytest.mark.parametrize(("late", "found_within"), [(2, 5 * 60), (8 * HOUR, 2 * HOUR)])
@virtual
async def test_a_daily_quota_that_comes_back_at_another_hour_is_found_at_little_cost(late, found_within):
    await asyncio.sleep(-clock.now() % DAY - HOUR)
    back_at = HOUR + late

    async def upstream(key):
        if world.elapsed < back_at:
            raise refusal(429, None, "You have used your requests per day.")

    world = World("ab", upstream)
    outcomes = await steadily(world.ask, back_at + found_within, every=30 if late > HOUR else 1)
    assert outcomes[-1][1] in ("a", "b")
    assert sum(at < world.began + back_at for at, *_ in world.calls) <= 2 * 16


@pytest.mark.parametrize(
    ("message", "hours"),
    [
        ("You have reached your 5-hour usage limit.", 5),
        ("Usage limit reached for 3 hours.", 3),
        ("Rate limit exceeded: 100 requests per hour", 1),
        ("Your hourly quota is used up.", 1),
        ("Usage limit reached for 5 hour. Your limit will reset at {:%Y-%m-%d %H:%M:%S}", 2),
        ("Too many requests. Try again after {:%Y-%m-%dT%H:%M:%S}Z.", 2),
        ("You are limited until {:%Y-%m-%d %H:%M} UTC+01:00", 1),
        ("The limit resets on {:%Y-%m-%d at %H:%M} UTC", 2),
        ("Limit of 50 per hour reached. Please wait for 2 hours.", 2),
    ],
)
@virtual
async def test_a_limit_of_some_hours_or_with_a_date_gets_a_long_cooldown_and_a_true_retry_after(message, hours):
    async def upstream(key):
        raise refusal(429, None, message.format(datetime.fromtimestamp(clock.now() + 2 * HOUR, UTC)))

    world = World("a", upstream)
    error = await attempt(world.ask())
    assert error.retry_after == pytest.approx(hours * HOUR, abs=60) and len(world.calls) == 1


@pytest.mark.parametrize(
    "error", [(401, None, "Incorrect API key provided"), (401,), (402, None, "Insufficient credits")], ids=str
)
@virtual
async def test_keys_that_were_all_rejected_for_a_second_are_soon_back(error):
    async def upstream(key):
        await asyncio.sleep(0.05)
        if 5 <= world.elapsed < 6:
            raise refusal(*error)

    world = World("abc", upstream)
    later = [outcome for at, outcome in await steadily(world.ask, 40, every=0.1) if at > 6 + 20]
    assert later and set(later) <= set("abc")


def alias(targets, answer, keys="ab"):
    providers = {"p": provider(keys), "q": provider("f")}
    return services_for(Settings(providers=providers, aliases={"x": targets}), answer)


@virtual
async def test_a_target_that_cuts_every_stream_is_left_for_its_fallback_and_keeps_the_other_requests():
    async def answer(request, target, key):
        return CUT if key.secret != "f" else None

    services = alias(["p/m", "q/m"], answer)
    outcomes = [outcome for _, outcome in await steadily(lambda: ask(services, "x", stream=True), 9, every=0.1)]
    assert Counter(outcomes)["f"] >= 84
    assert await ask(services, "x") != "f"


@virtual
async def test_one_key_that_cuts_every_stream_is_left():
    async def upstream(key):
        return CUT if key == "a" else None

    world = World("abc", upstream)
    outcomes = [await attempt(world.ask(stream=True)) for _ in range(90)]
    assert sum(isinstance(outcome, RotatorError) for outcome in outcomes) == 2


@pytest.mark.parametrize(
    ("unfit", "message"),
    [
        (lambda chance: {"tokens": chance.randint(9000, 50_000), "text": str(chance.random())}, "context length"),
        (lambda chance: {"tokens": 20_000}, "context length"),
        (lambda chance: {"tools": [{"type": "function", "function": {"name": "f"}}]}, "not a chat model with tools"),
    ],
    ids=["long prompts", "one long conversation", "tools"],
)
@virtual
async def test_requests_that_one_key_cannot_take_go_to_the_others_and_it_keeps_the_rest(unfit, message):
    async def upstream(key):
        if key == "a" and (world.tokens > 8000 or "tools" in world.body):
            raise refusal(400, None, message)

    world, chance, outcomes = World("abc", upstream), random.Random(1), []
    for _ in range(300):
        outcomes.append(await attempt(world.ask(**unfit(chance) if chance.random() < 0.3 else {})))
        await asyncio.sleep(0.5)
    assert sum(isinstance(outcome, RotatorError) for outcome in outcomes) <= 3
    assert len(world.calls) < 325 and outcomes.count("a") > 50


@virtual
async def test_a_learned_rule_never_becomes_a_long_cooldown():
    run = Saturation(Case(Sliding(20, 60)), replicas=3, retry_after=True)
    await run.run(400)
    taken = [at for at, _ in run.provider.taken]
    assert max(later - earlier for earlier, later in zip(taken, [*taken[1:], 400], strict=True)) < 65


@virtual
async def test_a_target_with_a_light_weight_is_used_again_soon_after_its_outage():
    async def answer(request, target, key):
        if key.secret == "f" and clock.now() < recovery:
            raise refusal(503)

    recovery, services = clock.now() + 300, alias({"p/m": 9, "q/m": 1}, answer)
    outcomes = await steadily(lambda: ask(services, "x"), 345, every=0.2)
    assert any(outcome == "f" for _, outcome in outcomes)


@virtual
async def test_a_cooldown_that_one_replica_lifts_is_lifted_on_all():
    async def answer(request, target, key):
        if faults:
            raise faults.pop()

    faults = [refusal(403, None, "Your account is suspended")] * 2
    replicas = [services_for(Settings(providers={"p": provider("ab")}), answer) for _ in range(3)]
    telling = asyncio.create_task(gossip(replicas, random.Random(0)))

    async def states():
        await asyncio.sleep(0.1)
        return {key["state"] for replica in replicas for key in Operations(replica).keys()[0]}

    await attempt(ask(replicas[0], "p/m"))
    assert await states() == {"set_aside"}
    await ask(replicas[1], "p/m")
    assert await states() == {"ready"}
    telling.cancel()


@pytest.mark.parametrize("characters_a_token", [4, 1], ids=["as estimated", "four times the estimate"])
@virtual
async def test_a_flood_of_embeddings_leaves_a_light_client_its_share_of_a_declared_limit(characters_a_token):
    async def bill(call):
        return call.body | {"input": [text[::characters_a_token] for text in call.inputs]}

    world = Simulated(bill, keys="a", limits={"tpm": 20_000})

    def texts(count):
        return [f"{random.random()} " + "word " * 40 for _ in range(count)]

    async def flood():
        while True:
            with contextlib.suppress(RotatorError):
                await world.embed(texts(100), client="one")
            await asyncio.sleep(0.5)

    flooding = [asyncio.create_task(flood()) for _ in range(4)]
    outcomes = await steadily(lambda: world.embed(texts(1), client="two"), 300, every=2)
    for task in flooding:
        task.cancel()
    await asyncio.sleep(1)
    assert not [outcome for at, outcome in outcomes if at > 120 and isinstance(outcome, RotatorError)]


@virtual
async def test_a_reset_forgets_what_was_learned_however_many_models_have_been_named():
    async def upstream(key):
        return {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "100s"} if is_spent else None

    world, is_spent = World("a", upstream), False
    for number in range(2 * MAX_UPSTREAMS + 10):
        await world.ask(model="m" if number % 100 == 0 else f"other-{number}")
    is_spent = True
    await world.ask()
    assert isinstance(await attempt(world.ask()), RateLimitError)
    Operations(world.services).switch("p-a", "reset")
    assert await world.ask() == "a"


@pytest.mark.parametrize(
    "failure", [Failure.of(Kind.UNREACHABLE, "Cannot connect."), refusal(500)], ids=["address", "500"]
)
@virtual
async def test_one_cooling_key_does_not_turn_an_outage_into_a_429(failure):
    async def upstream(key):
        if key == "a" or is_down:
            raise failure.with_traceback(None) if is_down else refusal(429, 300)

    world, is_down = World("abcde", upstream), False
    await world.ask()
    is_down = True
    error = await attempt(world.ask())
    assert (type(error), error.status) == (ProviderError, 502)


@virtual
async def test_the_work_of_sharing_a_limit_does_not_grow_with_the_clients(monkeypatch):
    used, readings = shares.Window.used, []
    monkeypatch.setattr(shares.Window, "used", lambda *arguments: readings.append(1) or used(*arguments))

    async def readings_for_each_request(clients):
        names = [f"c{number}" for number in range(clients)]
        world, counts = World("a", lambda key: asyncio.sleep(0), clients=names, rpm=10**6), []
        for number in range(1200):
            readings.clear()
            await world.ask(client=names[number % clients])
            await asyncio.sleep(0.005)
            counts.append(len(readings))
        return median(counts)

    assert await readings_for_each_request(500) == await readings_for_each_request(10)


@virtual
async def test_looking_at_the_keys_changes_nothing():
    async def history(is_watched):
        random.seed(0)
        run = Saturation(Case(Bucket(3, 2)), retry_after=True)

        async def watch():
            while is_watched:
                Operations(run.replicas[0]).keys()
                await asyncio.sleep(0.25)

        watching = asyncio.create_task(watch())
        await run.run(20)
        watching.cancel()
        return len(run.provider.taken), len(run.provider.refused), list(run.replicas[0].pool.upstreams)

    assert await history(is_watched=True) == await history(is_watched=False)
