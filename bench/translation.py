"""What it costs to translate a coding agent's turn, for each client's dialect on each provider's wire."""

import itertools
import secrets
import time
from dataclasses import dataclass, field, replace
from statistics import median

import aiohttp
import orjson

from bench import agent_turn, gateways
from bench.agent_turn import DIALECTS
from bench.calls import Broken, Failed, Wrong
from bench.results import Figure
from bench.rig import Rig, Server
from bench.wrk import settle

CROSSINGS = list(itertools.permutations(DIALECTS, 2))  # a client's dialect, and a provider's wire
WARM_UP_TURNS = 3
SHARE = 0.2  # of the rig's seconds, for each pair in each round


@dataclass
class Pair:
    """One client's dialect on one provider's wire, through one gateway."""

    server: Server
    client: str
    wire: str
    model: str = ""  # if the gateway has no alias with the wire's name
    headers: dict[str, str] = field(default_factory=dict)
    costs: list[float] = field(default_factory=list)  # each round's CPU for one turn, in ms

    @property
    def name(self) -> str:
        return f"{self.server.name}, {self.client} on {self.wire}"


async def take_turn(rig: Rig, pair: Pair, mark: str, expected: list[str]) -> None:
    dialect, model = DIALECTS[pair.client], pair.model or pair.wire
    data = orjson.dumps(dialect.request(model, agent_turn.task(mark)))
    url = pair.server.url + dialect.path.format(model=model)
    async with rig.http.post(url, data=data, headers=pair.server.headers | pair.headers) as reply:
        stream = await reply.read()
    if reply.status != 200:
        raise Failed(reply.status, stream)
    said = ""
    for event in (orjson.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")):
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            raise Broken(event) if said else Failed(200, event)
        said += dialect.text(event)
    if said != "".join(expected) or dialect.ending not in stream:
        raise Wrong(f"{pair.name} ended with {stream[-300:]!r}")


async def new_turn(rig: Rig, pair: Pair) -> None:
    await take_turn(rig, pair, secrets.token_hex(4), agent_turn.ANSWER)


async def warm_up(rig: Rig, upstream: Server, pair: Pair) -> None:
    """Also makes sure of the wire: a turn that was relayed after all would look cheap."""
    before = (await rig.get(upstream, "/stats"))["wires"].get(pair.wire, 0)
    for _ in range(WARM_UP_TURNS):
        await new_turn(rig, pair)
    if (await rig.get(upstream, "/stats"))["wires"].get(pair.wire, 0) != before + WARM_UP_TURNS:
        raise Wrong(f"{pair.name} did not make one call a turn on that wire")
    await settle(pair.server)


async def time_round(rig: Rig, pair: Pair) -> None:
    """One turn at a time, as an agent sends them."""
    cpu, turns, end = pair.server.cpu(), 0, time.monotonic() + rig.seconds * SHARE
    while not turns or time.monotonic() < end:
        await new_turn(rig, pair)
        turns += 1
    await settle(pair.server)
    pair.costs.append((pair.server.cpu() - cpu) / turns * 1000)


def cost(pair: Pair) -> Figure:
    return Figure(f"{pair.name}: CPU for each turn", median(pair.costs), "ms")


def times(one: Pair, other: Pair) -> float:
    """The median of each round's ratio, so that a drift in the machine's speed cancels."""
    return median(a / b for a, b in zip(one.costs, other.costs, strict=True))


def peak_memory(server: Server, most: float | None = None) -> Figure:
    return Figure(f"{server.name}: peak memory", server.memory(peak=True), "MB", most=most)


async def first_turn(rig: Rig, upstream: Server, client: str, wire: str) -> float:
    """Seconds for the first request of a new process, sent as soon as it listens."""
    server = await gateways.ours(rig, upstream, **gateways.on_every_wire(upstream))
    began = time.monotonic()
    await new_turn(rig, Pair(server, client, wire))
    took = time.monotonic() - began
    server.kill()
    return took


async def our_pairs(rig: Rig, upstream: Server, crossings: list[tuple[str, str]]) -> dict[tuple[str, str], Pair]:
    server = await gateways.ours(rig, upstream, **gateways.on_every_wire(upstream))
    pairs = {crossing: Pair(server, *crossing) for crossing in crossings}
    for pair in pairs.values():
        await warm_up(rig, upstream, pair)
    return pairs


async def served(rig: Rig, upstream: Server, pairs: list[Pair]) -> list[Pair]:
    """Those of a peer's pairs that give the right answer. The others are named, and not timed."""
    right = []
    for pair in pairs:
        try:
            await warm_up(rig, upstream, pair)
            right.append(pair)
        except (Broken, Failed, Wrong, LookupError, aiohttp.ClientError) as problem:
            print(f"  {pair.name} is not served: {problem!r:.160}", flush=True)
    return right


async def race(rig: Rig, pairs: list[Pair]) -> None:
    for turn in range(rig.rounds):
        for pair in reversed(pairs) if turn % 2 else pairs:
            await time_round(rig, pair)


async def translation(rig: Rig):
    """A 120 KB agent turn answered by 200 chunks: translated against relayed"""
    upstream = await rig.upstream(agent=True, burst=True)
    firsts = [await first_turn(rig, upstream, client, wire) for client, wire in CROSSINGS]
    yield Figure("first translated turn, the slowest pair", max(firsts), "s", most=0.3, samples=firsts)

    pairs = await our_pairs(rig, upstream, list(itertools.product(DIALECTS, repeat=2)))
    await race(rig, list(pairs.values()))
    for pair in pairs.values():
        yield cost(pair)
    for client, wire in CROSSINGS:
        ratio = times(pairs[client, wire], pairs[client, client])
        yield Figure(f"{client} on {wire} / {client} relayed", ratio, "times", most=3)
    yield peak_memory(pairs[CROSSINGS[0]].server, most=100)


async def against_peers(rig: Rig):
    """The same translated turn through LiteLLM and Portkey, on each crossing that they serve"""
    upstream = await rig.upstream(agent=True, burst=True)
    ours = await our_pairs(rig, upstream, CROSSINGS)
    for start, route in (gateways.litellm, gateways.litellm_route), (gateways.portkey, gateways.portkey_route):
        theirs = []
        with rig.trying_a_peer():
            peer = await start(rig, upstream)
            asked = [Pair(peer, client, wire, *route(wire, upstream)) for client, wire in CROSSINGS]
            theirs = await served(rig, upstream, asked)
            yield Figure(f"{peer.name}: crossings served", len(theirs), f"of {len(CROSSINGS)}")
            if not theirs:
                raise RuntimeError(f"{peer.name} served no crossing")
        if not theirs:
            continue
        rivals = [(pair, replace(ours[pair.client, pair.wire], costs=[])) for pair in theirs]
        await race(rig, list(itertools.chain(*rivals)))
        ratios = [times(*rival) for rival in rivals]
        for pair, ratio in zip(theirs, ratios, strict=True):
            yield cost(pair)
            yield Figure(f"{pair.name} / {gateways.OURS}", ratio, "times")
        yield Figure(f"{peer.name} / {gateways.OURS}, the median crossing", median(ratios), "times", samples=ratios)
        yield peak_memory(peer)
        peer.kill()
    yield peak_memory(ours[CROSSINGS[0]].server)
