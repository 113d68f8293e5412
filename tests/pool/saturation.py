"""Saturating callers against simulated limiters, through the whole pipeline on the virtual clock.

`python -m tests.pool.saturation [WORD...]` prints the whole matrix, or the limiters whose names have the words.
"""

import argparse
import asyncio
import itertools
import json
import logging
import random
from collections import Counter
from dataclasses import dataclass
from statistics import median

from rotator import RotatorError, Settings
from rotator.failures.classify import Failure
from rotator.operations import Operations
from tests import clock, world
from tests.pool.limiters import AtOnce, Bucket, Fixed, Limiter, Provider, Sliding

MIN_YIELD, MAX_REFUSALS = 0.85, 0.25
CALLERS = 30


@dataclass(frozen=True)
class Case:
    limiter: Limiter
    call_seconds: float = 0.1
    spread: float = 0.3  # calls last up to this share more or less
    sizes: tuple[int, ...] = (10,)


CASES = {
    "5 a second, no burst": Case(Bucket(1, 5)),
    "5 a second, no burst, always says 2 s": Case(Bucket(1, 5, stock_wait=2)),
    "1 in 3 s, no burst": Case(Bucket(1, 1 / 3), 1),
    "bucket of 2, 8 a second": Case(Bucket(2, 8), 0.3),
    "bucket of 10, 1 a second": Case(Bucket(10, 1)),
    "bucket of 20, 20 a minute": Case(Bucket(20, 1 / 3), 2),
    "bucket of 5, 2 a second, refusals count": Case(Bucket(5, 2, counts_refusals=True)),
    "20 in a sliding minute": Case(Sliding(20, 60)),
    "20 in a sliding minute, refusals count": Case(Sliding(20, 60, counts_refusals=True)),
    "5 in a sliding minute": Case(Sliding(5, 60), 2),
    "300 in a sliding minute": Case(Sliding(300, 60), 0.5),
    "5 in a sliding 2 s": Case(Sliding(5, 2)),
    "12 in a sliding 7 s": Case(Sliding(12, 7), 1),
    "15 in a sliding 10 s, refusals count": Case(Sliding(15, 10, counts_refusals=True)),
    "30 in a fixed minute": Case(Fixed(30, 60, phase=20)),
    "30 in a fixed minute, begun late": Case(Fixed(30, 60, phase=47)),
    "25 in a fixed 10 s": Case(Fixed(25, 10, phase=3.3), 0.5),
    "4 in a fixed second": Case(Fixed(4, 1, phase=0.6)),
    "4 at once, calls of 10 s": Case(AtOnce(4), 10, spread=0),
    "4 at once, calls of 2 s": Case(AtOnce(4), 2),
    "2 at once, calls of 0.3 s": Case(AtOnce(2), 0.3),
    "1 at once, calls of 3 s": Case(AtOnce(1), 3, spread=0.8),
    "tokens in a sliding minute, 100 and 20,000": Case(Sliding(30_000, 60, unit="tokens"), sizes=(100, 20_000)),
    "tokens in a fixed minute, 100 to 5,000": Case(Fixed(60_000, 60, 20, unit="tokens"), sizes=(100, 700, 2000, 5000)),
    "tokens in a bucket, 100 and 20,000": Case(Bucket(30_000, 500, unit="tokens"), sizes=(100, 20_000)),
    "tokens in a bucket, 100 to 5,000": Case(Bucket(60_000, 1000, unit="tokens"), sizes=(100, 700, 2000, 5000)),
}


def draw_case(chance):
    """A limiter of any kind, with parameters that nobody chose."""
    rate, span = (
        chance.choice([0.5, 1, 2, 3, 6]) * chance.uniform(0.8, 1.25),
        chance.choice([2, 3, 4, 6, 8, 12, 15, 20]),
    )
    count, call_seconds = max(round(rate * span), 3), chance.choice([0.02, 0.1, 0.5])
    tokens = chance.randint(500, 1500) * max(count, 10)
    limiters = [
        Bucket(1, rate),
        Bucket(chance.randint(2, 20), rate, counts_refusals=chance.random() < 0.3),
        Sliding(count, span),
        Sliding(max(count, 8), span, counts_refusals=True),
        Fixed(count, span, phase=chance.uniform(0, span)),
        AtOnce(chance.randint(1, 8)),
        Bucket(tokens, tokens / span, unit="tokens"),
        Sliding(tokens, span, unit="tokens"),
    ]
    limiter = chance.choice(limiters)
    if isinstance(limiter, AtOnce):
        call_seconds = chance.uniform(0.5, 4)
    return Case(limiter, call_seconds, sizes=(50, 400, 3000) if limiter.unit == "tokens" else (10,))


