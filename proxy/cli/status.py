"""rotator status"""

import argparse
import math
from datetime import timedelta
from typing import Any

import orjson

from proxy.cli.running import Endpoint, root_of, running_proxies
from proxy.cli.table import print_notes, print_table
from rotator import RotatorError

MAX_KEYS = 1000  # that the admin API gives at once; those that need attention come first
_FIGURES = ["REQUESTS", "ERRORS", "TOKENS IN", "TOKENS OUT", "COST"]

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="of a proxy in a container or on another machine")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


async def run(args: argparse.Namespace) -> int:
    proxy, overview = await _overview(args)
    by_key, by_model = [await proxy.get(f"/admin/usage?days=1&by={grouping}") for grouping in ("key", "model")]
    keys, configuration = overview["keys"], overview["configuration"]
    notes = list(configuration["notices"])
    if configuration["refused"]:
        notes.append(f"The files as they stand are not in force: {configuration['refused']}")
    if overview["store"]["problem"]:
        notes.append(f"The store: {overview['store']['problem']}")
    if omitted := overview["keys_total"] - len(keys):
        notes.append(f"{omitted:,} more keys are not shown.")
    if args.json:
        usage = {"by_key": by_key["usage"], "by_model": by_model["usage"], "total": by_model["total"]}
        report = {"url": proxy.root, "keys": keys, "today": usage, "notices": notes}
        print(orjson.dumps(report, option=orjson.OPT_INDENT_2).decode())
        return 0

    print(f"The proxy at {proxy.root}. Usage is today's, by UTC.\n")
    used = {row["key"]: row for row in by_key["usage"]}
    rows = ([key["label"], _words(key["state"]), *_figures(used.get(key["label"])), _why(key)] for key in keys)
    print_table(["KEY", "STATE", *_FIGURES, ""], rows)
    print()
    models = [*by_model["usage"], by_model["total"] | {"model": "total"}]
    print_table(["MODEL", *_FIGURES], ([row["model"], *_figures(row)] for row in models))
    print_notes(notes)
    return 0


async def _overview(args: argparse.Namespace) -> tuple[Endpoint, Row]:
    """Of the first proxy that opens its admin API to us."""
    secret = args.settings.admin_key or args.settings.proxy_api_key
    key = secret.get_secret_value() if secret else ""
    refusals = []
    for proxy in (
        [Endpoint(root_of(args.url), key)] if args.url else running_proxies(args.env_file, key, of_agents=True)
    ):
        try:
            return proxy, await proxy.get(f"/admin/overview?limit={MAX_KEYS}")
        except RotatorError as error:
            refusals.append(error)
    refusals.append(RotatorError("No proxy is running. Start one with `rotator serve`, or name one with --url."))
    raise refusals[0]


def _figures(usage: Row | None) -> list[str]:
    if usage is None:
        return ["-"] * len(_FIGURES)
    counts = [f"{usage[name]:,}" for name in ("requests", "errors", "input_tokens", "output_tokens")]
    cost = f"${usage['known_cost']:,.4f}"
    if usage["unpriced"]:
        cost = f"over {cost}" if usage["known_cost"] else "unknown"
    return [*counts, cost]


def _why(key: Row) -> str:
    """What holds the key back, or else what holds back the first of its models."""
    for part in (key, *key["models"]):
        if part["reason"]:
            model = f" for {part['model']}" if "model" in part else ""
            left = f", {timedelta(seconds=math.ceil(part['seconds_left']))} left" if part["seconds_left"] else ""
            return f"{_words(part['reason'])}{model}{left}. {part['detail'] or ''}"
    return ""


def _words(code: str) -> str:
    return code.replace("_", " ")
