"""Reads the token counts from each dialect's usage object."""

from rotator.dialects.events import Tokens
from rotator.dialects.fields import as_count, as_dict
from rotator.dialects.form import Json

BYTES_PER_TOKEN = 4  # for estimates


def chat_tokens(usage: Json) -> Tokens:
    prompt = as_count(usage.get("prompt_tokens"))
    written = as_count(usage.get("completion_tokens"))
    # Gemini's and xAI's reasoning shows only in the total.
    output = max(written, as_count(usage.get("total_tokens")) - prompt)
    details = as_dict(usage.get("prompt_tokens_details"))
    cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
    stored = details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")
    reasoning = as_count(as_dict(usage.get("completion_tokens_details")).get("reasoning_tokens"))
    return Tokens(prompt, output, as_count(cached), as_count(stored), reasoning or output - written)


def responses_tokens(usage: Json) -> Tokens:
    details = as_dict(usage.get("input_tokens_details"))
    return Tokens(
        as_count(usage.get("input_tokens")),
        as_count(usage.get("output_tokens")),
        as_count(details.get("cached_tokens")),
        as_count(details.get("cache_write_tokens")),
        as_count(as_dict(usage.get("output_tokens_details")).get("reasoning_tokens")),
    )


def messages_tokens(usage: Json) -> Tokens:
    read, written = as_count(usage.get("cache_read_input_tokens")), as_count(usage.get("cache_creation_input_tokens"))
    thinking = as_count(as_dict(usage.get("output_tokens_details")).get("thinking_tokens"))
    fresh, output = as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens"))
    return Tokens(fresh + read + written, output, read, written, thinking)


def gemini_tokens(usage: Json) -> Tokens:
    prompt = as_count(usage.get("promptTokenCount")) + as_count(usage.get("toolUsePromptTokenCount"))
    thoughts = as_count(usage.get("thoughtsTokenCount"))
    output = as_count(usage.get("candidatesTokenCount")) + thoughts
    return Tokens(prompt, output, as_count(usage.get("cachedContentTokenCount")), reasoning=thoughts)
