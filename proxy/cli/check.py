"""rotator check"""

import argparse
import contextlib

import orjson

from rotator import ConfigError, RotatingClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


async def run(args: argparse.Namespace) -> int:
    """0 if no key is rejected or out of credit, and otherwise 1."""
    settings = args.settings.model_copy(update={"redis_url": None, "state_dir": None})
    async with contextlib.aclosing(RotatingClient(settings=settings)) as client:
        await client.open()
        rows, notices = await client.operations.check(), client.operations.notices
    if not rows:
        raise ConfigError(
            " ".join([*notices, "No keys are configured. Put a line such as GEMINI_API_KEY=... in keys.env."])
        )
    if args.json:
        print(orjson.dumps({"keys": rows, "notices": notices}, option=orjson.OPT_INDENT_2).decode())
    else:
        width = max(len(row["key"]) for row in rows)
        for row in [{"key": "KEY", "finding": "FINDING", "reason": ""}, *rows]:
            reason = "".join(char if char.isprintable() else " " for char in row["reason"][:120])
            print(f"{row['key']:{width}}  {row['finding']:14}  {reason}".rstrip())
        for notice in notices:
            print(f"Note: {notice}")
    return int(any(row["finding"] in ("rejected", "out of credit") for row in rows))
