"""Reads the bill in a reply of any route: its tokens by kind, its model, its service tier and its cost."""

import contextlib
import json
import re
from collections import Counter
from math import isfinite
from typing import Any

from rotator.dialects.events import Tokens
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.usage import chat_tokens, gemini_tokens, messages_tokens, responses_tokens
from rotator.model.usage import Bill, Item, Usage

MAX_NAME_LENGTH = 256
MAX_ITERATIONS = 100
MAX_USAGE_BYTES = 4096
TICKS_PER_DOLLAR = 10**10  # xAI states costs in ticks

# Where each item's count lies in `usage`.
_ITEM_PATHS = {
    "prompt_tokens_details": {"audio_tokens": Item.AUDIO_INPUT, "image_tokens": Item.IMAGE_INPUT},
    "input_tokens_details": {"audio_tokens": Item.AUDIO_INPUT, "image_tokens": Item.IMAGE_INPUT},
    "input_token_details": {"audio_tokens": Item.AUDIO_INPUT},
    "completion_tokens_details": {"audio_tokens": Item.AUDIO_OUTPUT, "image_tokens": Item.IMAGE_OUTPUT},
    "output_tokens_details": {"audio_tokens": Item.AUDIO_OUTPUT, "image_tokens": Item.IMAGE_OUTPUT},
    "cache_creation": {"ephemeral_1h_input_tokens": Item.LONG_CACHE_WRITE},
    "cache_write_tokens_details": {"ttl_12h_tokens": Item.LONG_CACHE_WRITE},
    "server_tool_use": {"web_search_requests": Item.SEARCH},
}
_GEMINI_ITEMS = {
    "promptTokensDetails": {"AUDIO": Item.AUDIO_INPUT, "IMAGE": Item.IMAGE_INPUT, "VIDEO": Item.VIDEO_INPUT},
    "cacheTokensDetails": {"AUDIO": Item.CACHED_AUDIO, "IMAGE": Item.CACHED_IMAGE},
    "candidatesTokensDetails": {"AUDIO": Item.AUDIO_OUTPUT, "IMAGE": Item.IMAGE_OUTPUT},
}
_OPTION_FIELDS = ("service_tier", "speed", "inference_geo")


def bill_in(event: Json) -> Bill | None:
    """Returns the bill in a reply or in one event of a stream, if it has one."""
    holder = (
        event if event.get("usage") else as_dict(event.get("message") or event.get("response") or event.get("x_groq"))
    )
    if usage := as_dict(holder.get("usage")):
        return _bill(usage, holder)
    return _gemini_bill(event) if "usageMetadata" in event else None


def usage_of_large_reply(content: bytes) -> Json:
    """Returns just the `usage` field of a reply that is too large to parse, such as images or vectors.

    Only the last few kilobytes are searched, and then the first few.
    """
    for part in (content[-MAX_USAGE_BYTES:], content[:MAX_USAGE_BYTES]):
        if found := re.search(r'"usage"\s*:\s*', text := part.decode(errors="replace")):
            with contextlib.suppress(ValueError, RecursionError):
                return {"usage": json.JSONDecoder().raw_decode(text, found.end())[0]}
    return {}


def merged(earlier: Bill | None, later: Bill) -> Bill:
    """Combines two bills from one stream. Each event may state a part of the bill, or the running total."""
    if earlier is None:
        return later
    return Bill(
        Usage._make(map(max, earlier.usage, later.usage)),
        Counter(earlier.items) | Counter(later.items),
        later.model or earlier.model,
        later.options or earlier.options,
        earlier.cost if later.cost is None else later.cost,
        later.others or earlier.others,
    )


