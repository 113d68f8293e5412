"""Run the named scenarios and print each figure beside its target. `chart` draws the saved figures.

`quick` runs the main rates in a few minutes.
"""

import argparse
import asyncio
import os
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import uvloop

from bench import bad_day, cache, chart, gateways, rates, results, sizes, soak, thrift, translation, yields
from bench.results import Figure
from bench.rig import LOAD_CORE, Rig

SCENARIOS = {
    "chat": rates.chat,
    "compiled": rates.compiled,
    "redis": rates.redis,
    "streams": rates.streams,
    "keys": rates.keys,
    "embeddings": rates.embeddings,
    "translation": translation.translation,
    "translation-peers": translation.against_peers,
    "translated": rates.translated,
    "workers": rates.workers,
    "stalls": sizes.stalls,
    "linear": sizes.linear,
    "open": sizes.open_streams,
    "start": sizes.start,
    "quota": thrift.quota,
    "yields": yields.yields,
    "yields-peers": yields.against_peers,
    "bad-day": bad_day.replay,
    "coalesce": thrift.coalesce,
    "cache": cache.disk,
    "soak": soak.soak,
}
QUICK, QUICK_ROUNDS = ["compiled", "streams", "keys", "coalesce"], 15
ON_REQUEST = {"soak"}
WITH_PEERS = {"bad-day", "chat", "embeddings", "start", "translation-peers", "yields-peers"}
TOOLS = ["wrk", "nginx", "redis-server", "taskset", "unshare", "ip"]


async def run(names: list[str], rounds: int, seconds: float | None, trace: Path | None) -> int:
    # Cancelling unwinds the rig, which stops every server.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(stop, asyncio.current_task().cancel)
    missed = []
    for name in names:
        print(f"\n{name}: {SCENARIOS[name].__doc__.splitlines()[0]}", flush=True)
        began, figures = time.monotonic(), []
        async with Rig(rounds, seconds or (soak.SECONDS if name == "soak" else 0.5), trace) as rig:
            try:
                async with asyncio.timeout(900 + 10 * rounds * rig.seconds):
                    async for figure in SCENARIOS[name](rig):
                        figures.append(figure)
                        print(figure, flush=True)
            except Exception:
                print(traceback.format_exc(), *(server.tail() for server in rig.servers), sep="\n")
                figures.append(Figure("ran to the end", 0, least=1))
            figures += [Figure(f"{peer}: failed", 1) for peer in rig.failed_peers]
        results.save(name, figures, rounds, rig.seconds, gateways.versions(name in WITH_PEERS, name == "compiled"))
        missed += [f"{name}: {figure.name}" for figure in figures if figure.met is False]
        print(f"  took {time.monotonic() - began:.0f} s")
    print("\nMISSED\n  " + "\n  ".join(missed) if missed else "\nEvery target was met.")
    return 1 if missed else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*SCENARIOS, "quick", "chart"]))
    parser.add_argument("--rounds", type=int, help=f"rounds behind each median (31; {QUICK_ROUNDS} for `quick`)")
    parser.add_argument("--seconds", type=float, help="length of a timed run (0.5), or of the soak (600)")
    parser.add_argument("--trace", type=Path, help=f"for `bad-day`, a CSV with {', '.join(bad_day.COLUMNS)}")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.names == ["chart"]:
        return chart.draw()
    if args.names == ["quick"]:
        args.names, args.rounds = QUICK, args.rounds or QUICK_ROUNDS
    args.rounds = 31 if args.rounds is None else args.rounds
    names = args.names or [name for name in SCENARIOS if name not in ON_REQUEST]
    if unknown := set(names) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    if args.rounds < 1 or (args.seconds is not None and args.seconds <= 0):
        parser.error("--rounds and --seconds must be positive")
    os.environ["PATH"] += ":/usr/sbin:/sbin"  # where Debian keeps nginx and ip
    peers = WITH_PEERS.intersection(names)
    if absent := [tool for tool in TOOLS + (["node", "npm"] if peers else []) if not shutil.which(tool)]:
        parser.error(f"install these first: {', '.join(absent)}")
    if not args.isolated:
        if peers:
            gateways.install_peers()
        if "compiled" in names:
            gateways.install_compiled_peers()
        # From here on only loopback exists, so nothing that we start can reach or be reached by anyone.
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "bench"]
        os.execvp("unshare", ["unshare", "-rn", *inside, "--isolated", *sys.argv[1:]])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.sched_setaffinity(0, {LOAD_CORE})
    try:
        return uvloop.run(run(names, args.rounds, args.seconds, args.trace))
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130


if __name__ == "__main__":
    sys.exit(main())
