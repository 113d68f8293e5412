"""Two replicas under mixed load while things go wrong around them."""

import asyncio
import itertools
import random
import re
import time
from collections import Counter
from statistics import median

from bench import answers, calls, gateways
from bench.results import Figure
from bench.rig import Rig, Server, until

SECONDS, STREAMS = 600, 20_000
CALLERS, WORDS, PACE, DELAY = 48, 20, 0.01, 0.02
HANG = 45  # longer than the proxy's own longest wait for a key
KEYS = [f"sk-soak-key-{index:05}" for index in range(48)]
OLD, KEPT, NEW = KEYS[:16], KEYS[16:32], KEYS[32:]
# Growth allowed from early to late: a share, plus an amount for what varies with the calls in flight.
LEVEL = {"memory": (0.1, 0, "MB"), "tasks": (0.2, 10, ""), "sockets": (0.2, 10, "")}


class Soak:
    def __init__(self, rig: Rig, replicas: list[Server]):
        self.rig, self.replicas = rig, replicas
        self.serving = list(replicas)  # what a load balancer would send to
        self.counts, self.serial = Counter(), itertools.count()
        self.began = time.monotonic()

    async def at(self, share: float) -> None:
        await asyncio.sleep(self.began + share * self.rig.seconds - time.monotonic())

    async def request(self, server: Server, kind: str, leave: bool = False, words: int = WORDS) -> None:
        prompt = f"{next(self.serial)} " + "Tell me more. " * random.choice([1, 80, 400])
        usual = DELAY + words * PACE * (kind == "streams")
        self.counts[kind] += 1
        try:
            async with asyncio.timeout(random.uniform(0, usual) if leave else HANG):
                if kind == "streams":
                    async for _ in calls.stream(self.rig, server, prompt, words):
                        pass
                elif kind == "chats":
                    await calls.chat(self.rig, server, prompt)
                else:  # some texts recur, to reach the cache and the sharing of identical texts
                    texts = [f"{prompt:.60} {index}" for index in range(random.randint(1, 4))]
                    texts.append(f"common {random.randrange(2000)}")
                    encoding = random.choice(["float", "base64"])
                    await calls.embed(self.rig, server, texts, encoding_format=encoding)
            return
        except TimeoutError as problem:
            outcome, why = "callers who left early" if leave else "hangs", problem
        except calls.Broken as problem:
            outcome, why = "streams cut after output" if answers.may_be_cut(prompt) else "failures", problem
        except calls.Wrong as problem:
            outcome, why = "wrong or crossed answers", problem
        except Exception as problem:
            outcome, why = "failures", problem
        self.counts[outcome] += 1
        if outcome in ("hangs", "failures", "wrong or crossed answers") and self.counts[outcome] <= 5:
            print(f"  at {time.monotonic() - self.began:.0f} s, {kind}, {outcome}: {why!r:.300}", flush=True)

    async def caller(self) -> None:
        while time.monotonic() < self.began + self.rig.seconds:
            kind = random.choice(["streams", "streams", "chats", "embeddings"])
            await self.request(random.choice(self.serving), kind, leave=random.random() < 0.1)

    async def gauges(self, server: Server) -> dict[str, float]:
        async with self.rig.http.get(server.url + "/metrics", headers=server.headers) as reply:
            text = await reply.text()
        found = {"memory": server.memory(), "sockets": server.sockets()}
        for name in ("tasks", "in_flight", "waiting"):
            if not (values := re.findall(rf"^rotator_{name}(?:{{.*}})? (\S+)", text, re.MULTILINE)):
                raise RuntimeError(f"/metrics has no rotator_{name}")
            found[name] = sum(map(float, values))
        return found

    async def watch(self, server: Server) -> list[dict]:
        """80 samples, ending before one replica stops and the other's load doubles."""
        samples = []
        for index in range(1, 81):
            await self.at(index / 80 * 0.88)
            samples.append(await self.gauges(server))
        return samples

    async def health(self, status: str) -> bool:
        async def agreed() -> bool:
            return all([(await self.rig.get(s, "/health"))["status"] == status for s in self.replicas])

        return await until(agreed, 15)

    async def disturb(self, upstream: Server, redis: Server) -> list[Figure]:
        await self.at(0.1)
        for server in self.replicas:
            gateways.write_keys(server, KEPT + NEW)
        await asyncio.sleep(4)
        reloaded = Counter((await self.rig.get(upstream, "/stats"))["keys"])
        await self.at(0.4)
        redis.kill()
        noticed = await self.health("degraded")
        await self.at(0.5)
        await self.rig.redis(again=redis)
        recovered = await self.health("ok")

        await self.at(0.9)
        leaving = self.serving.pop()
        slow = asyncio.gather(*(self.request(leaving, "streams", words=300) for _ in range(10)))
        await asyncio.sleep(1)  # those streams last three seconds, so the signal comes in their midst
        leaving.process.terminate()
        await slow

        async def stopped() -> bool:
            return leaving.process.poll() == 0

        used = Counter((await self.rig.get(upstream, "/stats"))["keys"]) - reloaded
        return [
            Figure("added keys in use", sum(key in used for key in NEW), least=len(NEW)),
            Figure("calls on removed keys, from 4 s after the edit", sum(used[key] for key in OLD), most=0),
            Figure("both said degraded without Redis", int(noticed), least=1),
            Figure("both recovered when it returned", int(recovered), least=1),
            Figure("clean exit after SIGTERM", int(await until(stopped, 30)), least=1),
        ]


