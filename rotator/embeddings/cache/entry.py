"""What both tiers hold."""

from typing import NamedTuple

KEPT_SHARE = 0.8  # of a tier
SPACE_BYTES = 12  # at the start of each digest


class Cached(NamedTuple):
    """A packed vector, and the run that bought it."""

    vector: bytes
    run: int  # when that process began to cache, in microseconds since the epoch
