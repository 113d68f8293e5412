"""What it costs to translate a coding agent's turn, for each client's dialect on each provider's wire."""

import itertools
import secrets
import time
from dataclasses import dataclass, field
from statistics import median

import orjson

from bench import agent_turn, gateways
from bench.agent_turn import DIALECTS
from bench.calls import Broken, Failed, Wrong
from bench.results import Figure
from bench.rig import Rig, Server
from bench.wrk import settle

CROSSINGS = list(itertools.permutations(DIALECTS, 2))  # a client's dialect, and a provider's wire
# The crossings on which each peer gives the right answer.
LITELLM_CROSSINGS = CROSSINGS
PORTKEY_CROSSINGS = [c for c in CROSSINGS if c[1] != "Responses"]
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


def times(name: str, one: Pair, other: Pair, most: float | None = None) -> Figure:
    """The median of each round's ratio, so that a drift in the machine's speed cancels."""
    return Figure(name, median(a / b for a, b in zip(one.costs, other.costs, strict=True)), "times", most=most)


async def first_turn(rig: Rig, upstream: Server, client: str, wire: str) -> float:
    """Seconds for the first request of a new process, sent as soon as it listens."""
    server = await gateways.ours(rig, upstream, **gateways.on_every_wire(upstream))
    began = time.monotonic()
    await new_turn(rig, Pair(server, client, wire))
    took = time.monotonic() - began
    server.kill()
    return took


async def start_peers(rig: Rig, upstream: Server) -> list[Pair]:
    litellm, portkey = await gateways.litellm(rig, upstream), await gateways.portkey(rig, upstream)
    return [Pair(litellm, client, wire) for client, wire in LITELLM_CROSSINGS] + [
        Pair(portkey, client, wire, gateways.WIRE_MODELS[wire], gateways.portkey_config(wire, upstream))
        for client, wire in PORTKEY_CROSSINGS
    ]


async def translation(rig: Rig):
    """A 120 KB agent turn answered by 200 chunks: translated against relayed, and against the peers"""
    upstream = await rig.upstream(agent=True, burst=True)
    firsts = [await first_turn(rig, upstream, client, wire) for client, wire in CROSSINGS]
    yield Figure("first translated turn, the slowest pair", max(firsts), "s", most=0.3, samples=firsts)

    server = await gateways.ours(rig, upstream, **gateways.on_every_wire(upstream))
    ours = {(client, wire): Pair(server, client, wire) for client in DIALECTS for wire in DIALECTS}
    peers = await start_peers(rig, upstream)
    everyone = [*ours.values(), *peers]
    for pair in everyone:
        await warm_up(rig, upstream, pair)
    for _ in range(rig.rounds):
        for pair in everyone:
            await time_round(rig, pair)
        everyone.reverse()

    for pair in (*ours.values(), *peers):
        yield cost(pair)
    for client, wire in CROSSINGS:
        yield times(f"{client} on {wire} / {client} relayed", ours[client, wire], ours[client, client], most=3)
    for peer in peers:
        yield times(f"{peer.name} / {server.name}", peer, ours[peer.client, peer.wire])
    yield Figure(f"{server.name}: peak memory", server.memory(peak=True), "MB", most=100)
    for peer in dict.fromkeys(pair.server for pair in peers):
        yield Figure(f"{peer.name}: peak memory", peer.memory(peak=True), "MB")
