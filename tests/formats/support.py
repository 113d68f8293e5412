"""Puts a release's recorded state back in place."""

import json
import re
import time

from tests.formats.record import FIXTURES

DAY = 86400


def as_if_just_written(name, then):
    """A fixture's cooldowns and windows are long over, so its times are moved up to now. Nothing else changes."""
    now = int(time.time())

    def moved(match):
        moment = float(match[0])
        unit = next((unit for unit in (DAY, 10) if moment % unit == 0), 1)  # midnights and chart points stay round
        return str(int(match[1]) + (now // unit - then // unit) * unit) + (match[2] or "")

    text = re.sub(r"\b\d\.\d+e\+09", lambda match: str(float(match[0])), (FIXTURES / name).read_text())  # SQLite's dump
    text = re.sub(r"(?<![\w.])(\d{10})(\.\d+)?\b", moved, text)
    return re.sub(rf"(?<![\w.]){then // DAY}\b", str(now // DAY), text)


def load_redis(raw, text):
    for key, stored in json.loads(text).items():
        value = stored["value"]
        match stored["type"]:
            case "hash":
                raw.hset(key, mapping=value)
            case "list":
                raw.rpush(key, *value)
            case kind:
                {"string": raw.set, "zset": raw.zadd}[kind](key, value)
