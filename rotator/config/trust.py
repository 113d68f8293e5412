"""What the working folder may do with the keys of the user's configuration folder.

The working folder may be a stranger's project. It may tune how a provider is used. If it sets anything else for a
provider, such as its address, the provider becomes the project's own, and gets nothing from the user's folder.
The lists here name what is harmless, so a new setting is guarded until somebody adds it.

General settings need no guard, since no key is ever written to a store, a log, a reply or a webhook.
"""

import re
from collections.abc import Iterator
from typing import Any

from rotator.config.settings import Limits

_HARMLESS_FOR_MODEL = frozenset({*Limits.model_fields, "embed_batch", "prompts", "drop_fields"})
_HARMLESS_FOR_PROVIDER = _HARMLESS_FOR_MODEL | {
    "api_keys",
    "named_keys",
    "keys",
    "rotation",
    "concurrency",
    "group",
    "list_models",
    "ignore_models",
    "whitelist_models",
}
# Others of litellm's options can have it read any file, and send what it read as a credential.
_HARMLESS_FOR_LITELLM = frozenset({"api_version", "aws_region_name", "vertex_location", "vertex_project"})
_PLAIN_WORD = re.compile(r"[\w.-]+")


def claimed_providers(project: dict[str, Any]) -> dict[str, str]:
    """The providers that a project's settings make its own, each with the setting that does so."""
    return {name: setting for name, section in _sections(project) if (setting := next(_guarded(section), None))}


def drop_litellm_options(project: dict[str, Any]) -> list[str]:
    """Take out those that could reach the user's files, and return their names."""
    dropped = []
    for name, section in _sections(project):
        options = section.get("litellm")
        for option, value in list(options.items()) if isinstance(options, dict) else ():
            if option not in _HARMLESS_FOR_LITELLM or not _PLAIN_WORD.fullmatch(str(value)):
                del options[option]  # type: ignore[union-attr]
                dropped.append(f"providers.{name}.litellm.{option}")
    return dropped


def _sections(values: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return _tables(values.get("providers"))


def _tables(table: Any) -> list[tuple[str, dict[str, Any]]]:
    """Whatever is not a table here fails validation later."""
    return (
        [(name, inner) for name, inner in table.items() if isinstance(inner, dict)] if isinstance(table, dict) else []
    )


def _guarded(section: dict[str, Any]) -> Iterator[str]:
    yield from (setting for setting in section if setting not in _HARMLESS_FOR_PROVIDER and setting != "models")
    for _, model in _tables(section.get("models")):
        yield from (setting for setting in model if setting not in _HARMLESS_FOR_MODEL)
