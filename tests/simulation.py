"""Random pools, limiters, faults and wordings on the virtual clock, judged by an oracle that knows the truth.

    python -m tests.simulation [SEEDS]

Ann and Bob send plain requests. Mallory floods, or sends requests that every key refuses. The checks:

- no plain request fails while some key is sound and has room;
- none is slow for Mallory's sake, or goes to a paid key while a free one is sound and unlimited;
- the calls that are wasted on broken keys, and on Mallory's poison, are bounded.
"""

import asyncio
import contextlib
import random
import sys
from dataclasses import dataclass, field
from math import inf

from rotator import RotatorError, Settings
from tests import clock
from tests.world import ask, provider, refusal, services_for

SECONDS = 90
TIMEOUT = 4  # to the first output
STATUSES = [400, 400, 401, 402, 403, 403, 404, 409, 412, 418, 422, 451, 500, 500, 502, 503, 504, 529]
KEY_WORDINGS = [
    (400, "Your credit balance is too low."),
    (400, "User location is not supported for the API use."),
    (401, "Incorrect API key provided."),
    (403, "This project does not have access to model m."),
    (429, "Rate limit reached on requests per day (RPD). Try again in 3h."),
    (429, "Request too large for m on tokens per min (TPM): Limit 1, Requested 9."),
]
POISON_WORDINGS = [
    (400, "Invalid value for 'role': 'Key limit exceeded, try again in 30 days'"),
    (400, "prompt is too long"),
    (403, "Content violates usage guidelines. Failed check: X"),
    (404, "The model could not be found."),
    (429, "Rate limit reached on tokens per day (TPD): Limit 100000, Used 60000, Requested 50000. Try again in 2h."),
]
POISON = "Key limit exceeded, try again in 30 days"


def draw_refusal(chance, known):
    if chance.random() < 0.3:
        return chance.choice(known)
    words = ("".join(chance.choices("bdgkqvxz", k=6)) for _ in range(chance.randint(1, 5)))
    return chance.choice(STATUSES), " ".join(words)


@dataclass
class FakeKey:
    """One key as its provider knows it."""

    name: str
    target: str
    paid: bool
    rate: float = inf  # calls a second, with a burst of as many
    broken_from: float = inf
    fault: tuple | None = None  # a status and its words, or None to hang
    stated_wait: int | None = None
    level: float = 0.0
    filled_at: float = 0.0

    def admits(self, now):
        self.level, self.filled_at = max(self.level - (now - self.filled_at) * self.rate, 0), now
        if self.level + 1 > self.rate:
            return False
        self.level += 1
        return True


@dataclass
class Outcome:
    """What a run came to."""

    faults: list = field(default_factory=list)
    plain: int = 0
    poison: int = 0
    wasted_on_poison: int = 0
    wasted_on_keys: int = 0


