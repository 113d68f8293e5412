"""`rotator status`: shows the keys, today's usage and the quotas, from a running proxy or else from the store."""

import argparse
import math
import time
from datetime import timedelta
from typing import Any

import orjson

from proxy.cli.offline import client_on_the_store
from proxy.cli.running import ask_admin
from proxy.cli.table import print_notes, print_table
from rotator import Settings
from rotator.limits.waits import when
from rotator.operations.survey import KeyQuery
from rotator.operations.usage import usage_report

MAX_KEYS = 1000  # the admin API's largest page; keys that need attention come first
_FIGURES = ["REQUESTS", "ERRORS", "TOKENS IN", "TOKENS OUT", "COST"]

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="of a proxy in a container or on another machine")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


async def run(args: argparse.Namespace) -> int:
    report = await _from_a_proxy(args) or await _from_the_store(args.settings)
    if args.json:
        print(orjson.dumps(report, option=orjson.OPT_INDENT_2).decode())
        return 0
    source = f"The proxy at {report['url']}." if report["url"] else "From the store, with no proxy."
    print(f"{source} Usage is today's, by UTC.\n")
    today, keys = report["today"], report["keys"]
    used = {row["key"]: row for row in today["by_key"]}
    rows = ([key["label"], _words(key["state"]), *_figures(used.get(key["label"])), _why(key)] for key in keys)
    print_table(["KEY", "STATE", *_FIGURES, ""], rows)
    print()
    if report["quotas"]:
        print_table(["QUOTA OF", "LEFT TODAY", "RESETS", "RUNS OUT, AT THIS RATE"], map(_quota_row, report["quotas"]))
        print()
    models = [*today["by_model"], today["total"] | {"model": "total"}]
    print_table(["MODEL", *_FIGURES], ([row["model"], *_figures(row)] for row in models))
    print_notes(report["notices"])
    return 0


async def _from_a_proxy(args: argparse.Namespace) -> Row | None:
    if not (answered := await ask_admin(args, f"/admin/overview?limit={MAX_KEYS}")):
        return None
    proxy, overview = answered
    by_key, by_model = [await proxy.get(f"/admin/usage?days=1&by={grouping}") for grouping in ("key", "model")]
    notes = list(overview["configuration"]["notices"])
    if refused := overview["configuration"]["refused"]:
        notes.append(f"The files as they stand are not in force: {refused}")
    return {
        "url": proxy.root,
        "keys": overview["keys"],
        "today": {"by_key": by_key["usage"], "by_model": by_model["usage"], "total": by_model["total"]},
        "quotas": (await proxy.get("/admin/quotas"))["models"],
        "notices": notes + _notes(overview["store"]["problem"], overview["keys_total"]),
    }


async def _from_the_store(settings: Settings) -> Row:
    async with client_on_the_store(settings) as client:
        operations, usage = client.operations, await usage_report(await client.open(), days=1)
        found = await operations.survey.find(KeyQuery(limit=MAX_KEYS, order="attention"))
        return {
            "url": None,
            "keys": found["keys"],
            "today": {"by_key": usage.by("key"), "by_model": usage.by("model"), "total": usage.total()},
            "quotas": await operations.quotas(),
            "notices": operations.notices + _notes(operations.store.problem, found["total"]),
        }


def _notes(store_problem: str | None, keys: int) -> list[str]:
    notes = [f"The store: {store_problem}"] if store_problem else []
    return [*notes, f"{keys - MAX_KEYS:,} more keys are not shown."] if keys > MAX_KEYS else notes


def _quota_row(model: Row) -> list[str]:
    now, amounts = time.time(), [_left(quota) for quota in model["quota"]]
    amounts += [f"${one['left']:,.2f} of ${one['limit']:,.2f} ({one['name']})" for one in model["budgets"]]
    left = "; ".join(amounts) or ("unknown" if model["state"] == "ready" else "nothing")
    if model["state"] != "ready":
        outlook = _words(model["state"])
    elif model["runs_out_at"]:
        outlook = when(model["runs_out_at"], now)
    else:
        outlook = "not before that" if any(one["left"] and not one["keys_unknown"] for one in model["quota"]) else "-"
    return [model["model"], left, when(model["resets_at"], now), outlook]


def _left(quota: Row) -> str:
    amount = f"{quota['left']:,} of {quota['limit']:,} {'requests' if quota['name'] == 'rpd' else 'tokens'}"
    amount = f"about {amount} (estimated)" if quota["estimated"] else amount
    return f"{amount}, and more on keys with no known limit" if quota["keys_unknown"] else amount


def _figures(usage: Row | None) -> list[str]:
    if usage is None:
        return ["-"] * len(_FIGURES)
    counts = [f"{usage[name]:,}" for name in ("requests", "errors", "input_tokens", "output_tokens")]
    cost = f"${usage['known_cost']:,.4f}"
    if usage["unpriced"]:
        cost = f"over {cost}" if round(usage["known_cost"], 4) else "unknown"
    return [*counts, cost]


def _why(key: Row) -> str:
    """Returns why the key is held back or, if it is not, why the first of its held models is."""
    for part in (key, *key["models"]):
        if part["reason"]:
            model = f" for {part['model']}" if "model" in part else ""
            left = f", {timedelta(seconds=math.ceil(part['seconds_left']))} left" if part["seconds_left"] else ""
            return f"{_words(part['reason'])}{model}{left}. {part['detail'] or ''}"
    return ""


def _words(code: str) -> str:
    return code.replace("_", " ")
