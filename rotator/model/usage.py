"""Describes what a call has used, and what it may use."""

from collections.abc import Mapping
from enum import Enum, auto
from types import MappingProxyType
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

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(map(sum, zip(self, other, strict=True)))


NOTHING_USED = Usage()


class Item(Enum):
    """Something that may have a rate of its own. All but the searches are part of a count in `Usage`."""

    AUDIO_INPUT = auto()
    IMAGE_INPUT = auto()
    VIDEO_INPUT = auto()
    CACHED_AUDIO = auto()
    CACHED_IMAGE = auto()
    LONG_CACHE_WRITE = auto()  # for an hour at Anthropic, and for twelve at OpenAI
    REASONING = auto()
    AUDIO_OUTPUT = auto()
    IMAGE_OUTPUT = auto()
    SEARCH = auto()  # one query by a hosted tool
    SEARCHING_CALL = auto()  # a call that made any, where that is what is priced


class Bill(NamedTuple):
    """All that a reply says of what it used."""

    usage: Usage = NOTHING_USED
    items: Mapping[Item, int] = MappingProxyType({})
    model: str = ""  # that served
    options: tuple[str, ...] = ()  # that change the price: a service tier, a speed, a region
    cost: float | None = None  # dollars
    others: tuple["Bill", ...] = ()  # for work that `usage` leaves out, such as a compaction or another model's advice


class Size(NamedTuple):
    """What can be told of a call's usage before it is sent."""

    prompt: int  # an estimate
    output: int | None = 0  # the most that one answer may hold; None if the request sets no cap
    answers: int = 1
    units: int = 0
    max_prompt: int | None = 0  # 0 for a token a byte; None if the provider adds to it, as from a stored file
    takes_cap: bool = False  # we can send it with a cap of our own
    items: frozenset[Item] = frozenset()  # that it may use
    options: tuple[str, ...] = ()
    other_models: tuple[str, ...] = ()  # that the provider may use for it
    rounds: int = 1  # times that it may be billed, as when a fallback model is tried after a refusal
