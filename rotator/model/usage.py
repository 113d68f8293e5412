"""What a request used."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Token counts, as the provider bills them."""

    input: int = 0  # includes `cached` and `cache_written`
    output: int = 0
    cached: int = 0  # read from a prompt cache
    cache_written: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output
