"""Parses an embedding request. Everything in it is checked before anything is sent."""

import asyncio
import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

from rotator.dialects.edits import DESTINATION_FIELDS
from rotator.dialects.vectors import DOCUMENT, QUERY, prompt_for
from rotator.embeddings.body import Content, profile_of, takes_token_ids
from rotator.errors import BadRequestError
from rotator.model.request import to_json
from rotator.providers.bundled import vocabulary
from rotator.routing.provider import Target

MAX_INPUTS = 65_536
MAX_PARAMETER_BYTES = 65_536  # parameters are limited because every upstream call repeats them

_YIELD_EVERY = 100_000  # roughly the bytes of input to read before yielding to the event loop
_DIMENSIONS = ("dimensions", "output_dimension", "outputDimensionality", "output_dimensionality")
_TASKS = ("input_type", "task", "task_type", "taskType")
_QUERIES = ("query", "search_query", "retrieval.query", "retrieval_query")
_DOCUMENTS = ("document", "passage", "search_document", "retrieval.passage", "retrieval_document")
# These fields set the format of our reply. We apply them ourselves, and do not pass them to the provider.
_FORMATS = {"encoding_format", "embedding_type", "embedding_types", "output_dtype", "embed_dtype", "endianness"}
_NOT_PARAMETERS = DESTINATION_FIELDS | _FORMATS | {"model", "input", "stream"}
_FLOAT_TYPES = {"float32": "f4", "float16": "f2"}
_BYTE_ORDERS = {"native": "<", "little": "<", "big": ">"}


@dataclass(slots=True)
class EmbeddingRequest:
    """A request's fields, whichever provider's names it used for them."""

    inputs: list[Any]  # not yet checked
    token_ids: bool
    parameters: dict[str, Any]  # with `dimensions` and `input_type` under those names
    user: Any  # kept out of `parameters`, since it does not affect the vectors
    packing: str | None  # the numpy type in which the caller wants base64, or None for numbers

    @property
    def whole(self) -> bool:
        """Whether the inputs affect each other's vectors, so that they must all go in one call."""
        return bool(self.parameters.get("late_chunking"))


@dataclass(slots=True)
class InputText:
    """One distinct input of a request."""

    digest: bytes
    content: Content
    index: int  # of its first occurrence in the request

    def estimate_tokens(self) -> int:
        if not isinstance(self.content, str):
            return len(self.content)
        size = len(self.content) if self.content.isascii() else len(self.content.encode())
        return size // 3 + 1


def read_request(body: dict[str, Any]) -> EmbeddingRequest:
    inputs, parameters = _listed(body.get("input")), _parameters(body)
    user = parameters.pop("user", None)
    return EmbeddingRequest(inputs, not isinstance(inputs[0], str), parameters, user, _packing(body))


def take_prefix(parameters: dict[str, Any], target: Target) -> str:
    """Returns the configured prompt to put before each text, or "" if there is none.

    `prompt_name` chooses it, or else `input_type` does. What has been applied here is removed from `parameters`. A
    local model applies the prompts from its own files itself.
    """
    provider = target.provider
    prompts = provider.model_settings(target.model).prompts or provider.settings.prompts
    name = parameters.get("prompt_name", prompt_for(parameters.get("input_type"), prompts))
    if name is None or (provider.wire == "local" and name not in prompts):
        return ""
    if name not in prompts:
        known = ", ".join(prompts) or f"none; set {provider.name.upper()}_PROMPTS"
        raise BadRequestError(f"{target} has no prompt of that name (it has: {known}).", param="prompt_name")
    parameters.pop("prompt_name", None)
    if provider.wire == "local":
        parameters.pop("input_type", None)  # otherwise the model would add its own prompt too
    return prompts[name]


