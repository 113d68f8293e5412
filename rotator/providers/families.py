"""Reads families.toml, which ranks families of models by strength and defines the built-in aliases."""

import re
import tomllib
from enum import StrEnum
from fnmatch import translate
from importlib.resources import files
from typing import NamedTuple

from rotator.model.price import Price


class Cost(StrEnum):
    """What using a model costs, in the classes that the built-in aliases tell apart."""

    FREE = "free"
    SELF_HOSTED = "self-hosted"
    MID_PRICED = "mid-priced"
    FLAGSHIP = "flagship"

    @property
    def is_paid(self) -> bool:
        return self in (Cost.MID_PRICED, Cost.FLAGSHIP)


class ModelFamily(NamedTuple):
    """Models of about one strength."""

    rank: int  # 0 for the strongest
    is_flagship: bool
    names: re.Pattern[str]


def _any_of(globs: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)))


_TABLE = tomllib.loads((files(__package__) / "families.toml").read_text("utf-8"))
_FAMILIES = [
    ModelFamily(rank, row.get("flagship", False), _any_of(row["names"])) for rank, row in enumerate(_TABLE["families"])
]
_SMALL, _NOT_FOR_CHAT = _any_of(_TABLE["small"]), _any_of(_TABLE["not_for_chat"])
_SAME_MODEL = re.compile(r"(-\d{4}-\d\d-\d\d)?(:free|:latest)?$")

BUILT_IN_ALIASES = {name: [set(map(Cost, group)) for group in groups] for name, groups in _TABLE["aliases"].items()}


def family_of(model: str) -> ModelFamily | None:
    """Returns the last (weakest) family whose globs match the model's name, or None."""
    name = _plain(model)
    return next((family for family in reversed(_FAMILIES) if family.names.match(name)), None)


def is_small(model: str) -> bool:
    return _SMALL.match(_plain(model)) is not None


def is_for_other_work(model: str) -> bool:
    """True if the name is that of a model not meant for chat, such as one for embeddings, speech or moderation."""
    return _NOT_FOR_CHAT.match(_plain(model)) is not None


def is_above_mid_price(price: Price) -> bool:
    """True if the price has a rate above `mid_price` in families.toml, or is not per token at all."""
    most = _TABLE["mid_price"]
    return price.rates is None or any(round(getattr(price.rates, name) * 10**6, 6) > most[name] for name in most)


def _plain(model: str) -> str:
    """Returns the name that globs are matched against: lower case, with no path, date, `:free` or `:latest`."""
    return _SAME_MODEL.sub("", model.rpartition("/")[2].lower()).replace(":", "-")
