"""Parses the waits that providers state in headers and error bodies, and computes when days and months end."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

MAX_WAIT_SECONDS = 32 * 86400.0

_UNITS = {"ms": 0.001, "mil": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hou": 3600}
_UNITS |= {"d": 86400, "day": 86400}
_PART = r"(\d{1,12}(?:\.\d+)?) ?(milliseconds?|seconds?|secs?|minutes?|mins?|hours?|days?|ms|[smhd])(?![a-z])"
_DURATION = rf"(?:{_PART}[ ,]*(?:and )?)+"
_IN_TEXT = re.compile(
    rf"(?:(?:again|retry|resets?|renews?|refresh(?:es)?) (?:in|after)|wait(?: for)?) ({_DURATION})", re.I
)
_AT_TEXT = re.compile(
    r"(?:(?:regain access|again|retry|renews?|resets?)(?: at| on| after| time)?:?|until) "
    r"(\d{4}-\d\d-\d\d)(?:T| at |,? )(\d\d:\d\d(?::\d\d)?)(?:\.\d+)? ?(?:UTC|GMT)?([+-]\d\d:?\d\d)?",
    re.I,
)
# Gemini's RetryInfo and OpenRouter's metadata.
_IN_FIELD = re.compile(r'"(?:retryDelay|retry_after(?:_seconds)?|resets_at)\\?": ?\\?"?([^"\\,}]+)')


def seconds(text: str, now: float) -> float | None:
    """Parses a wait into seconds from `now`, or returns None.

    The text may be a number of seconds, a duration such as "1m30s", an epoch time, or an ISO or HTTP date.
    """
    text = text.strip()
    try:
        if re.fullmatch(r"\d+(\.\d*)?", text):
            number = float(text)
            if number > 1e12:  # an epoch time in milliseconds
                number /= 1000
            wait = number - now if number > 1e9 else number
        elif re.fullmatch(_DURATION, text, re.I):
            wait = sum(float(n) * _UNITS[unit[:3]] for n, unit in re.findall(_PART, text.lower()))
        else:
            moment = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
            wait = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now
    except (ValueError, OverflowError):
        return None
    return min(max(wait, 0.0), MAX_WAIT_SECONDS)


def provider_time(headers: Mapping[str, str], now: float) -> float:
    """Returns the current time by the provider's clock, so that clock skew does not distort its absolute times."""
    try:
        stated = parsedate_to_datetime(headers.get("date", "")).timestamp()
    except (ValueError, OverflowError):
        return now
    return now if abs(stated - now) < 2 else stated  # the header has whole seconds only


def stated_wait(headers: Mapping[str, str], body: str, now: float, echoed: Callable[[str], bool]) -> float | None:
    """Returns the wait that an error states, from the most exact source that has one.

    Header names must be lower case. `echoed` tells whether some text could have been copied from the request.
    """
    now = provider_time(headers, now)
    spellings = [headers.get("retry-after-ms", "") + "ms", headers.get("retry-after", "")]
    for pattern, spelling in ((_IN_TEXT, r"\1"), (_IN_FIELD, r"\1"), (_AT_TEXT, r"\1T\2\3")):
        if (found := pattern.search(body)) and not echoed(found[0]):
            spellings.append(found.expand(spelling))
    for spelling in spellings:
        if (wait := seconds(spelling, now)) is not None:
            return wait
    return None


def reset_wait(headers: Mapping[str, str], now: float) -> float | None:
    """Returns the seconds until every exhausted limit with a reset header has fully reset.

    The provider may accept a call well before that.
    """
    now = provider_time(headers, now)
    resets = [
        seconds(value, now)
        for name, value in headers.items()
        if "ratelimit" in name and "reset" in name and headers.get(name.replace("reset", "remaining"), "0") == "0"
    ]
    return max((wait for wait in resets if wait is not None), default=None)


def next_midnight(now: float, zone: str) -> int:
    return _midnight_after(int(now // 60), zone)


@lru_cache(maxsize=16)
def _midnight_after(minute: int, zone: str) -> int:
    today = datetime.fromtimestamp(minute * 60, ZoneInfo(zone)).replace(hour=0, minute=0)
    return int((today + timedelta(days=1)).timestamp())


def next_month(now: float) -> float:
    """Returns when the next month begins, in UTC."""
    first = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=32)).replace(day=1).timestamp()