SETUPS = {"3 keys": {}, "10 keys, 1 account": {"keys": 10, "accounts": 1}, "3 replicas": {"replicas": 3}}


class Saturation:
    """One run: callers who ask again as soon as they are answered, and a second after they are turned away."""

    def __init__(self, case, keys=3, accounts=None, replicas=1, retry_after=False, headers=False, seed=0):
        self.case, self.chance, self.began = case, random.Random(seed), clock.now()
        names = [f"k{number}" for number in range(keys)]
        self.provider = Provider(case.limiter, names, accounts or keys, retry_after, headers)
        settings = Settings(providers={"p": world.provider(names)})
        self.replicas = [world.services_for(settings, self._answer) for _ in range(replicas)]
        self.latency = self.chance.choice([0.001, 0.01, 0.03])  # each way, and up to a third more
        self.answered, self.turned_away = Counter(), Counter()  # by size

    async def run(self, seconds=150):
        tasks = [asyncio.create_task(self._caller(number)) for number in range(CALLERS)]
        if len(self.replicas) > 1:
            tasks.append(asyncio.create_task(world.gossip(self.replicas, self.chance)))
        done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in done:
            task.result()
        # A place at the provider stands empty while an answer travels back and the next call travels out.
        call_seconds = self.case.call_seconds + 2 * self.latency
        return self.provider.share_used(seconds, call_seconds), self.provider.refusals_per_answer()

    def learned(self, key):
        """What the first replica's admin API says of the key's pace and account."""
        [row] = [row for row in Operations(self.replicas[0]).keys()[0] if row["label"] == key.label]
        return {name: model[name] for model in row["models"] for name in ("pace", "shared_account") if name in model}

    async def _caller(self, number):
        await asyncio.sleep(self.chance.uniform(0, 0.02))
        while True:
            size = self.chance.choice(self.case.sizes)
            try:
                await world.ask(self.replicas[number % len(self.replicas)], "p/m", tokens=size)
                self.answered[size] += 1
            except RotatorError:
                self.turned_away[size] += 1
                await asyncio.sleep(self.chance.uniform(0.5, 1.5))

    async def _answer(self, request, target, key):
        await self._travel()
        headers, refusal = self.provider.admit(key.secret, request.size // 4, clock.now() - self.began)
        if refusal:
            await self._travel()
            raise Failure(429, json.dumps({"message": refusal}).encode(), headers)
        try:
            await asyncio.sleep(self.case.call_seconds * (1 + self.case.spread * self.chance.uniform(-1, 1)))
        finally:
            self.provider.limiter_of[key.secret].end()
        await self._travel()
        return headers

    async def _travel(self):
        await asyncio.sleep(self.latency * self.chance.uniform(1, 4 / 3))


def saturate(case, seconds=150, **options):
    """The share of the quota that was used, and the refusals for each answer after the first minute."""

    async def main():
        return await Saturation(case, **options).run(seconds)

    return clock.run(main())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--setup", default="", help="only the setups whose names have this")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="N random limiters in place of the named")
    arguments, results, chance = parser.parse_args(), [], random.Random(0)
    drawn = [draw_case(chance) for _ in range(arguments.random)]
    cases = {f"{number}: {type(case.limiter).__name__}": case for number, case in enumerate(drawn)} or CASES
    logging.disable()
    print("Yield % / refusals for 100 answers, told: nothing, Retry-After, limit headers, both. * misses a target.")
    for (setup, options), (name, case) in itertools.product(SETUPS.items(), cases.items()):
        if arguments.setup not in setup or not all(word in name for word in arguments.words):
            continue
        print(f"{setup:<19}{name:<43}", end="")
        for headers, retry_after in itertools.product((False, True), repeat=2):
            told = {"headers": headers, "retry_after": retry_after}
            used, refusals = saturate(case, arguments.seconds, seed=arguments.seed + len(results), **told, **options)
            results.append((used, refusals))
            missed = used < MIN_YIELD or refusals > MAX_REFUSALS
            print(f"{used * 100:5.0f}/{refusals * 100:<3.0f}{'*' if missed else ' '}", end="")
        print(flush=True)
    met = sum(used >= MIN_YIELD and refusals <= MAX_REFUSALS for used, refusals in results)
    yields, refusals = zip(*results, strict=True)
    print(f"{met} of {len(results)} met both targets. Medians: {median(yields):.0%} / {median(refusals):.1%}")


if __name__ == "__main__":
    main()
