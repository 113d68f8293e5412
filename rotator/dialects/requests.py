"""Finds what the pool needs to know of a request: its size, its kind and its conversation."""

import hashlib
from collections.abc import Iterator
from typing import Any

import orjson

from rotator.dialects.fields import as_count, as_dict, camel_keys, dicts_in
from rotator.errors import BadRequestError
from rotator.model.request import CHAT, COMPLETIONS, COUNT_TOKENS, GENERATE_CONTENT, MESSAGES, RESPONSES, Request

LONG_PROMPT = 4096  # bytes; providers cache nothing under about 1,024 tokens
IMAGE_TOKENS = 1000
SLICE = 2**17
LARGE = 8 * SLICE  # bytes of a request that is encoded a slice at a time
CAP_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_MAX_WALKED = 20_000
_MEDIA_URL_FIELDS = ("url", "image_url", "file_data", "audio_url", "video_url")
_ID_HEADERS = ("x-session-id", "session_id", "x-conversation-id", "session-id", "x-claude-code-session-id")
_ID_FIELDS = ("prompt_cache_key", "session_id", "user")
_TIERS = ("flex", "priority", "scale", "fast", "ultrafast")
_MEDIA_TYPES = ("image", "input_image", "input_audio", "audio", "video", "file", "input_file", "document")
_MEDIA_FIELDS = frozenset({"inlineData", "inline_data", "fileData", "file_data", *_MEDIA_URL_FIELDS})
_LAST_TURNS = 16
_REQUIRED: dict[str, tuple[str, tuple[type, ...]]] = {
    CHAT: ("messages", (list, tuple)),
    MESSAGES: ("messages", (list, tuple)),
    COUNT_TOKENS: ("messages", (list, tuple)),
    GENERATE_CONTENT: ("contents", (list, dict)),
    COMPLETIONS: ("prompt", (str, list)),
}


def check(request: Request) -> None:
    """Raises BadRequestError for the few faults that would waste a call or break our own handling.

    All other validation is left to the provider.
    """
    if required := _REQUIRED.get(request.route):
        name, types = required
        if not isinstance(value := request.body.get(name), types) or value == []:
            shape = "a string or list" if str in types else "a list"
            raise BadRequestError(f"'{name}' is required, as {shape} that is not empty.", param=name)
    if (stream := request.body.get("stream")) is not None and not isinstance(stream, bool):
        raise BadRequestError("'stream' must be true or false.", param="stream")


