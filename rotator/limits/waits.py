"""Formats a wait for use in messages."""

import math
from datetime import datetime

LONG_WAIT = 60  # seconds; the SDKs and agents wait out a shorter one by themselves


def when(until: float, now: float) -> str:
    """Returns a moment as "in 2.5 s" or, if it is far off, as "in 4 h 36 min, at 08:00 UTC", by this machine's zone."""
    if until - now <= LONG_WAIT:
        return f"in {max(round(until - now, 1), 0.1):g} s"
    hours, minutes = divmod(math.ceil((until - now) / 60), 60)
    days, hours = divmod(hours, 24)
    length = " ".join(f"{count} {unit}" for count, unit in ((days, "d"), (hours, "h"), (minutes, "min")) if count)
    moment = datetime.fromtimestamp(math.ceil(round(until) / 60) * 60).astimezone()
    return f"in {length}, at {moment:%H:%M %Z}" + (f" on {moment:%Y-%m-%d}" if days else "")