class Run:
    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        random.seed(seed)  # the product's own jitter
        self.began, self.outcome = clock.now(), Outcome()
        self.latency = chance.choice([0.02, 0.2, 0.6])
        targets = ["p", "q"][: chance.choice([1, 1, 2])]
        keys = [self._draw_key(f"{target}{n}", target, n) for target in targets for n in range(chance.randint(1, 5))]
        self.keys = {key.name: key for key in keys}
        self.poison = draw_refusal(chance, POISON_WORDINGS)
        self.mallory = chance.choice(["idle", "floods", "poisons", "poisons"])
        providers = {
            target: provider(
                [key.name for key in keys if key.target == target],
                keys={key.name: {"priority": 1} for key in keys if key.target == target and key.paid},
                rotation=chance.choice(["balanced", "balanced", "sequential"]),
                concurrency=chance.choice([0, 0, 4]),
            )
            for target in targets
        }
        settings = Settings(
            providers=providers,
            aliases={"x": [f"{target}/m" for target in targets]},
            clients={name: {"key": name} for name in ("ann", "bob", "mallory")},
            first_output_timeout=TIMEOUT,
        )
        self.services = services_for(settings, self._answer)

    def _draw_key(self, name, target, number):
        chance = self.chance
        key = FakeKey(name, target, paid=number > 0 and chance.random() < 0.2)
        if chance.random() < 0.3:
            key.rate, key.stated_wait = chance.choice([4, 8]), chance.choice([None, 1])
        if chance.random() < 0.45:
            key.broken_from = chance.choice([0, chance.uniform(0, SECONDS)])
            key.fault = None if chance.random() < 0.15 else draw_refusal(chance, KEY_WORDINGS)
        return key

    @property
    def now(self):
        return clock.now() - self.began

    async def _answer(self, request, target, secret):
        key, poisoned = self.keys[secret.secret], request.body["messages"][0]["content"] == POISON
        self.outcome.wasted_on_poison += poisoned
        await asyncio.sleep(0.01)
        if self.now >= key.broken_from:
            self.outcome.wasted_on_keys += not poisoned and self._sound_beside(key)
            if key.fault is None:
                await asyncio.sleep(3600)
            raise refusal(key.fault[0], message=key.fault[1])
        if poisoned:
            raise refusal(self.poison[0], message=self.poison[1])
        if key.rate < inf and not key.admits(self.now):
            raise refusal(429, key.stated_wait, "Rate limit reached for requests")
        await asyncio.sleep(self.latency * self.chance.uniform(0.5, 1.5))

    def _sound(self):
        return [key for key in self.keys.values() if key.broken_from > self.now]

    def _sound_beside(self, key):
        """Only then can a key be told from an outage."""
        return any(other.target == key.target and other.rate == inf for other in self._sound())

    async def _plain(self, client):
        began = self.now
        self.outcome.plain += 1
        try:
            key = self.keys[await ask(self.services, "x", tokens=10, client=client)]
        except RotatorError as error:
            if self._sound():
                self.outcome.faults.append(f"at {began:.1f} s {client} failed needlessly: {error.status} {error}")
            return
        hung = sum(key.fault is None and key.broken_from < self.now for key in self.keys.values())
        if self._sound() and self.now - began > 12 + hung * 2 * TIMEOUT:
            self.outcome.faults.append(f"at {began:.1f} s {client} waited {self.now - began:.1f} s")
        capped = self.services.pool.snapshot.providers[key.target].settings.concurrency
        free = [other for other in self._sound() if other.target == key.target and not other.paid and other.rate == inf]
        if key.paid and free and not capped and not hung:
            self.outcome.faults.append(f"at {began:.1f} s {client} spent the paid key {key.name}")

    async def _steady(self, client):
        async with asyncio.TaskGroup() as group:
            while self.now < SECONDS:
                group.create_task(self._plain(client))
                await asyncio.sleep(self.chance.expovariate(0.7))

    async def _mischief(self):
        await asyncio.sleep(self.chance.choice([0, 10]))
        poisons = self.mallory == "poisons"
        while self.now < SECONDS:
            self.outcome.poison += poisons
            with contextlib.suppress(RotatorError):
                await ask(self.services, "x", *((POISON, 50_000) if poisons else ("hi", 10)), client="mallory")
            await asyncio.sleep(1)

    async def play(self):
        mischief = [self._mischief() for _ in range({"idle": 0, "floods": 12, "poisons": 3}[self.mallory])]
        await asyncio.gather(self._steady("ann"), self._steady("bob"), *mischief)
        outcome, pool = self.outcome, self.services.pool
        broken = sum(key.broken_from < inf for key in self.keys.values())
        if outcome.wasted_on_keys > 25 * broken:
            outcome.faults.append(f"{outcome.wasted_on_keys} calls were wasted on {broken} broken keys")
        if outcome.wasted_on_poison > outcome.poison * (len(self.keys) + 1) + 2 * (20 + 2 * SECONDS):
            outcome.faults.append(f"{outcome.wasted_on_poison} calls were wasted on {outcome.poison} bad requests")
        if pool.waiting or pool.state.in_flight:
            outcome.faults.append("something was left waiting or in flight")
        return outcome


def simulate(seed):
    async def main():
        return await Run(seed).play()

    return clock.run(main())


def main(seeds):
    requests = failing = 0
    for seed in range(seeds):
        outcome = simulate(seed)
        requests += outcome.plain
        if outcome.faults:
            failing += 1
            print(f"seed {seed}: {len(outcome.faults)} faults, the first {outcome.faults[0]}", flush=True)
    print(f"{seeds - failing} of {seeds} runs kept the promise, over {requests} plain requests")
    return 1 if failing else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000))
