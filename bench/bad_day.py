"""How many answers are finished, and how soon they begin, when calls are refused, stall and are cut."""

import asyncio
import contextlib
import csv
import itertools
import math
import random
import time
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import aiohttp
import orjson

from bench import gateways
from bench.answers import CHAT_MODEL
from bench.faulty import words_for
from bench.results import Figure
from bench.rig import Rig, Server

REQUESTS, PER_SECOND = 1000, 8  # the trace is sped up or slowed to this mean rate, which LiteLLM can carry
BAD_DAY = {"503": 0.03, "429": 0.05, "stall": 0.03, "cut": 0.03}
COLUMNS = ("arrival_s", "input_tokens", "output_tokens")


class Arrival(NamedTuple):
    seconds: float
    prompt: int  # tokens
    answer: int


class Result(NamedTuple):
    first_text: float  # seconds; infinite if none came
    is_whole: bool
    is_wrong: bool  # it ended as a success, with other text than the model's


def arrivals(trace: Path | None) -> list[Arrival]:
    """The first requests of a trace or, with none, seeded ones of about a chat service's sizes."""
    if trace:
        with trace.open(encoding="utf-8-sig", newline="") as file:
            rows = [[float(row[name]) for name in COLUMNS] for row in itertools.islice(csv.DictReader(file), REQUESTS)]
    else:
        chance = random.Random(1)
        times = itertools.accumulate(chance.expovariate(1) for _ in range(REQUESTS))
        rows = [[at, 1000 * chance.lognormvariate(0, 0.8), 150 * chance.lognormvariate(0, 0.7)] for at in times]
    began, scale = rows[0][0], len(rows) / PER_SECOND / (rows[-1][0] - rows[0][0])
    return [Arrival((at - began) * scale, int(prompt), max(int(answer), 1)) for at, prompt, answer in rows]


async def ask(rig: Rig, server: Server, seed: int, arrival: Arrival) -> Result:
    await asyncio.sleep(arrival.seconds)
    question = f"{seed} {arrival.answer} " + "the " * arrival.prompt
    body = {"model": server.prefix + CHAT_MODEL, "messages": [{"role": "user", "content": question}], "stream": True}
    began, first_text, text, has_finished = time.monotonic(), math.inf, "", False
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with rig.http.post(server.url + "/v1/chat/completions", json=body, headers=server.headers) as reply:
            async for line in reply.content:
                for choice in orjson.loads(line[5:]).get("choices", ()) if line.startswith(b"data: {") else ():
                    text += choice["delta"].get("content") or ""
                    has_finished = has_finished or choice.get("finish_reason") == "stop"
                if text:
                    first_text = min(first_text, time.monotonic() - began)
    is_right = text == "".join(words_for(question))
    return Result(first_text, has_finished and is_right, has_finished and not is_right)


async def day(rig: Rig, name: str, upstream: Server, server: Server) -> dict[str, Figure]:
    asked = arrivals(rig.trace)
    results = await asyncio.gather(*(ask(rig, server, seed, arrival) for seed, arrival in enumerate(asked)))
    waits = [result.first_text for result in results if result.first_text < math.inf]
    calls = sum((await rig.get(upstream, "/stats")).values())
    return {
        "whole": Figure(f"{name}: whole", 100 * sum(result.is_whole for result in results) / len(asked), "%"),
        "wrong": Figure(f"{name}: wrong", sum(result.is_wrong for result in results), "answers"),
        "median": Figure(f"{name}: first text, median", median(waits), "s"),
        "p99": Figure(f"{name}: first text, p99", quantiles(waits, n=100)[-1], "s"),
        "calls": Figure(f"{name}: calls", calls / len(asked), "an answer"),
    }


async def replay(rig: Rig):
    """1,000 streams of a trace (--trace); 3% of calls get a 503, 5% a 429, 3% stall for 30 s and 3% are cut"""
    bad, good, peers = [await rig.upstream("bench.faulty", shares=shares) for shares in (BAD_DAY, {}, BAD_DAY)]
    days = [day(rig, "rotator", bad, await gateways.ours(rig, bad))]
    days.append(day(rig, "rotator, no faults", good, await gateways.ours(rig, good)))
    with rig.trying_a_peer():
        days.append(day(rig, "LiteLLM", peers, await gateways.litellm(rig, peers, num_retries=3)))
    on_bad_day, on_good_day, *others = await asyncio.gather(*days)  # ours use a few percent of the core
    on_bad_day["whole"].least, on_bad_day["wrong"].most = 99.5, 0
    on_bad_day["p99"].most, on_bad_day["calls"].most, on_good_day["calls"].most = 5, 1.3, 1.02
    for figures in (on_bad_day, on_good_day, *others):
        for figure in figures.values():
            yield figure
