"""What the working folder may do with the keys of the user's configuration folder.

The working folder may be a stranger's project. It may tune how a provider is used. If it sets anything else for a
provider, such as its address, the provider becomes the project's own, and gets nothing from the user's folder.
The lists here name what is harmless, so a new setting is guarded until somebody adds it.

General settings need no guard, since no key is ever written to a store, a log, a reply or a webhook. Nor can a file
choose a forward proxy or a certificate, or refer to a variable of another file.
"""

import re
from collections.abc import Iterator
from typing import Any

from rotator.config.settings import Limits

_HARMLESS_FOR_MODEL = frozenset({*Limits.model_fields, "price", "embed_batch", "prompts", "drop_fields"})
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
# Others of litellm's options, and values that refer elsewhere, can have it read a file and send that as a credential.
_HARMLESS_FOR_LITELLM = re.compile(
    r"api_version|organization|(vertex|watsonx)_(location|region_name|project)|(project|space)_id"
    r"|aws_(region_name|access_key_id|secret_access_key|session_token|(profile|role|session)_name|external_id)"
)
_REFERENCES = ("oidc/", "os.environ/")


def claimed_providers(project: dict[str, Any], user: dict[str, Any]) -> dict[str, str]:
    """The providers that a project makes its own, each with the setting that does so. It may repeat the user's."""
    claimed, of_user = {}, dict(_sections(user))
    for name, section in _sections(project):
        own = of_user.get(name, {})
        changes = {setting: value for setting, value in section.items() if setting not in own or own[setting] != value}
        if setting := next(_guarded(changes), None):
            claimed[name] = setting
    return claimed


def drop_litellm_options(project: dict[str, Any]) -> list[str]:
    """Take out those that could reach the user's files, and return their names."""
    dropped = []
    for name, section in _sections(project):
        options = dict(_tables(section)).get("litellm", {})
        for option, value in list(options.items()):
            if not _HARMLESS_FOR_LITELLM.fullmatch(option) or str(value).startswith(_REFERENCES):
                del options[option]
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
