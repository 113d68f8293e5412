"""Scenarios about size: large requests, many open streams, and the process itself."""

import asyncio
import secrets
import time
from collections.abc import Callable
from copy import copy
from functools import partial
from statistics import median

from bench import answers, calls, gateways
from bench.gateways import OURS, ours
from bench.results import Figure
from bench.rig import Rig, Server

LINE = 'A line of a long document, with "quotes", an accent (é) and a break.\n'
LINEAR = 15  # for ten times the size: linear growth gives 10, quadratic 100


def many_vectors(server: Server, scale: int) -> tuple[str, bytes, Callable]:
    mark = secrets.token_hex(4)
    texts = [f"{mark} passage {index}" for index in range(2048 * scale)]
    body = {"model": answers.EMBED_MODEL, "input": texts, "encoding_format": "float"}
    return "embeddings", calls.encode(server, body), partial(calls.check_vectors, body=body)


def long_prompt(server: Server, scale: int) -> tuple[str, bytes, Callable]:
    prompt = secrets.token_hex(4) + LINE * (10**7 * scale // len(LINE.encode()))
    check = partial(calls.check_chat, expected="".join(answers.words(prompt, 20)))
    return "chat/completions", calls.encode(server, calls.chat_body(prompt)), check


LARGE = [  # name, request, whether the upstream answers only floats
    ("2,048 x 1,536 floats from base64", many_vectors, False),
    ("2,048 x 1,536 floats from floats", many_vectors, True),
    ("a 10 MB prompt", long_prompt, False),
]
ROOMY = {"MOCK_EMBED_BATCH": 2048, "ROTATOR_MAX_BODY_MB": 128}


def middle(name: str, samples: list[float], unit: str, most: float | None = None) -> Figure:
    return Figure(name, median(samples), unit, most=most, samples=samples)


async def ping(rig: Rig, server: Server) -> float:
    """Milliseconds for a small request that nginx answers."""
    data, began = calls.encode(server, calls.chat_body("ping")), time.monotonic()
    calls.check_chat(await calls.post(rig, server, "chat/completions", data), answers.FIXED)
    return (time.monotonic() - began) * 1000


async def slowest_ping(rig: Rig, server: Server, during: asyncio.Future) -> float:
    slowest = 0.0
    while not during.done():
        slowest = max(slowest, await ping(rig, server))
        await asyncio.sleep(0.002)
    return slowest


async def stalls(rig: Rig):
    """The slowest small request while a large one passes"""
    nginx = await rig.nginx()  # small requests have their own upstream, which the large one cannot delay
    instant = {"INSTANT_API_BASE": nginx.url + "/v1", "INSTANT_API_KEY": "sk-instant-key-00000"}
    for name, build, floats_only in LARGE:
        server = await ours(rig, await rig.upstream(floats_only=floats_only), **instant, **ROOMY)
        small = copy(server)
        small.prefix = "instant/"
        await ping(rig, small)
        slowest = []
        for _ in range(rig.rounds):
            path, data, check = build(server, 1)
            large = asyncio.create_task(calls.post(rig, server, path, data))
            slowest.append(await slowest_ping(rig, small, large))
            check(await large)
        yield middle(f"during {name}", slowest, "ms", most=50)
    quiet = [await slowest_ping(rig, small, asyncio.create_task(asyncio.sleep(0.3))) for _ in range(rig.rounds)]
    yield middle("during nothing (the machine's noise)", quiet, "ms")


async def linear(rig: Rig):
    """Time and memory for a large request, and for one ten times its size"""
    for name, build, floats_only in LARGE:
        upstream = await rig.upstream(floats_only=floats_only)
        seconds, memory = {1: [], 10: []}, {1: [], 10: []}
        for scale in (1, 10) * min(rig.rounds, 3):
            server = await ours(rig, upstream, **ROOMY)  # a new process, because its peak is what is read
            await calls.chat(rig, server, "warm up")
            await calls.embed(rig, server, ["warm up"])
            path, data, check = build(server, scale)
            idle, began = server.memory(), time.monotonic()
            pieces = await calls.post(rig, server, path, data)
            seconds[scale].append(time.monotonic() - began)
            memory[scale].append(server.memory(peak=True) - idle)
            server.kill()
            check(pieces)
        for what, unit, runs in (("time", "s", seconds), ("added memory", "MB", memory)):
            yield middle(f"{name}: {what}", runs[1], unit)
            yield Figure(f"{name}: {what} at 10x", median(runs[10]) / median(runs[1]), "times", most=LINEAR)


async def open_streams(rig: Rig):
    """5,000 streams open at once"""
    upstream = await rig.upstream(stepped=True)
    server = await ours(rig, upstream)
    streams = [calls.stream(rig, server, f"{index} {LINE * 14}", 10) for index in range(5000)]
    # The upstream holds every stream after its first word, so these are all open together.
    yield Figure("open at once", calls.successes(await calls.crowd(100, anext, streams)), least=5000)

    async def finish(words) -> None:
        if len([word async for word in words]) != 9:
            raise calls.Wrong("the stream had already ended")

    rest = asyncio.create_task(calls.crowd(5000, finish, streams))
    for _ in range(9):
        await rig.get(upstream, "/step")
        await asyncio.sleep(0.5)
    yield Figure("finished with the right answer", calls.successes(await rest), least=5000)
    yield Figure("peak memory", server.memory(peak=True), "MB", most=400)


async def start(rig: Rig):
    """From launch to the first answer, and memory then"""
    nginx, seconds, memory = await rig.nginx(), {}, {}

    async def measure(launch):
        server = await launch(rig, nginx)
        await ping(rig, server)
        seconds.setdefault(server.name, []).append(time.monotonic() - server.started)
        memory.setdefault(server.name, []).append(server.memory())
        server.kill()

    for _ in range(min(rig.rounds, 3)):
        await measure(ours)
        for peer in (gateways.bare, gateways.portkey, gateways.litellm):
            with rig.trying_a_peer():
                await measure(peer)
    for name in seconds:
        yield middle(f"{name}: start", seconds[name], "s", most=1.5 if name == OURS else None)
        yield middle(f"{name}: memory", memory[name], "MB", most=100 if name == OURS else None)
