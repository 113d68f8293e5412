"""Scenarios that measure a rate with wrk."""

import asyncio
import time
from base64 import b64encode
from functools import partial
from statistics import median

from bench import answers, calls, gateways
from bench.gateways import OURS, ours
from bench.results import Figure
from bench.rig import CORES, Rig, Server
from bench.wrk import Tally, Work, drive, race

PROMPT = ("@@ " + "Summarise the following notes in one short paragraph. " * 20)[:1010]  # 1 KB as sent
MIN_SHARE = 60  # percent of the bare relay's rate
CHAT = Work(calls.chat_body(PROMPT), answers.FIXED)
# Far above any rate reached: the cost of keeping limits is measured, not the limits.
LIMITS = {"MOCK_RPM": 10**6, "MOCK_TPM": 10**9, "MOCK_RPD": 10**8}


def table(tallies: list[Tally], **how) -> list[Figure]:
    return [figure for tally in tallies for figure in tally.figures(**how)]


def times(one: Tally, other: Tally, least: float | None = None, unit: str = "times", scale=1) -> Figure:
    """The median of each round's ratio, so that a drift in the machine's speed cancels."""
    ratios = [a / b * scale for a, b in zip(one.rates, other.rates, strict=True)]
    return Figure(f"{one.name} / {other.name}", median(ratios), unit, least, samples=ratios)


share = partial(times, unit="%", scale=100)


async def working_peers(rig: Rig, upstream: Server, work: Work, *starts) -> list[Server]:
    """The peers that start and give right answers."""
    peers = []
    for start in starts:
        with rig.trying_a_peer():
            peer = await start(rig, upstream)
            if not (await drive(peer, work, 0.5))[0]:
                raise RuntimeError(f"{peer.name} gave no right answer")
            peers.append(peer)
    return peers


def against(us: Tally, peers: list[Tally], least: dict[str, float]) -> list[Figure]:
    return [times(us, peer, least.get(peer.name)) for peer in peers]


async def chat(rig: Rig):
    """Chat, not streamed, against the bare relay, LiteLLM and Portkey"""
    nginx = await rig.nginx()
    peers = await working_peers(rig, nginx, CHAT, gateways.litellm, gateways.portkey)
    peers += [gateways.without_rotation(peer, nginx) for peer in peers if peer.name == "Portkey"]
    us, bare, *others = tallies = await race(
        rig, [await ours(rig, nginx), await gateways.bare(rig, nginx), *peers], CHAT
    )
    for figure in (*table(tallies), share(us, bare, MIN_SHARE), *against(us, others, {"Portkey": 4, "LiteLLM": 40})):
        yield figure


async def compiled(rig: Rig):
    """Chat, not streamed, against the bare relay and the compiled gateways"""
    nginx = await rig.nginx()
    peers = await working_peers(rig, nginx, CHAT, gateways.ferro, gateways.smg)
    us, bare, *others = tallies = await race(
        rig, [await ours(rig, nginx), await gateways.bare(rig, nginx), *peers], CHAT
    )
    for figure in (*table(tallies), share(us, bare, MIN_SHARE), *against(us, others, {})):
        yield figure


async def redis(rig: Rig):
    """Chat with Redis, and with Redis and declared limits"""
    nginx, store, limits_store = await rig.nginx(), await rig.redis(), await rig.redis()
    servers = [
        await ours(rig, nginx),
        await ours(rig, nginx, f"{OURS}, Redis", REDIS_URL=store.url),
        await ours(rig, nginx, f"{OURS}, Redis and limits", REDIS_URL=limits_store.url, **LIMITS),
    ]
    alone, shared, limited = tallies = await race(rig, servers, CHAT)
    for figure in (*table(tallies), share(shared, alone, 95), share(limited, alone, 65)):
        yield figure
    cpu = limits_store.cpu()
    right, _, _ = await drive(servers[2], CHAT, 3 * rig.seconds)
    each = (limits_store.cpu() - cpu) / right
    yield Figure("Redis CPU for each request, with limits", each * 1e6, "us")
    yield Figure("requests that fill one Redis core", 1 / each, "requests/s")
    yield Figure("replicas at full rate that fill one Redis core", 1 / each / limited.rate)
    # A replica that had given up on Redis would look fast.
    health = [(await rig.get(server, "/health"))["status"] for server in servers[1:]]
    yield Figure("replicas still using Redis", health.count("ok"), least=2)


