"""rotator check"""

import argparse
import asyncio

import orjson

from proxy.cli.table import print_notes, print_table
from rotator import ConfigError, RotatingClient, Settings

NO_KEYS = "No keys are configured. Add one with `rotator keys add PROVIDER`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


async def run(args: argparse.Namespace) -> int:
    """0 if no key is rejected or out of credit, and otherwise 1."""
    rows, notices = await check(args.settings)
    if not rows:
        raise ConfigError(" ".join([*notices, NO_KEYS]))
    if args.json:
        print(orjson.dumps({"keys": rows, "notices": notices}, option=orjson.OPT_INDENT_2).decode())
    else:
        print_table(["KEY", "FINDING", ""], ([row["key"], row["finding"], row["reason"]] for row in rows))
        print_notes(notices)
    return int(any(row["finding"] in ("rejected", "out of credit") for row in rows))


async def check(settings: Settings) -> tuple[list[dict[str, str]], list[str]]:
    """A finding for each key, and the notes on the configuration. It leaves no trace in a running proxy's store."""
    client = RotatingClient(settings=settings.model_copy(update={"redis_url": None, "state_dir": None}))
    try:
        services = await client.open()
        rows, unlisted = await asyncio.gather(client.operations.check(), services.catalog.unlisted_notes())
        return rows, [*client.operations.notices, *unlisted]
    finally:
        await client.aclose()