def _bill(usage: Json, reply: Json) -> Bill:
    if "prompt_tokens" in usage:
        tokens = chat_tokens(usage)
    elif "input_tokens_details" in usage:
        tokens = responses_tokens(usage)
    elif "input_tokens" in usage or "output_tokens" in usage:
        tokens = messages_tokens(usage)
    else:
        tokens = Tokens(as_count(usage.get("total_tokens")))
    items = _items(usage)
    if tokens.reasoning:
        items[Item.REASONING] = tokens.reasoning
    if "output" in reply and (
        searches := sum(one.get("type") == "web_search_call" for one in dicts_in(reply["output"]))
    ):
        items[Item.SEARCH] = searches
    options = tuple(
        [text for name in _OPTION_FIELDS if (text := usage.get(name) or reply.get(name)) and type(text) is str]
    )
    bill = Bill(_as_usage(tokens), items, as_text(reply.get("model"))[:MAX_NAME_LENGTH], options, _stated_cost(usage))
    return _with_iterations(bill, iterations) if (iterations := dicts_in(usage.get("iterations"))) else bill


def _items(fields: Json) -> dict[Item, int]:
    items: dict[Item, int] = {}
    for name in _ITEM_PATHS.keys() & fields.keys():
        details = as_dict(fields[name])
        items |= {item: count for field, item in _ITEM_PATHS[name].items() if (count := as_count(details.get(field)))}
        if "cache_write_tokens_details" in details:
            items |= _items({"cache_write_tokens_details": details["cache_write_tokens_details"]})
    return items


def _with_iterations(bill: Bill, iterations: list[Json]) -> Bill:
    """Returns Anthropic's bill as the sum of its iterations, since its totals leave some of those out."""
    parts = [
        _bill(one | {"iterations": None}, one)._replace(options=bill.options) for one in iterations[:MAX_ITERATIONS]
    ]
    if sum(part.usage.total for part in parts) < bill.usage.total:  # only the work outside the totals is listed
        return bill._replace(others=tuple(parts))
    searches = {Item.SEARCH: bill.items.get(Item.SEARCH, 0)}
    last = parts[-1]
    return last._replace(items={**last.items, **searches}, model=last.model or bill.model, others=tuple(parts[:-1]))


def _stated_cost(usage: Json) -> float | None:
    """Returns the cost in dollars, if the reply states it as OpenRouter, Perplexity, DeepInfra or xAI does."""
    cost = usage.get("cost", usage.get("estimated_cost"))
    if cost is None:
        return ticks / TICKS_PER_DOLLAR if type(ticks := usage.get("cost_in_usd_ticks")) is int and ticks >= 0 else None
    parts: list[Any] = [cost.get("total_cost") if isinstance(cost, dict) else cost]
    if usage.get("is_byok"):  # the cost is only OpenRouter's fee, and the user's own provider bills the rest
        parts.append(as_dict(usage.get("cost_details")).get("upstream_inference_cost"))
    return sum(parts) if all(type(part) in (int, float) and isfinite(part) and part >= 0 for part in parts) else None


def _gemini_bill(reply: Json) -> Bill:
    usage = as_dict(reply["usageMetadata"])
    tokens = gemini_tokens(usage)
    items = Counter({Item.REASONING: tokens.reasoning})
    for name, by_modality in _GEMINI_ITEMS.items():
        for part in dicts_in(usage.get(name)):
            if item := by_modality.get(as_text(part.get("modality"))):
                items[item] += as_count(part.get("tokenCount"))
    items.subtract({Item.AUDIO_INPUT: items[Item.CACHED_AUDIO], Item.IMAGE_INPUT: items[Item.CACHED_IMAGE]})
    for candidate in dicts_in(reply.get("candidates")):
        if isinstance(queries := as_dict(candidate.get("groundingMetadata")).get("webSearchQueries"), list) and queries:
            items[Item.SEARCH], items[Item.SEARCHING_CALL] = items[Item.SEARCH] + len(queries), 1
    tier = as_text(usage.get("serviceTier") or usage.get("trafficType")).lower().removeprefix("on_demand_")
    return Bill(
        _as_usage(tokens), +items, as_text(reply.get("modelVersion"))[:MAX_NAME_LENGTH], (tier,) if tier else ()
    )


def _as_usage(tokens: Tokens) -> Usage:
    return Usage(tokens.input, tokens.output, tokens.cache_read, tokens.cache_written)
