"""What both tiers hold."""

from typing import NamedTuple

KEPT_SHARE = 0.8  # of a tier
SPACE_BYTES = 12  # at the start of each digest
REPLY_SPACE = b"replies".ljust(SPACE_BYTES, b"\0")
EVERY_SPACE = b""  # as a prefix, it matches every digest


class Cached(NamedTuple):
    """A packed vector or, in its own space, an encrypted reply; and when it was bought."""

    vector: bytes
    run: int  # stands for the process that bought it, the target, and the model that the reply named
    sent: float = 0  # when its call was sent, by that process's clock. It orders the vectors of one run.
    legacy: bool = False  # from version 1 of the file, when local models cut long texts by default
