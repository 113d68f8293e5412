"""What it costs to translate a coding agent's turn, for each client's dialect on each provider's wire."""

import itertools
import secrets
import time
from dataclasses import dataclass, field
from statistics import median

import orjson

from bench import agent_turn, answers, gateways
from bench.agent_turn import DIALECTS
from bench.calls import Failed, Wrong
from bench.results import Figure
from bench.rig import Rig, Server
from bench.wrk import settle

# Real names, so that the cost of looking up a model's limits and prices is counted.
MODELS = {
    "chat": f"mock/{answers.CHAT_MODEL}",
    "Responses": f"openai/{answers.CHAT_MODEL}",
    "Messages": "anthropic/claude-haiku-4-5",
    "Gemini": "gemini/gemini-2.5-flash",
}
WARM_UP_TURNS = 3
# A round gives each pair this share of the rig's seconds: there are seventeen of them.
SHARE = 0.2


@dataclass
class Pair:
    """One client's dialect on one provider's wire, through one gateway."""

    server: Server
    client: str
    wire: str
    model: str
    costs: list[float] = field(default_factory=list)  # each round's CPU for one turn, in ms

    @property
    def name(self) -> str:
        return f"{self.server.name}, {self.client} on {self.wire}"


async def start_proxy(rig: Rig, upstream: Server) -> Server:
    """With one provider for each wire, which speaks no other."""
    env = {
        "OPENAI_WIRE": "responses",
        "OPENAI_API_BASE": upstream.url + "/v1",
        "ANTHROPIC_API_BASE": upstream.url + "/v1",
        "GEMINI_WIRE": "gemini",
        "GEMINI_API_BASE": upstream.url + "/v1beta",
    }
    env |= {f"{name}_API_KEYS": ",".join(gateways.KEYS) for name in ("OPENAI", "ANTHROPIC", "GEMINI")}
    return await gateways.ours(rig, upstream, **env)


async def take_turn(rig: Rig, pair: Pair) -> float:
    """Checks the answer, and returns the seconds until its last byte."""
    dialect = DIALECTS[pair.client]
    data = orjson.dumps(dialect.request(pair.model, f"{secrets.token_hex(4)} {agent_turn.TASK}"))
    url = pair.server.url + dialect.path.format(model=pair.model)
    began = time.monotonic()
    async with rig.http.post(url, data=data, headers=pair.server.headers) as reply:
        stream = await reply.read()
    took = time.monotonic() - began
    if reply.status != 200:
        raise Failed(reply.status, stream)
    events = [orjson.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    if "".join(map(dialect.text, events)) != agent_turn.ANSWER or dialect.ending not in stream:
        raise Wrong(f"{pair.name} ended with {stream[-300:]!r}")
    return took


async def warm_up(rig: Rig, upstream: Server, pair: Pair) -> None:
    """Also makes sure of the wire: a turn that was relayed after all would look cheap."""
    before = (await rig.get(upstream, "/stats"))["wires"].get(pair.wire, 0)
    for _ in range(WARM_UP_TURNS):
        await take_turn(rig, pair)
    if (await rig.get(upstream, "/stats"))["wires"].get(pair.wire, 0) != before + WARM_UP_TURNS:
        raise Wrong(f"{pair.name} did not make one call a turn on that wire")
    await settle(pair.server)


async def time_round(rig: Rig, pair: Pair) -> None:
    """One turn at a time, as an agent sends them."""
    cpu, turns, end = pair.server.cpu(), 0, time.monotonic() + rig.seconds * SHARE
    while not turns or time.monotonic() < end:
        await take_turn(rig, pair)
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
    server = await start_proxy(rig, upstream)
    took = await take_turn(rig, Pair(server, client, wire, MODELS[wire]))
    server.kill()
    return took


async def translation(rig: Rig):
    """A 120 KB agent turn answered by 200 chunks: translated against relayed, and against LiteLLM"""
    upstream = await rig.upstream(agent=True)
    crossings = list(itertools.permutations(DIALECTS, 2))
    firsts = [await first_turn(rig, upstream, client, wire) for client, wire in crossings]
    yield Figure("first translated turn, the slowest pair", max(firsts), "s", most=0.3, samples=firsts)

    server = await start_proxy(rig, upstream)
    pairs = {(client, wire): Pair(server, client, wire, MODELS[wire]) for client in DIALECTS for wire in DIALECTS}
    # LiteLLM sends Messages for an OpenAI model to the Responses route.
    peer = Pair(await gateways.litellm(rig, upstream), "Messages", "Responses", answers.CHAT_MODEL)
    everyone = [*pairs.values(), peer]
    for pair in everyone:
        await warm_up(rig, upstream, pair)
    for _ in range(rig.rounds):
        for pair in everyone:
            await time_round(rig, pair)
        everyone.reverse()

    for pair in (*pairs.values(), peer):
        yield cost(pair)
    for client, wire in crossings:
        yield times(f"{client} on {wire} / {client} relayed", pairs[client, wire], pairs[client, client], most=3)
    yield times(f"{peer.name} / {server.name}", peer, pairs[peer.client, peer.wire])
    yield Figure(f"{server.name}: peak memory", server.memory(peak=True), "MB", most=100)
    yield Figure(f"{peer.server.name}: peak memory", peer.server.memory(peak=True), "MB")
