"""Two replicas on Redis and two on SQLite, under several clients' mixed load, while things go wrong around them."""

import asyncio
import itertools
import random
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from copy import copy
from pathlib import Path
from statistics import median

from bench import agent_turn, answers, calls, gateways, translation
from bench.results import Figure
from bench.rig import Rig, Server, until

SECONDS, STREAMS = 600, 20_000
KINDS = ["streams", "streams", "streams", "chats", "embeddings", "translated turns"]
CALLERS, WORDS, PACE, DELAY = 48, 20, 0.01, 0.02
HANG = 45  # longer than the proxy's own longest wait for a key
KEYS = [f"sk-soak-key-{index:05}" for index in range(48)]
OLD, KEPT, NEW = KEYS[:16], KEYS[16:32], KEYS[32:]
CLIENTS = ["app", "agent", "notebook"]
GREEDY, GREEDY_RPD = "greedy", 6  # a client that keeps asking past its limit
# Growth allowed from early to late: a share, plus an amount for what varies with the calls in flight.
LEVEL = {"memory": (0.1, 0, "MB"), "tasks": (0.2, 10, ""), "sockets": (0.2, 10, "")}


def key_of(client: str) -> str:
    return f"{answers.CLIENT_KEY}-{client}"


def as_client(server: Server, client: str) -> Server:
    view = copy(server)
    view.headers = server.headers | {"Authorization": f"Bearer {key_of(client)}"}
    return view


