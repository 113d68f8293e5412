"""Which of the pool's models a coding agent gets."""

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import quote

from proxy.cli.running import Endpoint
from rotator import ConfigError, RotatorError

USUAL_ALIAS = "default"
# Families that are made for coding or are fit for it, at a middling price. Globs outlast the models' own names.
_FAVOURED = (
    "*claude-sonnet*",
    "*-codex",
    "*/gemini-flash-latest",
    "*/gemini-*-flash",
    "*coder*",
    "*/devstral-*latest",
    "*/deepseek-chat",
    "*/gpt-oss-120b",
    "*/gpt-?-mini",
)
_NOT_FOR_CHAT = re.compile(r"embed|minilm|rerank|whisper|tts|guard|moderation|image|^local/", re.I)

Row = dict[str, Any]


class Model(NamedTuple):
    """A name that the proxy takes, and what it knows of the model. Zero means unknown."""

    name: str
    context: int = 0
    output: int = 0
    images: bool = False


async def find(proxy: Endpoint, name: str) -> Model | None:
    """None if the proxy neither lists the name nor has an alias that fits it."""
    try:
        return _model(await proxy.get(f"/v1/models/{quote(name)}"))._replace(name=name)
    except RotatorError as error:
        if error.status == 404:
            return None
        raise


def favourite(listed: list[Row]) -> Model:
    """The user's first alias for chat, or else the newest of the most favoured family, or else the first listed."""
    usable = [row for row in listed if not _NOT_FOR_CHAT.search(row["id"]) and row.get("supports_tools", True)]
    aliases = [row for row in usable if row["owned_by"] == "rotator"]
    newest_first = sorted(usable, key=lambda row: (row["created"], row["id"]), reverse=True)
    favoured = [row for glob in _FAVOURED for row in newest_first if fnmatchcase(row["id"].lower(), glob)]
    for row in aliases or favoured or usable:
        return _model(row)
    raise ConfigError("No provider lists a model for chat. Try `rotator check`, or name one: --model provider/model.")


def _model(row: Row) -> Model:
    images = "image" in row.get("input_modalities", ())
    return Model(row["id"], row.get("context_window", 0), row.get("max_output_tokens", 0), images)
