"""Builds the body of an embedding call, with the field names and values that its provider uses."""

from typing import Any

from rotator.dialects.vectors import DOCUMENT, QUERY
from rotator.providers.embedding import EmbeddingProfile, embedding_profile
from rotator.routing.provider import Target

Content = str | list[int]  # a text, or its token ids

_KNOWN_PARAMETERS = frozenset(
    {"dimensions", "input_type", "prompt_name", "late_chunking", "normalized"}
    | {"truncate", "truncation", "truncate_prompt_tokens"}
)


def profile_of(target: Target) -> EmbeddingProfile:
    return embedding_profile(target.provider.name, target.provider.wire, target.provider.base)


def takes_token_ids(target: Target) -> bool:
    openais_own = target.model.rpartition("/")[2].startswith(("text-embedding-3", "text-embedding-ada"))
    return openais_own and profile_of(target).takes_token_ids


def may_ask_for_base64(target: Target, parameters: dict[str, Any]) -> bool:
    """Whether the provider offers base64 and every parameter is a known one.

    Base64 does not say what type of number it holds, and an unknown parameter could make that other than float32.
    """
    return bool(profile_of(target).base64) and _KNOWN_PARAMETERS.issuperset(parameters)


def upstream_body(
    target: Target, contents: list[Content], parameters: dict[str, Any], *, base64: bool
) -> dict[str, Any]:
    profile = profile_of(target)
    body = {**parameters, "input": contents}
    if base64:
        body |= profile.base64
    if "dimensions" in body:
        body[profile.dimensions] = body.pop("dimensions")
    if task := body.pop("input_type", None):
        body[profile.task] = {QUERY: profile.query, DOCUMENT: profile.document}.get(task, task)
    return body
