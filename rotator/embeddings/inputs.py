"""Reading an embedding request, and writing one for a provider."""

from dataclasses import dataclass
from typing import Any

from rotator.dialects.quirks import DESTINATION_FIELDS
from rotator.errors import BadRequestError
from rotator.providers.profiles import Embedding
from rotator.routing.provider import Target

Input = str | list[int]

MOST_INPUTS = 65_536
_DIMENSIONS = ("dimensions", "output_dimension", "outputDimensionality", "output_dimensionality")
_TASKS = ("input_type", "task", "task_type", "taskType")
_QUERIES = {"query", "search_query", "retrieval.query", "retrieval_query"}
_DOCUMENTS = {"document", "passage", "search_document", "retrieval.passage", "retrieval_document"}
_NOT_PARAMETERS = DESTINATION_FIELDS | {"model", "input", "encoding_format", "embedding_type", "stream"}
# Gemini's and Cohere's own names, which litellm passes on.
_NATIVE_TASKS = {
    "gemini": Embedding(task="task_type", query="RETRIEVAL_QUERY", document="RETRIEVAL_DOCUMENT"),
    "vertex_ai": Embedding(task="task_type", query="RETRIEVAL_QUERY", document="RETRIEVAL_DOCUMENT"),
    "cohere": Embedding(query="search_query", document="search_document"),
    "bedrock": Embedding(query="search_query", document="search_document"),
}


@dataclass(slots=True)
class EmbeddingRequest:
    """A request's fields, whichever provider's names it used for them."""

    inputs: list[Any]  # each is checked as it is queued
    token_ids: bool
    parameters: dict[str, Any]  # with `dimensions` and `input_type` under those names
    as_base64: bool


def read_request(body: dict[str, Any]) -> EmbeddingRequest:
    given = body.get("input")
    if isinstance(given, str) or (isinstance(given, list | tuple) and given and type(given[0]) is int):
        given = [given]
    if not isinstance(given, list | tuple) or not given:
        raise BadRequestError(
            "'input' must be a string, a list of strings, or token ids, and not empty.", param="input"
        )
    if len(given) > MOST_INPUTS:
        raise BadRequestError(f"'input' has {len(given)} items; the limit is {MOST_INPUTS}.", status=413, param="input")
    encoding = body.get("encoding_format") or body.get("embedding_type") or "float"
    if encoding not in ("float", "base64"):
        raise BadRequestError("'encoding_format' must be float or base64.", param="encoding_format")
    if body.get("output_dtype") not in (None, "float"):
        raise BadRequestError("Only float vectors are supported.", param="output_dtype")

    parameters = {}
    for name, value in body.items():
        if name not in _NOT_PARAMETERS and value is not None:
            parameters["dimensions" if name in _DIMENSIONS else "input_type" if name in _TASKS else name] = value
    if "dimensions" in parameters and (type(width := parameters["dimensions"]) is not int or not 0 < width <= 2**20):
        raise BadRequestError("'dimensions' must be a whole number above zero.", param="dimensions")
    for name in ("input_type", "prompt_name"):
        if not isinstance(parameters.get(name, ""), str):
            raise BadRequestError(f"'{name}' must be a string.", param=name)
    return EmbeddingRequest(list(given), not isinstance(given[0], str), parameters, encoding == "base64")


def checked(item: Any, index: int, token_ids: bool) -> Input:
    if not token_ids and isinstance(item, str):
        return item
    if (
        token_ids
        and isinstance(item, list)
        and item
        and set(map(type, item)) == {int}
        and 0 <= min(item) <= max(item) < 2**31
    ):
        return item
    raise BadRequestError(
        f"input[{index}] is not {'a list of token ids' if token_ids else 'a string'}.", param=f"input[{index}]"
    )


def decode(ids: list[int], index: int, vocabulary: list[bytes]) -> str:
    """LangChain sends OpenAI's token ids to every model, and cuts long texts in the middle of a character."""
    try:
        return b"".join([vocabulary[token] for token in ids]).decode(errors="replace")
    except IndexError:
        raise BadRequestError(
            f"input[{index}] has ids that are not OpenAI's. Send text.", param=f"input[{index}]"
        ) from None


def same_model(targets: list[Target]) -> list[Target]:
    """Vectors of different models cannot be compared, so an alias falls back only to its first model elsewhere."""
    name = targets[0].model.rpartition("/")[2].lower()
    return [target for target in targets if target.model.rpartition("/")[2].lower() == name]


def takes_token_ids(target: Target) -> bool:
    openais_own = target.model.rpartition("/")[2].startswith(("text-embedding-3", "text-embedding-ada"))
    return openais_own and target.provider.profile.embedding.takes_token_ids


def take_prefix(parameters: dict[str, Any], target: Target) -> str:
    """The text that `prompt_name` stands for in the configuration. Local models also have their own."""
    provider, name = target.provider, parameters.get("prompt_name")
    prompts = provider.model_settings(target.model).prompts or provider.settings.prompts
    if name is None or (provider.wire == "local" and name not in prompts):
        return ""
    if name not in prompts:
        known = ", ".join(prompts) or f"none; set {provider.name.upper()}_PROMPTS"
        raise BadRequestError(f"{target} has no prompt of that name (it has: {known}).", param="prompt_name")
    return prompts[parameters.pop("prompt_name")]


def estimate_tokens(item: Input) -> int:
    if not isinstance(item, str):
        return len(item)
    return (len(item) if item.isascii() else len(item.encode(errors="replace"))) // 3 + 1


def upstream_body(target: Target, inputs: list[Input], parameters: dict[str, Any]) -> dict[str, Any]:
    provider, body = target.provider, {**parameters, "input": inputs}
    names = provider.profile.embedding
    if provider.wire == "litellm":
        names = _NATIVE_TASKS.get(provider.name, Embedding(task=names.task))
    else:
        body |= names.encoding
    if "dimensions" in body:
        body[names.dimensions] = body.pop("dimensions")
    if (task := body.pop("input_type", None)) and names.task:
        body[names.task] = (
            names.query if task.lower() in _QUERIES else names.document if task.lower() in _DOCUMENTS else task
        )
    return body


def share_out(total: int, weights: list[int]) -> list[int]:
    """Whole shares in proportion to the weights. The largest remainders round up, so they sum exactly."""
    whole = sum(weights)
    parts = [divmod(total * weight, whole) for weight in weights]
    shares = [share for share, _ in parts]
    for index in sorted(range(len(parts)), key=lambda index: -parts[index][1])[: total - sum(shares)]:
        shares[index] += 1
    return shares