async def streams(rig: Rig):
    """Streams of 200 chunks against a bare byte relay: at full speed, then a chunk at a time"""
    upstream = await rig.upstream(burst=True)
    work = Work(calls.chat_body(PROMPT, 200, stream=True), f'"{answers.WORD}"', 200, "data: [DONE]")
    us, bare = tallies = await race(rig, [await s(rig, upstream) for s in (ours, gateways.bare)], work)
    for figure in (*table(tallies, unit="chunks/s", each=200), share(us, bare, MIN_SHARE)):
        yield figure
    for start in (ours, gateways.bare):
        # The upstream sends a chunk only when the last has arrived, so one held back stops the stream.
        upstream = await rig.upstream(stepped=True)
        server = await start(rig, upstream)
        words, delays = calls.stream(rig, server, "a chunk at a time", 200), []
        cpu, asked = server.cpu(), time.monotonic()
        try:
            async with asyncio.timeout(20):
                async for _ in words:
                    delays.append((time.monotonic() - asked) * 1000)
                    await asyncio.sleep(0.005)
                    asked = time.monotonic()
                    await rig.get(upstream, "/step")
        except TimeoutError:
            print(f"  {server.name} held a chunk back")
        yield Figure(f"{server.name}, paced: chunks forwarded before the next", len(delays), least=200)
        yield Figure(f"{server.name}, paced: from asking for a chunk to having it", median(delays), "ms")
        yield Figure(f"{server.name}, paced: CPU for each chunk", (server.cpu() - cpu) / len(delays) * 1e6, "us")


async def keys(rig: Rig):
    """10,000 keys, half of them cooling, against 4 keys"""
    nginx = await rig.nginx()
    pool = [f"sk-{'spent' if index % 2 else 'fresh'}-key-{index:05}" for index in range(10_000)]
    servers = [
        await ours(rig, nginx, f"{OURS}, 10,000 keys", pool),
        await ours(rig, nginx, f"{OURS}, 4 keys"),
    ]
    refusals = nginx.folder / "refused.log"
    for _ in range(30):  # a key cools by being refused; short prompts have no affinity, so they visit all
        await drive(servers[0], Work(calls.chat_body("@@"), answers.FIXED), 1)
        if (cooling := len(set(refusals.read_text().splitlines()))) == 5000:
            break
    yield Figure("keys cooling", cooling, least=5000)
    many, few = tallies = await race(rig, servers, CHAT)
    for figure in (*table(tallies), share(many, few, 85)):
        yield figure
    yield Figure("refused upstream calls", len(refusals.read_text().splitlines()))


async def embeddings(rig: Rig):
    """Distinct single texts, 1,536 wide, as base64, from 200 callers, against LiteLLM"""
    upstream = await rig.upstream()
    body = {"model": answers.EMBED_MODEL, "input": "@@ is a line to embed", "encoding_format": "base64"}
    needle = b64encode(answers.COMMON[answers.OWN :]).decode() + '"'
    work = Work(body, needle, path="/v1/embeddings", connections=200)
    peers = await working_peers(rig, upstream, work, gateways.litellm)
    us, *others = tallies = await race(rig, [await ours(rig, upstream), *peers], work)
    for figure in (*table(tallies, unit="texts/s"), *against(us, others, {"LiteLLM": 40})):
        yield figure


async def translated(rig: Rig):
    """Chat through the litellm transport, to an upstream that speaks Anthropic's wire"""
    nginx = await rig.nginx()
    env = {"ANTHROPIC_WIRE": "litellm", "ANTHROPIC_API_BASE": nginx.url, "ANTHROPIC_API_KEY": gateways.KEYS[0]}
    server = await ours(rig, nginx, **env)
    server.prefix = "anthropic/"
    work = Work(calls.chat_body(PROMPT, model="claude-haiku-4-5"), answers.FIXED)
    await calls.post(rig, server, "chat/completions", calls.encode(server, work.body))
    yield Figure("start to first answer", time.monotonic() - server.started, "s")
    for figure in table(await race(rig, [server], work)):
        yield figure
    yield Figure("memory", server.memory(), "MB")


async def workers(rig: Rig):
    """Two workers against one, on two cores. With only two cores, wrk and nginx share one of them"""
    nginx, store = await rig.nginx(), await rig.redis()
    servers = [
        await ours(rig, nginx, f"{OURS}, 2 workers", workers=2, cores=CORES[-2:], REDIS_URL=store.url),
        await ours(rig, nginx, f"{OURS}, 1 worker", REDIS_URL=store.url),
    ]
    two, one = tallies = await race(rig, servers, CHAT)
    for figure in (*table(tallies), times(two, one)):
        yield figure
