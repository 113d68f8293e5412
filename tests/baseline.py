"""The proxy against a plain gateway, in random worlds on the virtual clock.

    python -m tests.baseline [WORLDS] [--only SEED]

The plain gateway takes its keys in turn, tries three times, and honours a stated Retry-After. Both get the same
requests at the same moments. A world may have a limiter or none, random errors, clocks that disagree, a key with a
short context, several replicas, and a client whose requests always draw a 429. The checks:

- the proxy answers as many requests as the plain gateway, less a margin for chance (see `margin`);
- where the plain gateway answers nearly all, and no fewer, the proxy's median wait is not much longer (a gateway
  that drops requests at a limit has a shorter queue for that reason alone);
- the client that draws 429s costs the others no answers and little time.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import random
import sys
from dataclasses import dataclass, replace
from email.utils import formatdate
from math import inf, sqrt
from statistics import median
from typing import NamedTuple

from rotator import RotatorError, Settings
from rotator.failures.classify import Failure
from tests import clock, world
from tests.pool.limiters import AtOnce, Limiter, Provider
from tests.pool.saturation import Case, draw_case

SECONDS = 60
MAX_WAIT = 30
MAX_RATE = 20  # requests a second
TRIES, PAUSE = 3, 0.25  # of the plain gateway; the pause is for an error that states no wait
SHORT_CONTEXT = 6000  # tokens


def margin(requests, failed):
    """Three standard deviations of the difference between two runs that each fail so many, and 1% of the requests."""
    return 3 * sqrt(2 * failed * (1 - failed / requests)) + requests / 100


class Arrival(NamedTuple):
    at: float
    client: str
    tokens: int
    fields: dict


@dataclass(frozen=True)
class Scenario:
    keys: int
    rate: float  # requests a second
    case: Case  # its limiter is None in a world with no limit
    accounts: int = 0  # that the keys are dealt out among; by default each has its own
    replicas: int = 1
    limit_status: int = 429
    retry_after: bool = False
    headers: bool = False
    noise: float = 0.0  # the share of calls that fail at random
    noise_status: int = 429
    noise_wait: int = 0
    skew: float = 0.0  # of the provider's clock, which then states its waits as dates
    mixed: bool = False  # some prompts are too long for the first key, and some requests are streams
    flex_wait: int | None = None  # what the 429s of Mallory's requests state; with None, she sends none
    seed: int = 0

    def arrivals(self):
        chance, at, arrivals = random.Random(self.seed), 0.0, []
        while (at := at + chance.expovariate(self.rate)) < SECONDS:
            tokens, fields = chance.choice(self.case.sizes), {}
            if self.mixed:
                tokens = chance.randint(4000, 40_000) if chance.random() < 0.3 else tokens
                fields = {"stream": chance.random() < 0.5}
            arrivals.append(Arrival(at, chance.choice(["ann", "bob"]), tokens, fields))
        if self.flex_wait is not None:
            times = [start + chance.random() for start in (0, 25) for _ in range(10)]
            arrivals += [Arrival(at, "mallory", 10, {"service_tier": "flex"}) for at in times]
        return arrivals


def draw_scenario(seed):
    chance = random.Random(seed)
    keys, case = chance.randint(1, 5), draw_case(chance)
    accounts = 1 if chance.random() < 0.2 else keys
    if chance.random() < 0.45:
        case, rate = Case(None, chance.choice([0.05, 0.2, 2])), chance.uniform(2, MAX_RATE)
    else:
        rate = min(accounts * _capacity(case) * chance.uniform(0.3, 1.3), MAX_RATE)
    noise_status = chance.choice([429, 429, 503, 500])
    return Scenario(
        keys,
        rate,
        case,
        accounts,
        replicas=chance.choice([1, 1, 1, 2, 3]),
        limit_status=chance.choice([429, 429, 429, 503]),
        retry_after=chance.random() < 0.5,
        headers=chance.random() < 0.25,
        noise=chance.choice([0, 0, 0, 0.03, 0.1] if case.limiter else [0, 0.05, 0.15, 0.3, 0.3, 0.5]),
        noise_status=noise_status,
        noise_wait=chance.choice([0, 0, 1, 2]) if noise_status != 500 else 0,
        skew=chance.choice([0, 0, -90, 90]),
        mixed=keys > 1 and len(case.sizes) == 1 and chance.random() < 0.3,
        flex_wait=chance.choice([None, None, None, 0, 20]),
        seed=seed,
    )


def _capacity(case):
    """The requests a second that one account takes."""
    limiter: Limiter = case.limiter
    if isinstance(limiter, AtOnce):
        return limiter.limit / (case.call_seconds + 0.03)
    amount = getattr(limiter, "rate", None) or limiter.limit / limiter.span
    return amount / (sum(case.sizes) / len(case.sizes) if limiter.unit == "tokens" else 1)


class Upstream:
    """The provider of a scenario."""

    def __init__(self, scenario):
        self.scenario, self.began, self.chance = scenario, clock.now(), random.Random(scenario.seed)
        self.names = [f"k{number}" for number in range(scenario.keys)]
        limiter, accounts = scenario.case.limiter, scenario.accounts or scenario.keys
        self.limits = limiter and Provider(limiter, self.names, accounts, scenario.retry_after, scenario.headers)
        self.calls = 0

    async def call(self, key, tokens, fields):
        self.calls += 1
        await self._travel()
        try:
            return await self._serve(key, tokens, fields)
        finally:
            await self._travel()

    async def _serve(self, key, tokens, fields):
        scenario, headers = self.scenario, {}
        if fields.get("service_tier") == "flex":
            raise self._error(429, "Resource unavailable", {"retry-after": scenario.flex_wait})
        if self.chance.random() < scenario.noise:
            raise self._error(scenario.noise_status, "Try again", {"retry-after": scenario.noise_wait})
        if scenario.mixed and key == "k0" and tokens > SHORT_CONTEXT:
            raise self._error(400, "The prompt is too long for the context length", {})
        if self.limits:
            headers, message = self.limits.admit(key, tokens, clock.now() - self.began)
            if message:
                raise self._error(scenario.limit_status, message, headers)
        await asyncio.sleep(scenario.case.call_seconds * self.chance.uniform(0.7, 1.3))
        if self.limits:
            self.limits.limiter_of[key].end()
        return headers

    def _error(self, status, message, headers):
        wait, their_time = int(headers.pop("retry-after", 0)), clock.now() + self.scenario.skew
        if wait and self.scenario.skew:
            headers |= {"date": formatdate(their_time, usegmt=True)}
        if wait:
            headers["retry-after"] = formatdate(their_time + wait, usegmt=True) if self.scenario.skew else str(wait)
        failure = Failure(status, json.dumps({"message": message}).encode(), headers)
        failure.wait = wait  # the plain gateway is spared reading dates
        return failure

    async def _travel(self):
        await asyncio.sleep(0.01 * self.chance.uniform(1, 4 / 3))


class PlainGateway:
    def __init__(self, upstream):
        self._upstream, self._keys = upstream, itertools.cycle(upstream.names)

    async def ask(self, arrival):
        deadline = clock.now() + MAX_WAIT
        for _ in range(TRIES):
            try:
                await self._upstream.call(next(self._keys), arrival.tokens, arrival.fields)
                return True
            except Failure as failure:
                pause = failure.wait or PAUSE
                if failure.status == 400 or clock.now() + pause > deadline:
                    return False
                await asyncio.sleep(pause)
        return False

    async def run(self):
        """It has nothing to do between requests."""


class Proxy:
    def __init__(self, upstream):
        scenario, self._upstream, self._chance = upstream.scenario, upstream, random.Random(upstream.scenario.seed)
        clients = {name: {"key": name} for name in ("ann", "bob", "mallory")}
        settings = Settings(providers={"p": world.provider(upstream.names)}, clients=clients, max_wait=MAX_WAIT)
        # A store keeps its replicas' clocks within a twentieth of a second.
        skews = [self._chance.uniform(-0.025, 0.025) * bool(scenario.skew) for _ in range(scenario.replicas)]
        self._replicas = [world.services_for(settings, self._answer, skew) for skew in skews]

    async def _answer(self, request, target, key):
        return await self._upstream.call(key.secret, request.size // 4, request.body)

    async def ask(self, arrival):
        with contextlib.suppress(RotatorError):
            replica = self._chance.choice(self._replicas)
            return await world.ask(replica, "p/m", tokens=arrival.tokens, client=arrival.client, **arrival.fields)
        return False

    async def run(self):
        await world.gossip(self._replicas, self._chance)


class Result(NamedTuple):
    """What Ann and Bob got."""

    requests: int
    answered: int
    median_wait: float
    calls: int

    def __str__(self):
        return f"{self.answered} of {self.requests} in a median {self.median_wait:.2f} s with {self.calls} calls"

    def answers_fewer_than(self, other):
        failed = other.requests - (self.answered + other.answered) / 2
        return self.answered < other.answered - margin(other.requests, failed)

    def is_much_slower_than(self, other, allowance):
        is_comparable = other.answered >= max(0.95 * other.requests, self.answered)
        return is_comparable and self.median_wait > 2 * other.median_wait + allowance


def play(scenario, gateway_class):
    async def main():
        random.seed(scenario.seed)  # the product's own jitter
        upstream = Upstream(scenario)
        gateway, waits, arrivals = gateway_class(upstream), [], scenario.arrivals()

        async def send(arrival):
            await asyncio.sleep(arrival.at)
            began = clock.now()
            if await gateway.ask(arrival) and arrival.client != "mallory":
                waits.append(clock.now() - began)

        running = asyncio.create_task(gateway.run())
        await asyncio.gather(*map(send, arrivals))
        running.cancel()
        requests = sum(arrival.client != "mallory" for arrival in arrivals)
        return Result(max(requests, 1), len(waits), median(waits or [inf]), upstream.calls)

    return clock.run(main())


def compare(scenario):
    """The proxy's result, the plain gateway's, and the checks that the proxy failed."""
    ours, plain, faults = play(scenario, Proxy), play(scenario, PlainGateway), []
    if ours.answers_fewer_than(plain):
        faults.append(f"answered {ours}, where the plain gateway answered {plain}")
    # A stated wait holds the whole key, where the plain gateway holds only the request that was told it.
    if ours.is_much_slower_than(plain, allowance=1 + scenario.noise_wait):
        faults.append(f"was slow: {ours}, against the plain gateway's {plain}")
    if scenario.flex_wait is not None:
        alone = play(replace(scenario, flex_wait=None), Proxy)
        if ours.answers_fewer_than(alone) or ours.is_much_slower_than(alone, allowance=1 + scenario.noise_wait):
            faults.append(f"let Mallory harm the others: {ours}, and without her {alone}")
    return ours, plain, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", type=int, nargs="?", default=400)
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED")
    arguments, failing, totals = parser.parse_args(), 0, [0, 0, 0]
    logging.disable()
    seeds = arguments.only or range(arguments.worlds)
    for seed in seeds:
        ours, plain, faults = compare(scenario := draw_scenario(seed))
        totals = [sum(pair) for pair in zip(totals, (ours.requests, ours.answered, plain.answered), strict=True)]
        failing += bool(faults)
        if faults or arguments.only:
            print(f"{scenario}\n    the proxy {'; '.join(faults) or f'answered {ours}, against {plain}'}", flush=True)
    print(f"In {len(seeds) - failing} of {len(seeds)} worlds the proxy passed every check.", end=" ")
    print("Of {} requests it answered {}, and the plain gateway {}.".format(*totals))
    return 1 if failing else 0


if __name__ == "__main__":
    sys.exit(main())
