"""rotator check"""

import argparse
import asyncio
import os

import orjson

from proxy.cli.table import print_notes, print_table
from rotator import ConfigError, RotatingClient, Settings
from rotator.store.sqlite import FILE_NAME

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
    """Returns a finding for each key, and notes. It reads the store for keys that are spent, and creates none."""
    has_file = settings.state_dir is not None and await asyncio.to_thread(
        os.path.exists, settings.state_dir / FILE_NAME
    )
    if not has_file:
        settings = settings.model_copy(update={"state_dir": None})
    client = RotatingClient(settings=settings)
    try:
        services = await client.open()
        rows, unlisted = await asyncio.gather(client.operations.check(), services.catalog.unlisted_notes())
        unread = (
            ["The state store cannot be read, so a key that works may be spent."]
            if services.store.is_unreachable
            else []
        )
        return rows, [*client.operations.notices, *unlisted, *unread]
    finally:
        await client.aclose()
