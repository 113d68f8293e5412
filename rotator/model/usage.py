"""What a request used."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Token counts, as the provider bills them."""

    input: int = 0  # includes `cached`
    output: int = 0
    cached: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output
