"""`rotator models`: shows the models that each alias resolves to now."""

import argparse
import time
from itertools import groupby
from typing import Any

import orjson

from proxy.cli.offline import client_on_the_store
from proxy.cli.running import ask_admin
from proxy.cli.table import print_table, printable
from rotator import ConfigError
from rotator.limits.waits import when

MAX_SHOWN = 15  # models in each list, unless the alias is asked for by name

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("alias", nargs="?", help="show all the models of this one")
    parser.add_argument("--url", help="of a proxy in a container or on another machine")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


async def run(args: argparse.Namespace) -> int:
    aliases = await _aliases(args)
    if not (chosen := [alias for alias in aliases if args.alias in (None, alias["name"])]):
        raise ConfigError(f"No alias has that name. There are: {printable(', '.join(one['name'] for one in aliases))}.")
    if args.json:
        print(orjson.dumps({"aliases": chosen}, option=orjson.OPT_INDENT_2).decode())
        return 0
    for alias in chosen:
        _print_alias(alias, None if args.alias else MAX_SHOWN)
    return 0


async def _aliases(args: argparse.Namespace) -> list[Row]:
    if answered := await ask_admin(args, "/admin/models"):
        return list(answered[1]["aliases"])
    async with client_on_the_store(args.settings) as client:
        return await client.operations.aliases()


def _print_alias(alias: Row, most: int | None) -> None:
    used = [model for model in alias["models"] if model["state"] != "excluded"]
    print(printable(alias["name"]), "stands for, in order:" if used else "stands for no model.")
    if used:
        rows = (["", model["model"], model["cost"], _context(model), _now(model)] for model in used[:most])
        print_table(["", "MODEL", "COST", "CONTEXT", "NOW"], rows)
    if most and len(used) > most:
        print(f"  and {len(used) - most} more, which `rotator models {printable(alias['name'])}` shows")
    excluded = sorted((model["reason"], model["model"]) for model in alias["models"] if model["state"] == "excluded")
    for reason, pairs in groupby(excluded, key=lambda pair: pair[0]):
        names = [name for _, name in pairs]
        more = f", and {len(names) - most} more" if most and len(names) > most else ""
        print(printable(f"  Passed over ({reason}): {', '.join(names[:most])}{more}"))
    print()


def _context(model: Row) -> str:
    return f"{model['context_window']:,}" if model["context_window"] else "unknown"


def _now(model: Row) -> str:
    if model["reason"]:
        return f"passed over: {model['reason']}" + (
            f"; back {when(model['until'], time.time())}" if model["until"] else ""
        )
    return "ready" if model["known_family"] else "ready; its family is unknown"
