"""`rotator check`: tests every configured key against its provider, at no cost."""

import argparse
import asyncio

import orjson

from proxy.cli.offline import client_on_the_store
from proxy.cli.table import print_notes, print_table
from rotator import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


async def run(args: argparse.Namespace) -> int:
    """Prints the findings. Returns 1 if any key is rejected or out of credit, and otherwise 0."""
    rows, notices = await check(args.settings)
    if args.json:
        print(orjson.dumps({"keys": rows, "notices": notices}, option=orjson.OPT_INDENT_2).decode())
    else:
        print_table(["KEY", "FINDING", ""], ([row["key"], row["finding"], row["reason"]] for row in rows))
        print_notes(notices)
    return int(any(row["finding"] in ("rejected", "out of credit") for row in rows))


async def check(settings: Settings) -> tuple[list[dict[str, str]], list[str]]:
    """Returns a finding for each key, and notes. An existing store is read for spent keys, but none is created."""
    async with client_on_the_store(settings) as client:
        services = await client.open()
        rows, notes = await asyncio.gather(client.operations.check(), services.catalog.unlisted_notes())
        if services.store.is_unreachable:
            notes.append("The state store cannot be read, so a key that works may be spent.")
        return rows, [*client.operations.notices, *notes]
