"""Works out how large a call may turn out, in the units that limits and prices count."""

import contextlib
import re
from math import ceil
from typing import Any

from rotator.dialects import requests
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.dialects.fields import as_count, as_dict, as_text, camel_keys, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.side_effects import is_hosted
from rotator.dialects.state import is_reference
from rotator.limits.estimate import MAX_ERROR
from rotator.model.request import COMPACT, COMPLETIONS, Request
from rotator.model.usage import Item, Size

DOCUMENTS_IN_A_SEARCH = 100  # Cohere bills a rerank as one search for every 100 documents
MAX_IMAGE_TOKENS = 50_000  # gpt-4o-mini counts nearly this many for a large image
MAX_OTHER_MODELS = 32

# Matches the fields and types that let a prompt hold far more tokens than its bytes suggest, such as a stored file.
_OPEN_ENDED = re.compile(
    rb'"(?:file_?(?:id|url|data|uri)|previous_response_id|conversation|thread|cached_?content|container|mcp_servers'
    rb'|plugins|preset|web_search_options|input_audio|(?:audio|video)_url|prompt(?=":\{))":(?!null)'
    rb'|"type":"document"|"mime_?type":"(?!image/|text/)',
    re.IGNORECASE,
)
_IMAGE = re.compile(rb'"type":"(?:input_)?image|"mime_?type":"image/', re.IGNORECASE)


def rough_size(request: Request, prompt: int) -> Size:
    """Returns only the parts of the size that are needed to price a call after it ends. It is quick to compute."""
    body = request.body
    if request.route not in INSPECTORS and request.route != COMPACT:
        return Size(0) if request.route in COUNTING else Size(prompt, units=_units_of(request))
    tier = requests.service_tier(body)
    others = _other_models(body) if "models" in body or "fallbacks" in body else ()
    return Size(prompt, None, options=(tier,) if tier else (), other_models=others)


def full_size(request: Request, prompt: int, *, has_own_cap: bool) -> Size:
    """Returns the size of a request as its provider will get it, with the upper bounds that a reservation needs.

    `has_own_cap` is False if any output cap in the request was added by translation, not set by the caller.
    """
    size, body = rough_size(request, prompt), request.body
    if request.route not in INSPECTORS and request.route != COMPACT:
        uploaded = sum(len(part.content) for part in request.form or ())
        # Images and transcripts may be priced by tokens that no cap bounds.
        output = None if request.form is not None or request.route.startswith("images/") else 0
        return size._replace(
            output=output, answers=size.units if output is None else 1, max_prompt=MAX_ERROR * prompt + uploaded
        )
    config, content = camel_keys(as_dict(camel_keys(body).get("generationConfig"))), request.json()
    hops, has_hosted_tools = dicts_in(body.get("fallbacks")), any(map(is_hosted, dicts_in(body.get("tools"))))
    caps = [_count(body.get(name)) for name in requests.CAP_FIELDS] + [_count(config.get("maxOutputTokens"))]
    has_references = any(map(is_reference, dicts_in(body.get("input"))))
    is_open_ended = has_hosted_tools or has_references or bool(_OPEN_ENDED.search(content))
    advisors = [as_text(tool["model"]) for tool in dicts_in(body.get("tools")) if tool.get("model")]
    named = (body.get("service_tier"), body.get("serviceTier"), body.get("speed"), body.get("inference_geo"))
    return size._replace(
        output=max(caps + [_count(hop.get("max_tokens")) for hop in hops]) if has_own_cap and any(caps) else None,
        answers=_prompts_in(request)
        * max(1, *map(_count, (body.get("n"), body.get("best_of"), config.get("candidateCount")))),
        max_prompt=None if is_open_ended else MAX_ERROR * prompt + MAX_IMAGE_TOKENS * len(_IMAGE.findall(content)),
        takes_cap=request.route != COMPACT,
        items=_possible_items(body, config, content, is_open_ended=is_open_ended),
        options=tuple(
            dict.fromkeys(
                text.lower() for text in (*named, *(hop.get("speed") for hop in hops)) if isinstance(text, str)
            )
        ),
        other_models=(*size.other_models, *advisors)[:MAX_OTHER_MODELS],
        rounds=1 + (len(hops) or bool(body.get("fallbacks"))),
    )


def _other_models(body: Json) -> tuple[str, ...]:
    """Returns a request's OpenRouter or Anthropic fallback models. "?" stands for any that the provider picks."""
    named = [
        entry
        for name in ("models", "fallbacks")
        if (given := body.get(name))
        for entry in (given if isinstance(given, list) else ["?"])
    ]
    if len(named) > MAX_OTHER_MODELS:
        return ("?",)
    return tuple(as_text(as_dict(entry).get("model") or entry)[:256] or "?" for entry in named)


def _possible_items(body: Json, config: Json, content: bytes, *, is_open_ended: bool) -> frozenset[Item]:
    items = {Item.REASONING, Item.IMAGE_INPUT, Item.IMAGE_OUTPUT}
    if is_open_ended:
        items |= {Item.AUDIO_INPUT, Item.VIDEO_INPUT, Item.SEARCH}
    if b'"ttl":' in content:
        items.add(Item.LONG_CACHE_WRITE)
    if "audio" in str(body.get("modalities") or config.get("responseModalities")).lower():
        items.add(Item.AUDIO_OUTPUT)
    return frozenset(items)


def _prompts_in(request: Request) -> int:
    prompts = request.body.get("prompt") if request.route == COMPLETIONS else None
    return len(prompts) if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else 1


def _count(value: Any) -> int:
    """Parses a count in any form that some provider accepts, such as 5.0 or "5". Returns 0 for anything else."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return as_count(ceil(float(value)))
    return 0


def _units_of(request: Request) -> int:
    """Returns the number of images, characters or searches. Other routes count one unit, so no call is free."""
    body = request.body
    if request.route.startswith("images/"):
        return (
            _count(body.get("n") or next((part.content[:9] for part in request.form or () if part.name == "n"), 1)) or 1
        )
    if request.route == "audio/speech" and isinstance(text := body.get("input"), str):
        return len(text) or 1
    if request.route == "rerank" and isinstance(documents := body.get("documents"), list):
        return ceil(len(documents) / DOCUMENTS_IN_A_SEARCH) or 1
    return 1
