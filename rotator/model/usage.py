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
    """A kind of usage that may have its own rate. All but the searches are also included in a count in `Usage`."""

    AUDIO_INPUT = auto()
    IMAGE_INPUT = auto()
    VIDEO_INPUT = auto()
    CACHED_AUDIO = auto()
    CACHED_IMAGE = auto()
    LONG_CACHE_WRITE = auto()  # cached for an hour at Anthropic, or for twelve hours at OpenAI
    REASONING = auto()
    AUDIO_OUTPUT = auto()
    IMAGE_OUTPUT = auto()
    SEARCH = auto()  # one query by a hosted tool
    SEARCHING_CALL = auto()  # a call that made any searches, for providers that charge by the call


class Bill(NamedTuple):
    """The usage that a reply reports, with everything else in it that affects the price."""

    usage: Usage = NOTHING_USED
    items: Mapping[Item, int] = MappingProxyType({})
    model: str = ""  # the model that served the call
    options: tuple[str, ...] = ()  # options that change the price: a service tier, a speed, a region
    cost: float | None = None  # dollars, if the reply states it
    others: tuple["Bill", ...] = ()  # for work that `usage` leaves out, such as a compaction or another model's advice


class Size(NamedTuple):
    """What is known about a call's usage before it is sent."""

    prompt: int  # estimated tokens
    output: int | None = 0  # the most tokens in one answer; None if the request sets no cap
    answers: int = 1
    units: int = 0
    # The most tokens that the prompt could have. 0 means one token for each byte. None means that only the context
    # window bounds it, because the provider adds content, such as a stored file.
    max_prompt: int | None = 0
    takes_cap: bool = False  # we can send it with an output cap of our own
    items: frozenset[Item] = frozenset()  # the items that it may use
    options: tuple[str, ...] = ()
    other_models: tuple[str, ...] = ()  # further models that the provider may use for it
    rounds: int = 1  # how many times it may be billed, as when a fallback model is tried after a model's refusal
