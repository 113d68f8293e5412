"""Writing an embedding call in a provider's own words."""

from typing import Any

from rotator.providers.embedding import EmbeddingProfile, embedding_profile
from rotator.routing.provider import Target

Content = str | list[int]  # a text, or its token ids

_QUERIES = {"query", "search_query", "retrieval.query", "retrieval_query"}
_DOCUMENTS = {"document", "passage", "search_document", "retrieval.passage", "retrieval_document"}


def profile_of(target: Target) -> EmbeddingProfile:
    return embedding_profile(target.provider.name, target.provider.wire)


def takes_token_ids(target: Target) -> bool:
    openais_own = target.model.rpartition("/")[2].startswith(("text-embedding-3", "text-embedding-ada"))
    return openais_own and profile_of(target).takes_token_ids


def upstream_body(target: Target, contents: list[Content], parameters: dict[str, Any]) -> dict[str, Any]:
    profile = profile_of(target)
    body = {**parameters, **profile.base64, "input": contents}
    if "dimensions" in body:
        body[profile.dimensions] = body.pop("dimensions")
    task = body.pop("input_type", None)
    if task and profile.task:
        body[profile.task] = _task_name(task, profile)
    return body


def _task_name(task: str, profile: EmbeddingProfile) -> str:
    if task.lower() in _QUERIES:
        return profile.query
    return profile.document if task.lower() in _DOCUMENTS else task