async def read_texts(
    request: EmbeddingRequest, targets: list[Target], prefix: str, space: bytes
) -> tuple[dict[bytes, InputText], list[bytes]]:
    """Checks the inputs. Returns the distinct texts by their digests, and the digest of each input in order.

    A digest begins with `space`. In a `whole` request it is just the input's index, so no inputs are merged.
    """
    must_decode = request.token_ids and (prefix or not all(map(takes_token_ids, targets)))
    words = await asyncio.to_thread(vocabulary) if must_decode else None
    takes_empty, whole = profile_of(targets[0]).takes_empty, request.whole
    texts: dict[bytes, InputText] = {}
    digests, work = [], 0
    for index, given in enumerate(request.inputs):
        content = _checked(given, index, request.token_ids)
        if words and not isinstance(content, str):
            content = _decoded(content, index, words)
        if isinstance(content, str):
            content = prefix + content
        if not content and not takes_empty:
            raise _bad_input(index, f"is empty, which {targets[0]} refuses")
        digest = index.to_bytes(4) if whole else space + _hashed(content, index)
        if digest not in texts:
            texts[digest] = InputText(digest, content, index)
        digests.append(digest)
        work += 200 + len(given) * (10 if request.token_ids else 1)
        if work > _YIELD_EVERY:
            work = 0
            await asyncio.sleep(0)
    return texts, digests


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple) or not given:
        message = "'input' must be a string, a list of strings, or token ids, and not empty."
        raise BadRequestError(message, param="input")
    if type(given[0]) is int:
        return [given]
    if len(given) > MAX_INPUTS:
        raise BadRequestError(f"'input' has {len(given)} items; the limit is {MAX_INPUTS}.", status=413, param="input")
    return list(given)


def _parameters(body: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in body.items() if name not in _NOT_PARAMETERS and value is not None}
    if len(to_json(given)) > MAX_PARAMETER_BYTES:
        message = f"The fields besides 'input' may take {MAX_PARAMETER_BYTES} bytes in all."
        raise BadRequestError(message, status=413, code="request_too_large")
    parameters = {_canonical_name(name): value for name, value in given.items()}
    width = parameters.get("dimensions", 1)
    if type(width) is not int or not 0 < width <= 2**20:
        raise BadRequestError("'dimensions' must be a whole number above zero.", param="dimensions")
    for name in ("input_type", "prompt_name"):
        if not isinstance(parameters.get(name, ""), str):
            raise BadRequestError(f"'{name}' must be a string.", param=name)
    if task := parameters.pop("input_type", None):
        parameters["input_type"] = _canonical_task(task)
    return parameters


def _packing(body: dict[str, Any]) -> str | None:
    if body.get("output_dtype") not in (None, "float"):
        raise BadRequestError("Only float vectors are supported.", param="output_dtype")
    if body.get("embedding_types") not in (None, ["float"]):
        raise BadRequestError("Only float vectors are supported.", param="embedding_types")
    encoding = body.get("encoding_format") or body.get("embedding_type") or "float"
    if encoding == "float":
        return None
    if encoding != "base64":
        raise BadRequestError("'encoding_format' must be float or base64.", param="encoding_format")
    return _chosen(body, "endianness", _BYTE_ORDERS) + _chosen(body, "embed_dtype", _FLOAT_TYPES)


def _chosen(body: dict[str, Any], name: str, choices: dict[str, str]) -> str:
    """Returns what the value of the field `name` maps to in `choices`. The first choice is the default."""
    given = body.get(name) or next(iter(choices))
    if not isinstance(given, str) or given not in choices:
        raise BadRequestError(f"'{name}' must be {' or '.join(choices)}.", param=name)
    return choices[given]


def _canonical_task(task: str) -> str:
    if task.lower() in _QUERIES:
        return QUERY
    return DOCUMENT if task.lower() in _DOCUMENTS else task


def _canonical_name(name: str) -> str:
    if name in _DIMENSIONS:
        return "dimensions"
    return "input_type" if name in _TASKS else name


def _checked(given: Any, index: int, token_ids: bool) -> Content:
    if not token_ids:
        if isinstance(given, str):
            return given
        raise _bad_input(index, "is not a string")
    if isinstance(given, list) and set(map(type, given)) == {int} and 0 <= min(given) <= max(given) < 2**31:
        return given
    raise _bad_input(index, "is not a list of token ids")


def _decoded(ids: list[int], index: int, words: list[bytes]) -> str:
    """Decodes OpenAI's token ids to text, since LangChain sends them to every model.

    Invalid UTF-8 is replaced, because LangChain also cuts long texts in the middle of a character.
    """
    try:
        return b"".join([words[token] for token in ids]).decode(errors="replace")
    except IndexError:
        raise _bad_input(index, "has ids that are not OpenAI's. Send text") from None


def _hashed(content: Content, index: int) -> bytes:
    try:
        # The byte FF never occurs in UTF-8, so token ids cannot have the same hash as a text.
        data = content.encode() if isinstance(content, str) else b"\xff" + array("I", content).tobytes()
    except UnicodeEncodeError:
        raise _bad_input(index, "is not valid Unicode") from None
    return hashlib.sha256(data).digest()[:20]


def _bad_input(index: int, problem: str) -> BadRequestError:
    return BadRequestError(f"input[{index}] {problem}.", param=f"input[{index}]")
