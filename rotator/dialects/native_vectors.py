"""Translates embedding calls for Gemini's and Cohere's own routes.

Unlike their OpenAI-compatible routes, these accept a task type.
"""

from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import quote

from rotator.dialects.fields import as_count, as_dict, dicts_in
from rotator.dialects.form import Json

# Fields of OpenAI's shape that a route writes in its own way, or that change no vector.
_HANDLED = frozenset({"model", "input", "dimensions", "task_type", "encoding_format", "user"})


def _other_fields(parameters: Json) -> Json:
    """Returns the fields that are passed on unchanged, since dropping one could silently change a vector."""
    return {name: value for name, value in parameters.items() if name not in _HANDLED}


class NativeRoute(ABC):
    """Translates an embedding call from OpenAI's shape, and its reply back."""

    @abstractmethod
    def path(self, model: str) -> str:
        """Returns the route's path, relative to the base URL without its OpenAI-compatible suffix."""

    @abstractmethod
    def credentials(self, secret: str) -> dict[str, str]:
        """Returns the headers that carry the key."""

    @abstractmethod
    def write(self, model: str, texts: list[str], parameters: Json) -> Json: ...

    @abstractmethod
    def read(self, reply: Json) -> tuple[list[Any], int]:
        """Returns the reply's vectors, not yet validated, and the tokens billed (0 if it does not say)."""


class GeminiRoute(NativeRoute):
    """Gemini's batchEmbedContents route, in which each text repeats the model and the parameters."""

    def path(self, model: str) -> str:
        return f"models/{quote(model.removeprefix('models/'), safe='')}:batchEmbedContents"

    def credentials(self, secret: str) -> dict[str, str]:
        return {"x-goog-api-key": secret}

    def write(self, model: str, texts: list[str], parameters: Json) -> Json:
        common = _other_fields(parameters) | {"model": f"models/{model.removeprefix('models/')}"}
        if "task_type" in parameters:
            common["taskType"] = parameters["task_type"].upper()
        if "dimensions" in parameters:
            common["outputDimensionality"] = parameters["dimensions"]
        return {"requests": [common | {"content": {"parts": [{"text": text}]}} for text in texts]}

    def read(self, reply: Json) -> tuple[list[Any], int]:
        vectors = [row.get("values") for row in dicts_in(reply.get("embeddings"))]
        return vectors, as_count(as_dict(reply.get("usageMetadata")).get("promptTokenCount"))


class CohereRoute(NativeRoute):
    """Cohere's /v2/embed route."""

    def path(self, model: str) -> str:
        return "v2/embed"

    def credentials(self, secret: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {secret}"}

    def write(self, model: str, texts: list[str], parameters: Json) -> Json:
        body = _other_fields(parameters) | {"model": model, "texts": texts, "embedding_types": ["float"]}
        if "dimensions" in parameters:
            body["output_dimension"] = parameters["dimensions"]
        return body

    def read(self, reply: Json) -> tuple[list[Any], int]:
        vectors = as_dict(reply.get("embeddings")).get("float")
        billed = as_dict(as_dict(reply.get("meta")).get("billed_units"))
        return vectors if isinstance(vectors, list) else [], as_count(billed.get("input_tokens"))


NATIVE_ROUTES: dict[str, NativeRoute] = {"gemini": GeminiRoute(), "cohere": CohereRoute()}
