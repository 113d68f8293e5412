"""What the library returns: plain dictionaries whose fields can also be read as attributes.

The subclasses of `Fields` name the usual fields for type checkers. Any other field is there too, as `Any`.
"""

from typing import Any

import orjson

# Providers leave these out where OpenAI's SDK reads them as None.
_OPTIONAL = frozenset(
    {"content", "role", "tool_calls", "function_call", "function", "refusal", "reasoning", "reasoning_content"}
    | {"finish_reason", "logprobs", "usage", "id", "name", "arguments", "type", "system_fingerprint"}
    | {"prompt_tokens_details", "completion_tokens_details", "annotations", "audio", "parsed", "document"}
    | {"service_tier", "cached_tokens", "reasoning_tokens"}
)


class Fields(dict[str, Any]):
    """A JSON object that reads like one of the OpenAI SDK's."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in _OPTIONAL:
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return dict(self)

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return orjson.dumps(self, option=orjson.OPT_INDENT_2 if indent else None).decode()


class TokenUsage(Fields):
    """What a call was billed for."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Function(Fields):
    """The function that a tool call names, and its arguments as JSON."""

    name: str
    arguments: str


class ToolCall(Fields):
    """A model's request to use a tool."""

    id: str
    type: str
    function: Function


class Message(Fields):
    """A reply, or in a chunk the next piece of one."""

    role: str
    content: str | None
    refusal: str | None
    tool_calls: list[ToolCall] | None


class Choice(Fields):
    """One of a completion's replies."""

    index: int
    message: Message
    finish_reason: str | None


class Completion(Fields):
    """A whole chat completion."""

    id: str
    model: str
    choices: list[Choice]
    usage: TokenUsage | None


class ChunkChoice(Fields):
    """The next piece of one reply."""

    index: int
    delta: Message
    finish_reason: str | None


class Chunk(Fields):
    """One event of a streamed completion."""

    id: str
    model: str
    choices: list[ChunkChoice]
    usage: TokenUsage | None


class Embedding(Fields):
    """One input's vector. It is a string instead if base64 was asked for."""

    index: int
    embedding: list[float]


class EmbeddingList(Fields):
    """The vectors of a call, in the order of its inputs."""

    model: str
    data: list[Embedding]
    usage: TokenUsage


class RankedDocument(Fields):
    """How well the document at `index` answers the query."""

    index: int
    relevance_score: float


class Ranking(Fields):
    """The answer to a rerank call."""

    results: list[RankedDocument]


def wrap(value: Any) -> Any:
    """Converts the dictionaries in a JSON value to `Fields`, recursively."""
    if isinstance(value, dict):
        return Fields({name: wrap(item) for name, item in value.items()})
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [wrap(item) for item in value]
    return value