def prompt_tokens(request: Request) -> int:
    """Estimates a prompt's tokens, at four bytes each, with a flat amount for each inline image or file."""
    size = request.size
    if size > 4 * LONG_PROMPT:
        inline = [len(text) for _, field, text in _long_strings(request.body, LONG_PROMPT) if _is_media(field, text)]
        size += 4 * IMAGE_TOKENS * len(inline) - sum(inline)
    return max(size // 4, 1)


def _is_media(field: object, text: str) -> bool:
    """Returns whether a long string is encoded media. Its field counts too, since text can also lack spaces."""
    encoded = field == "data" or (field in _MEDIA_URL_FIELDS and text.startswith("data:"))
    return encoded and " " not in text[:1000]


def service_tier(body: dict[str, Any]) -> str:
    """Returns the tier that the request asks for, if that is one with limits of its own."""
    asked = body.get("service_tier") or body.get("speed")
    return asked if asked in _TIERS else ""


def features(body: dict[str, Any]) -> frozenset[str]:
    """Returns the features that the request uses and that some keys may lack.

    Only the last few turns are searched for media.
    """
    found = [name for name in ("stream", "tools") if body.get(name)]
    turns = body.get("messages") or body.get("input") or body.get("contents")
    for turn in turns[-_LAST_TURNS:] if isinstance(turns, list) else ():
        parts = turn.get("content") or turn.get("parts") if isinstance(turn, dict) else None
        if isinstance(parts, list) and any(map(_is_media_part, parts[:_LAST_TURNS])):
            return frozenset([*found, "media"])
    return frozenset(found)


def _is_media_part(part: object) -> bool:
    return isinstance(part, dict) and (part.get("type") in _MEDIA_TYPES or not _MEDIA_FIELDS.isdisjoint(part))


def output_tokens(body: dict[str, Any]) -> int:
    """Returns the request's output cap, in any dialect, or 0 if it has none."""
    asked = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
    config = body.get("generationConfig") or body.get("generation_config")
    return as_count(asked or (config and camel_keys(as_dict(config)).get("maxOutputTokens")))


def reasoning_level(body: dict[str, Any]) -> int:
    """Returns 0 if the request asks for no reasoning, 2 if it asks for much, and otherwise 1."""
    config = body.get("generationConfig") or body.get("generation_config")
    asked = body.get("reasoning_effort") or body.get("reasoning") or body.get("thinking")
    if not (asked := asked or (config and camel_keys(as_dict(config)).get("thinkingConfig"))):
        return 0
    fields = camel_keys(as_dict(asked))
    said = (
        asked,
        as_dict(body.get("output_config")).get("effort"),
        *map(fields.get, ("effort", "type", "thinkingLevel")),
    )
    words = {word.lower() for word in said if isinstance(word, str)}
    if words & {"none", "disabled"} or fields.get("thinkingBudget") == 0:
        return 0
    return 2 if words & {"high", "xhigh", "max"} else 1


def streams_arguments(request: Request) -> bool:
    """Returns whether the caller wants arguments as they come, and says so in Anthropic's, Google's or Z.ai's way."""
    body = request.body
    if body.get("tool_stream") or "fine-grained-tool-streaming" in request.headers.get("anthropic-beta", ""):
        return True
    if config := body.get("toolConfig") or body.get("tool_config"):
        calling = as_dict(camel_keys(as_dict(config)).get("functionCallingConfig"))
        return bool(camel_keys(calling).get("streamFunctionCallArguments"))
    return any(tool.get("eager_input_streaming") for tool in dicts_in(body.get("tools")))


def wants_logprobs(body: dict[str, Any]) -> bool:
    config = camel_keys(as_dict(camel_keys(body).get("generationConfig")))
    is_included = "logprobs" in str(body.get("include"))
    return bool(body.get("logprobs") or body.get("top_logprobs") or config.get("responseLogprobs") or is_included)


def with_cap(route: str, body: dict[str, Any], tokens: int) -> dict[str, Any]:
    """Returns a copy of the request with its output capped at `tokens`, in place of any cap that it has."""
    if route == GENERATE_CONTENT:
        body = camel_keys(body)
        return body | {
            "generationConfig": camel_keys(as_dict(body.get("generationConfig"))) | {"maxOutputTokens": tokens}
        }
    usual = "max_output_tokens" if route == RESPONSES else "max_tokens"
    return body | dict.fromkeys([name for name in CAP_FIELDS if name in body] or [usual], tokens)


def conversation(request: Request, caller: str, shortest: int = LONG_PROMPT) -> str | None:
    """Returns a name for the conversation that stays the same from turn to turn.

    A request of fewer than `shortest` bytes has one only if it gives an id.
    """
    body, given = request.body, None
    for name in _ID_HEADERS:
        given = given or request.headers.get(name)
    for name in _ID_FIELDS:
        given = given or body.get(name)
    if "metadata" in body:
        given = given or as_dict(body["metadata"]).get("user_id")
    if isinstance(given, str) and given:
        return digest(f"{caller}|{given[:2000]}")
    if request.size < shortest:
        return None
    turns = body.get("messages") or body.get("input") or body.get("prompt") or body.get("contents")
    opening = [body.get("system") or body.get("instructions") or as_dict(body.get("systemInstruction")).get("parts")]
    for turn in turns[:8] if isinstance(turns, list) else [turns]:
        opening.append(turn.get("content") or turn.get("parts") if isinstance(turn, dict) else turn)
        if as_dict(turn).get("role") == "user":
            break
    # Only the text is hashed, because clients move their cache markers from turn to turn.
    texts = [text for part in opening for text in ([p.get("text") for p in dicts_in(part)[:8]] or [part])]
    return digest("|".join(text[:2000] + text[-500:] for text in texts if isinstance(text, str)))


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def encode_ahead(body: dict[str, Any]) -> Iterator[None]:
    """Replaces very long strings with their encoded JSON, in place.

    It yields after each slice, because encoding them all at once would stall the event loop.
    """
    for holder, place, text in list(_long_strings(body, SLICE)):
        pieces = [b'"']
        for start in range(0, len(text), SLICE):
            pieces.append(orjson.dumps(text[start : start + SLICE])[1:-1])
            yield
        holder[place] = orjson.Fragment(b"".join([*pieces, b'"']))


def _long_strings(body: dict[str, Any], longer_than: int) -> Iterator[tuple[Any, Any, str]]:
    """Yields each long string as (the dict or list that holds it, its key or index there, the string)."""
    unread: list[Any] = [body]
    budget = _MAX_WALKED
    while unread and (budget := budget - len(holder := unread.pop())) >= 0:
        for place, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                unread.append(value)
            elif isinstance(value, str) and len(value) > longer_than:
                yield holder, place, value
