"""The entry type and the constants that both tiers use."""

from typing import NamedTuple

KEPT_SHARE = 0.8  # of a tier's capacity, for the protected segment
SPACE_BYTES = 12  # at the start of each digest
REPLY_SPACE = b"replies".ljust(SPACE_BYTES, b"\0")
EVERY_SPACE = b""  # as a prefix, it matches every digest


class Cached(NamedTuple):
    """A packed vector, with where and when it was fetched. In `REPLY_SPACE` it is an encrypted reply instead."""

    vector: bytes
    run: int  # identifies the process that fetched it, the target, and the model that the reply named
    sent: float = 0  # when its call was sent, by that process's clock. It orders the vectors of one run.
    legacy: bool = False  # from version 1 of the file, when local models cut long texts by default
