"""Scenarios that count upstream calls: using a whole quota, and coalescing embeddings."""

import random
import time
from statistics import median

from bench import answers, calls
from bench.gateways import bare, ours
from bench.results import Figure
from bench.rig import Rig


async def quota(rig: Rig):
    """16 callers want 120 answers from 4 keys that each allow an undeclared 5 calls in 2 s"""
    upstream = await rig.upstream(quota=(5, 2))
    server = await ours(rig, upstream)
    began = time.monotonic()
    outcomes = await calls.crowd(16, lambda index: calls.chat(rig, server, f"question {index}"), range(120))
    yield Figure("time (10 s is the least possible)", time.monotonic() - began, "s", most=16)
    yield Figure("answered", calls.successes(outcomes), least=120)
    yield Figure("refused upstream calls", (await rig.get(upstream, "/stats"))["refused"], most=48)


async def coalesce(rig: Rig):
    """200 callers embed single texts through a 50 ms upstream that takes 100 inputs a call"""
    upstream = await rig.upstream(delay=0.05, cap=100)
    server = await ours(rig, upstream, MOCK_EMBED_BATCH=100)
    outcomes = await calls.crowd(200, lambda index: calls.embed(rig, server, [f"text {index}"]), range(10_000))
    before = await rig.get(upstream, "/stats")
    yield Figure("10,000 texts: right vectors", calls.successes(outcomes), least=10_000)
    yield Figure("10,000 texts: upstream calls", before["calls"], most=400)

    pick = random.Random(0).choice
    texts = [f"mixed {index} " + "word " * pick(range(30)) for index in range(1000)]
    texts[333], texts[777] = f"{answers.BAD} one", f"{answers.BAD} two"

    def mixed(text: str):
        options = {"model": pick(["small", "large"]), "encoding_format": pick(["float", "base64"])}
        return calls.embed(rig, server, [text], dimensions=pick([256, 1536]), **options)

    outcomes = await calls.crowd(200, mixed, texts)
    after = await rig.get(upstream, "/stats")
    bad = [outcomes.pop(777), outcomes.pop(333)]
    rejected = sum(isinstance(outcome, calls.Failed) and outcome.args[0] == 400 for outcome in bad)
    charged = sum(outcome for outcome in outcomes + bad if isinstance(outcome, int))
    yield Figure("1,000 mixed texts: right vectors", calls.successes(outcomes), least=998)
    yield Figure("1,000 mixed texts: bad ones answered with 400", rejected, least=2)
    yield Figure("1,000 mixed texts: upstream calls", after["calls"] - before["calls"], most=100)
    gap = abs(charged - (after["billed"] - before["billed"]))
    yield Figure("1,000 mixed texts: gap between usage and the bill", gap, "tokens", most=0)

    relay = await bare(rig, upstream)
    took = {server: [], relay: [], upstream: []}
    for index in range(100):
        for target, samples in took.items():
            began = time.monotonic()
            await calls.embed(rig, target, [f"lone {index}"])
            samples.append((time.monotonic() - began) * 1000)
    yield Figure("a lone request: delay over the bare relay's", median(took[server]) - median(took[relay]), "ms")
    yield Figure("a lone request: the bare relay's added delay", median(took[relay]) - median(took[upstream]), "ms")