async def soak(rig: Rig):
    """Two replicas; 429s, 5xx, cut streams, callers who leave, a key reload, a Redis crash, a SIGTERM"""
    upstream, redis = await rig.upstream(delay=DELAY, pace=PACE, faults=0.02), await rig.redis()
    # The limit keeps Redis on the request path. A small cache is full before memory is judged.
    env = {"REDIS_URL": redis.url, "MOCK_RPM": 100_000, "ROTATOR_CACHE_MB": 4}
    replicas = [await gateways.ours(rig, upstream, f"replica {n}", OLD + KEPT, **env) for n in (1, 2)]
    run = Soak(rig, replicas)
    fresh = await run.gauges(replicas[0])
    async with asyncio.TaskGroup() as group:
        events = group.create_task(run.disturb(upstream, redis))
        watched = [group.create_task(run.watch(server)) for server in replicas]
        for _ in range(CALLERS):
            group.create_task(run.caller())

    yield Figure("streams", run.counts["streams"], least=STREAMS * rig.seconds / SECONDS)
    for name in ("chats", "embeddings", "callers who left early", "streams cut after output"):
        yield Figure(name, run.counts[name], least=1)
    yield Figure("upstream faults before output", (await rig.get(upstream, "/stats"))["faults"], least=1)
    for name in ("wrong or crossed answers", "hangs", "failures"):
        yield Figure(name, run.counts[name], most=0)
    for figure in events.result():
        yield figure
    for server, task in zip(replicas, watched, strict=True):
        for name, (share, amount, unit) in LEVEL.items():
            series = [sample[name] for sample in task.result()]
            early, late = median(series[20:40]), median(series[60:])  # the first quarter is warm-up
            course = [median(series[index : index + 10]) for index in range(0, 80, 10)]
            most = early * (1 + share) + amount
            yield Figure(f"{server.name}: {name}, last quarter", late, unit, most=most, samples=course)
        logged = server.log.read_text(errors="replace")
        yield Figure(f"{server.name}: tracebacks logged", logged.count("Traceback"), most=0)
        if "Traceback" in logged:
            print(logged[logged.index("Traceback") :][:2000])

    await rig.http.close()  # each idle connection holds a task
    rig.connect()
    await asyncio.sleep(2)
    rest = await run.gauges(replicas[0])
    yield Figure("at rest: calls in flight or waiting", rest["in_flight"] + rest["waiting"], most=0)
    yield Figure("at rest: tasks", rest["tasks"], most=fresh["tasks"] + 5)
