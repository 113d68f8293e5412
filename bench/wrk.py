"""Drive gateways with wrk, in interleaved rounds, counting only right answers."""

import asyncio
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from bench.gateways import OURS
from bench.results import Figure
from bench.rig import ROOT, Rig, Server, until


@dataclass
class Work:
    """A request, with @@ where its serial number goes. A right answer holds `needle` so many `times`."""

    body: dict
    needle: str
    times: int = 1
    ending: str = "}"
    path: str = "/v1/chat/completions"
    connections: int = 32


@dataclass
class Tally:
    name: str
    rates: list[float] = field(default_factory=list)
    right: int = 0
    wrong: int = 0
    seconds: float = 0
    cpu: float = 0

    @property
    def rate(self) -> float:
        return median(self.rates)

    def figures(self, unit: str = "requests/s", each: int = 1) -> Iterator[Figure]:
        yield Figure(self.name, self.rate * each, unit, samples=[rate * each for rate in self.rates])
        yield Figure(f"{self.name}: CPU for each request", self.cpu / self.right * 1e6, "us")
        # Well under 100%, something else set the rate: the load generator, or other work on the machine.
        yield Figure(f"{self.name}: busy", self.cpu / self.seconds * 100, "% of a core")
        if self.wrong:
            yield Figure(f"{self.name}: wrong answers", self.wrong, most=0 if OURS in self.name else None)


async def drive(server: Server, work: Work, seconds: float) -> tuple[int, int, float]:
    """Right answers, wrong answers, and the seconds they took."""
    body = json.dumps(work.body | {"model": server.prefix + work.body["model"]})
    body = body.replace("@@", secrets.token_hex(4) + "@@")
    command = ["wrk", "-t1", f"-c{work.connections}", f"-d{seconds + 90:.0f}", "-s", ROOT / "bench/count.lua"]
    command += [f"-H{name}: {value}" for name, value in server.headers.items()]
    command += [server.url + work.path, "--", seconds, body, work.needle, work.times, work.ending]
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=asyncio.subprocess.PIPE)
    try:
        output = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    if "counted" not in output:
        raise RuntimeError(f"{server.name} left requests unanswered:\n{output}")
    right, wrong, took = output.partition("counted")[2].split()
    return int(right), int(wrong), float(took)


async def settle(server: Server) -> None:
    """Let work that trails the answers end, so that it is not charged to the next contestant."""

    async def idle() -> bool:
        before = server.cpu()
        await asyncio.sleep(0.05)
        return server.cpu() - before < 0.005

    await until(idle, 10)


async def race(rig: Rig, servers: list[Server], work: Work) -> list[Tally]:
    for server in servers:
        await drive(server, work, server.warm_up)
        await settle(server)
    pairs = [(server, Tally(server.name)) for server in servers]
    for turn in range(rig.rounds):
        for server, tally in reversed(pairs) if turn % 2 else pairs:
            cpu = server.cpu()
            right, wrong, seconds = await drive(server, work, rig.seconds)
            if not right:
                raise RuntimeError(f"{server.name} gave no right answer")
            await settle(server)
            tally.rates.append(right / seconds)
            tally.right += right
            tally.wrong += wrong
            tally.seconds += seconds
            tally.cpu += server.cpu() - cpu
    return [tally for _, tally in pairs]
