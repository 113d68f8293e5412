"""`rotator cache`: shows the size of the disk cache of vectors and replies, or clears it."""

import argparse
import contextlib
import sqlite3

import orjson

from rotator import RotatorError
from rotator.cache.entry import REPLY_SPACE
from rotator.cache.file import VectorFile, explain
from rotator.cache.tiers import disk_capacity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="default: show")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    with contextlib.closing(VectorFile(args.settings.state_dir)) as file:
        try:
            if args.action == "clear" and file.path.exists():
                file.clear()
            replies = file.count(REPLY_SPACE) if file.path.exists() else 0
            vectors = file.count() - replies if file.path.exists() else 0
            size = file.size()
        except (sqlite3.Error, OSError) as error:
            raise RotatorError(f"Cannot use {file.path}: {explain(error)}.") from None
    capacity = int(disk_capacity(args.settings))
    if args.json:
        counts = {"vectors": vectors, "replies": replies, "bytes": size, "capacity": capacity}
        print(orjson.dumps({"path": str(file.path), **counts}).decode())
        return 0
    held = f"{vectors:,} vectors" + f" and {replies:,} replies" * bool(replies)
    limit = f"of {capacity / 2**20:,g} MB" if capacity else "and turned off"
    print(f"{file.path}: {held}, {size / 2**20:,.1f} MB {limit} (ROTATOR_DISK_CACHE_MB).")
    if args.action == "clear":
        print("Cleared.")
    return 0
