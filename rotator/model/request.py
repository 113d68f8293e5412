"""A request as the library sees it, and the reply that a transport gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import orjson

from rotator.errors import BadRequestError

CHAT = "chat/completions"
COMPLETIONS = "completions"
MESSAGES = "messages"
COUNT_TOKENS = "messages/count_tokens"
RESPONSES = "responses"
GENERATE_CONTENT = "generateContent"
COUNT_CONTENT = "countTokens"
EMBEDDINGS = "embeddings"
INPUT_TOKENS, COMPACT = "responses/input_tokens", "responses/compact"
RESPONSES_ROUTES = (RESPONSES, INPUT_TOKENS, COMPACT)  # requests on these may refer to stored responses

# On these routes a request may omit the model. It is then given DEFAULT_MODEL, and no model is sent to the provider.
OPTIONAL_MODEL_ROUTES, DEFAULT_MODEL = ("moderations", "images/generations", "images/edits"), "(default)"

# Tells a proxy that a request has already passed through it.
VIA_HEADER = "x-rotator-via"


class Upload(NamedTuple):
    """One part of a multipart form, held in memory so that it can be sent again."""

    name: str
    content: bytes
    filename: str | None
    content_type: str | None


@dataclass(slots=True)
class Request:
    """A caller's request, with its body in the dialect of its route."""

    route: str  # the path under /v1/
    body: dict[str, Any]
    headers: Mapping[str, str] = field(default_factory=dict)  # only a few named ones are ever read
    size: int = 0  # of the body as JSON, if known
    form: list[Upload] | None = None

    def json(self) -> bytes:
        return to_json(self.body)


class Source(Protocol):
    """An upstream stream of server-sent events."""

    async def read(self) -> bytes:
        """Returns the next bytes, or empty bytes at the end. Raises Failure if the stream breaks."""

    def close(self) -> None:
        """Drops the upstream request. A read that is under way then fails."""


@dataclass(slots=True)
class Reply:
    """A provider's successful reply, whole or still arriving."""

    headers: Mapping[str, str]
    body: bytes = b""
    source: Source | None = None  # in place of `body`, for a stream


def to_json(value: Any) -> bytes:
    """Serialises a value, which may hold pydantic models. Raises BadRequestError if that is not possible."""
    try:
        return orjson.dumps(value, default=lambda model: model.model_dump(exclude_none=True))
    except orjson.JSONEncodeError as error:
        cause = "it is nested more than 254 deep" if "Recursion" in str(error) else error
        raise BadRequestError(f"The request cannot be sent as JSON: {cause}.") from None
