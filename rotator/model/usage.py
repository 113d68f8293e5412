"""What a request used, and what it may use."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Token counts, as the provider bills them."""

    input: int = 0  # includes `cached` and `cache_written`
    output: int = 0
    cached: int = 0  # read from a prompt cache
    cache_written: int = 0
    units: int = 0  # images made, characters spoken or searches ranked, by which some models are priced

    @property
    def total(self) -> int:
        return self.input + self.output


NOTHING_USED = Usage()


class Size(NamedTuple):
    """What can be told of a request's usage before it is sent."""

    prompt: int  # an estimate
    output: int | None = 0  # the most that one answer may hold; None if the request sets no cap
    answers: int = 1
    units: int = 0
