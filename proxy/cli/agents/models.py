"""Chooses which of the pool's models a coding agent uses."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote

from proxy.cli.running import Endpoint
from rotator import ConfigError, RotatorError
from rotator.providers.families import BUILT_IN_ALIASES

DEFAULT_ALIAS = "default"
FALLBACK = "auto"
MAX_NAMED = 4  # how many of an alias's models are named in the launch message
_NOT_FOR_CHAT = re.compile(r"embed|minilm|rerank|whisper|tts|guard|moderation|image|^local/", re.I)

Row = dict[str, Any]


class Model(NamedTuple):
    """A model name that the proxy accepts, and what the proxy knows of that model. A zero limit means unknown."""

    name: str
    context: int = 0
    output: int = 0
    images: bool = False
    stands_for: tuple[str, ...] = ()


async def find(proxy: Endpoint, name: str) -> Model | None:
    """Looks up a model at the proxy. Returns None if the name is not listed and matches no alias."""
    try:
        return _model(await proxy.get(f"/v1/models/{quote(name)}"))._replace(name=name)
    except RotatorError as error:
        if error.status == 404:
            return None
        raise


def first_alias(listed: list[Row]) -> Model:
    """Returns the user's first alias for chat, or else `auto`."""
    aliases = [row for row in listed if row["owned_by"] == "rotator" and row.get("supports_tools", True)]
    for row in aliases:
        is_users = row["id"] not in BUILT_IN_ALIASES and not _NOT_FOR_CHAT.search(row["id"])
        if is_users or row["id"] == FALLBACK:
            return _model(row)
    raise ConfigError(
        f"`{FALLBACK}` stands for no model that has tools. `rotator models` says why. "
        "Add a key, or name a model: --model provider/model."
    )


def described(model: Model | None) -> str:
    """Returns the model as the launch message shows it. None means the agent's built-in models."""
    if model is None:
        return "its own models"
    more = f", and {count} more" if (count := len(model.stands_for) - MAX_NAMED) > 0 else ""
    return f"{model.name} ({', '.join(model.stands_for[:MAX_NAMED])}{more})" if model.stands_for else model.name


def _model(row: Row) -> Model:
    images = "image" in row.get("input_modalities", ())
    limits = row.get("context_window", 0), row.get("max_output_tokens", 0)
    return Model(row["id"], *limits, images, tuple(row.get("stands_for", ())))