class Soak:
    """The callers, the trouble that is made for them, and the count of what came of it."""

    def __init__(self, rig: Rig, on_redis: list[Server], on_sqlite: list[Server]):
        self.rig, self.on_redis, self.on_sqlite = rig, on_redis, on_sqlite
        self.replicas = on_redis + on_sqlite
        self.serving = list(self.replicas)  # what a load balancer would send to
        self.counts, self.serial = Counter(), itertools.count()
        self.began = time.monotonic()

    async def at(self, share: float) -> None:
        await asyncio.sleep(self.began + share * self.rig.seconds - time.monotonic())

    async def request(self, server: Server, kind: str, leave: bool = False, words: int = WORDS) -> None:
        prompt = str(next(self.serial))
        if kind != "translated turns":
            prompt += " Tell me more." * random.choice([1, 80, 400])
        usual = DELAY + words * PACE * (kind in ("streams", "translated turns"))
        self.counts[kind] += 1
        try:
            async with asyncio.timeout(random.uniform(0, usual) if leave else HANG):
                if kind == "streams":
                    async for _ in calls.stream(self.rig, server, prompt, words):
                        pass
                elif kind == "translated turns":
                    pair = translation.Pair(server, *random.choice(translation.CROSSINGS))
                    await translation.take_turn(self.rig, pair, prompt, answers.words(prompt, agent_turn.SHORT_ANSWER))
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

    async def caller(self, client: str) -> None:
        while time.monotonic() < self.began + self.rig.seconds:
            server = as_client(random.choice(self.serving), client)
            await self.request(server, random.choice(KINDS), leave=random.random() < 0.1)

    async def greedy_caller(self) -> None:
        """Asks both replicas on SQLite, which must grant its limit once between them, and hold it while locked out."""
        while time.monotonic() < self.began + self.rig.seconds:
            server = as_client(random.choice([s for s in self.on_sqlite if s in self.serving]), GREEDY)
            try:
                await calls.chat(self.rig, server, str(next(self.serial)))
                self.counts["granted"] += 1
            except calls.Failed as refusal:
                self.counts["refused" if refusal.args[0] == 429 else "failures"] += 1
                await asyncio.sleep(0.1)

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
        """80 samples, ending before two replicas stop and the others' load doubles."""
        samples = []
        for index in range(1, 81):
            await self.at(index / 80 * 0.88)
            samples.append(await self.gauges(server))
        return samples

    async def health(self, replicas: list[Server], status: str) -> bool:
        async def agreed() -> bool:
            return all([(await self.rig.get(s, "/health"))["status"] == status for s in replicas])

        return await until(agreed, 15)

    async def replace_keys(self, upstream: Server) -> list[Figure]:
        await self.at(0.1)
        for server in self.replicas:
            gateways.write_keys(server, KEPT + NEW)
        await asyncio.sleep(4)
        reloaded = Counter((await self.rig.get(upstream, "/stats"))["keys"])
        await self.at(1)
        used = Counter((await self.rig.get(upstream, "/stats"))["keys"]) - reloaded
        return [
            Figure("added keys in use", sum(key in used for key in NEW), least=len(NEW)),
            Figure("calls on removed keys, from 4 s after the edit", sum(used[key] for key in OLD), most=0),
        ]

    async def crash(self, redis: Server) -> list[Figure]:
        await self.at(0.4)
        redis.kill()
        noticed = await self.health(self.on_redis, "degraded")
        await self.at(0.5)
        await self.rig.redis(again=redis)
        recovered = await self.health(self.on_redis, "ok")
        return [
            Figure("both said degraded without Redis", int(noticed), least=1),
            Figure("both recovered when it returned", int(recovered), least=1),
        ]

    async def lock(self, database: Path) -> list[Figure]:
        await self.at(0.55)
        with closing(sqlite3.connect(database, timeout=30)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            noticed = await self.health(self.on_sqlite, "degraded")
            await self.at(0.65)
        recovered = await self.health(self.on_sqlite, "ok")
        return [
            Figure("both said degraded while SQLite was locked", int(noticed), least=1),
            Figure("both recovered when it was freed", int(recovered), least=1),
        ]

    async def stop(self, leaving: Server, watched: list[asyncio.Task]) -> list[Figure]:
        await asyncio.wait(watched)
        self.serving.remove(leaving)
        slow = asyncio.gather(*(self.request(leaving, "streams", words=300) for _ in range(10)))
        await asyncio.sleep(1)  # those streams last three seconds, so the signal comes in their midst
        leaving.process.terminate()
        await slow

        async def stopped() -> bool:
            return leaving.process.poll() == 0

        return [Figure(f"{leaving.name}: clean exit after SIGTERM", int(await until(stopped, 30)), least=1)]


async def soak(rig: Rig):
    """Four replicas; 429s, 5xx, cut streams, callers who leave, a key reload, a Redis crash, a locked file, SIGTERM"""
    script = {"delay": DELAY, "pace": PACE, "faults": 0.02}
    upstream, wires, redis = await rig.upstream(**script), await rig.upstream(agent=True, **script), await rig.redis()
    # The limit keeps the store on the request path. Small caches are full before memory is judged.
    env = gateways.on_every_wire(wires) | {"MOCK_RPM": 100_000, "ROTATOR_CACHE_MB": 4}
    env |= {f"ROTATOR_CLIENTS__{client.upper()}__KEY": key_of(client) for client in (*CLIENTS, GREEDY)}
    env[f"ROTATOR_CLIENTS__{GREEDY.upper()}__RPD"] = GREEDY_RPD

    async def start_two(store: str, **settings: object) -> list[Server]:
        return [await gateways.ours(rig, upstream, f"{store} {n}", OLD + KEPT, **env, **settings) for n in (1, 2)]

    state = rig.folder / "state"
    run = Soak(rig, await start_two("Redis", REDIS_URL=redis.url), await start_two("SQLite", ROTATOR_STATE_DIR=state))
    (staying, leaving), replicas = zip(run.on_redis, run.on_sqlite, strict=True), run.replicas
    fresh = [await run.gauges(server) for server in staying]
    async with asyncio.TaskGroup() as group:
        watched = [group.create_task(run.watch(server)) for server in replicas]
        troubles = [run.replace_keys(upstream), run.crash(redis), run.lock(state / "state.db")]
        troubles += [run.stop(server, watched) for server in leaving]
        events = [group.create_task(trouble) for trouble in troubles]
        group.create_task(run.greedy_caller())
        for index in range(CALLERS):
            group.create_task(run.caller(CLIENTS[index % len(CLIENTS)]))

    yield Figure("streams", run.counts["streams"], least=STREAMS * rig.seconds / SECONDS)
    for name in ("chats", "embeddings", "translated turns", "callers who left early", "streams cut after output"):
        yield Figure(name, run.counts[name], least=1)
    faults = [(await rig.get(server, "/stats"))["faults"] for server in (upstream, wires)]
    yield Figure("upstream faults before output", sum(faults), least=1)
    for name in ("wrong or crossed answers", "hangs", "failures"):
        yield Figure(name, run.counts[name], most=0)
    yield Figure("answers to the client with a limit", run.counts["granted"], least=GREEDY_RPD, most=GREEDY_RPD)
    yield Figure("refusals past that limit", run.counts["refused"], least=1)
    for task in events:
        for figure in task.result():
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
    for server, before in zip(staying, fresh, strict=True):
        rest = await run.gauges(server)
        yield Figure(f"{server.name} at rest: calls in flight or waiting", rest["in_flight"] + rest["waiting"], most=0)
        yield Figure(f"{server.name} at rest: tasks", rest["tasks"], most=before["tasks"] + 5)
