"""How much of an undeclared quota is used, and at what cost in refused calls."""

import asyncio
import contextlib
import itertools
import random
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from bench import calls, gateways
from bench.limited import TOLD, Row
from bench.results import Figure
from bench.rig import CORES, Rig, Server
from tests.pool.saturation import CASES, MAX_REFUSALS, MIN_YIELD

SECONDS, CALLERS = 150, 16  # for each limiter; all of them run at once
KEYS = [f"sk-limited-key-{index:05}" for index in range(10)]
LIMITERS = [
    "5 a second, no burst",
    "bucket of 10, 1 a second",
    "20 in a sliding minute",
    "20 in a sliding minute, refusals count",
    "30 in a fixed minute",
    "4 at once, calls of 2 s",
    "tokens in a bucket, 100 to 5,000",
]


@dataclass
class Setup:
    """Gateways in front of one provider. Callers are dealt out among them."""

    name: str
    upstream: Server
    servers: list[Server]
    rows: list[Row]


async def limited(rig: Rig, keys: list[str], accounts: int) -> Server:
    return await rig.upstream("bench.limited", keys=keys, accounts=accounts, seconds=SECONDS)


async def caller(rig: Rig, server: Server, row: Row) -> None:
    """Asks again as soon as it is answered, and about a second after it is turned away."""
    bodies = [calls.chat_body("the " * size, model=row.model) for size in CASES[row.limiter].sizes]
    while True:
        try:
            await calls.post(rig, server, "chat/completions", calls.encode(server, random.choice(bodies)))
        except (calls.Failed, TimeoutError):
            await asyncio.sleep(random.uniform(0.5, 1.5))


async def saturate(rig: Rig, setup: Setup) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
            for row in setup.rows:
                for server in itertools.islice(itertools.cycle(setup.servers), CALLERS):
                    group.create_task(caller(rig, server, row))
                await asyncio.sleep(0.1)  # or the opening bursts would queue behind one another
            limit.reschedule(asyncio.get_running_loop().time() + SECONDS)
    for server in setup.servers:
        server.kill()


async def figures(rig: Rig, setup: Setup, *, targets: bool) -> list[Figure]:
    least, most = (100 * MIN_YIELD, 100 * MAX_REFUSALS) if targets else (None, None)
    yields, refusals = [], []
    for row in setup.rows:
        stats, name = await rig.get(setup.upstream, f"/stats/{row.model}"), f"{setup.name}; {row.limiter}; {row.told}"
        yields.append(Figure(f"{name}: yield", 100 * stats["used"], "%", least=least))
        refusals.append(Figure(f"{name}: refusals", 100 * stats["refusals"], "for 100", most=most))
    return [
        *itertools.chain(*zip(yields, refusals, strict=True)),
        Figure(f"{setup.name}: median yield", median(figure.value for figure in yields), "%"),
        Figure(f"{setup.name}: median refusals", median(figure.value for figure in refusals), "for 100"),
    ]


async def ours(rig: Rig, name: str, told: list[str], keys=3, accounts=3, replicas=1, **env: object) -> Setup:
    upstream = await limited(rig, KEYS[:keys], accounts)
    servers = [await gateways.ours(rig, upstream, keys=KEYS[:keys], cores=CORES, **env) for _ in range(replicas)]
    return Setup(name, upstream, servers, [Row(*row) for row in itertools.product(LIMITERS, told)])


async def yields(rig: Rig):
    """Saturating callers against each kind of limiter for 150 s; refusals count after the first minute"""
    redis, told = await rig.redis(), list(TOLD)
    setups = {
        "3 keys": {"told": told},
        "10 keys, 1 account": {"told": told[:2], "keys": 10, "accounts": 1},
        "3 replicas on Redis": {"told": told[1:2], "replicas": 3, "REDIS_URL": redis.url},
        "2 on one SQLite": {"told": told[1:2], "replicas": 2, "ROTATOR_STATE_DIR": rig.folder / "state"},
    }
    for name, options in setups.items():
        setup = await ours(rig, name, **options)
        await saturate(rig, setup)
        for figure in await figures(rig, setup, targets=True):
            yield figure


async def against_peers(rig: Rig):
    """The same limiters, on 4 keys and with Retry-After, through LiteLLM and Portkey; each retries twice"""
    rows = [Row(limiter, "Retry-After") for limiter in LIMITERS]
    starts = {
        gateways.OURS: lambda upstream: gateways.ours(rig, upstream),
        "LiteLLM": lambda upstream: gateways.litellm(rig, upstream, [row.model for row in rows]),
        "Portkey": lambda upstream: gateways.portkey(rig, upstream, retry={"attempts": 2}),
    }
    for name, start in starts.items():
        upstream = await limited(rig, gateways.KEYS, len(gateways.KEYS))
        with contextlib.nullcontext() if name == gateways.OURS else rig.trying_a_peer():
            setup = Setup(name, upstream, [await start(upstream)], rows)
            await saturate(rig, setup)
            for figure in await figures(rig, setup, targets=False):
                yield figure
