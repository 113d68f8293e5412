"""Adapts a Gemini request, relayed or translated, to what its target accepts. Unknown fields are kept."""

from typing import Any

from rotator.dialects import opaque
from rotator.dialects.fields import as_dict
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json

_SIGNATURE_FIELDS = ("thoughtSignature", "thought_signature")


def fit(request: Json, fitting: Fitting) -> Json:
    """Returns a copy of the request that the target accepts, and records dropped fields on `fitting`."""
    body = {**request, "model": fitting.model}
    for name in ("generationConfig", "generation_config"):
        if config := as_dict(body.get(name)):
            body[name] = dict(config)
            fitting.cap_output(body[name], "maxOutputTokens")
            fitting.cap_output(body[name], "max_output_tokens")
    if isinstance(contents := body.get("contents"), list):
        fitted = (_content(content, fitting) for content in contents)
        body["contents"] = [content for content in fitted if content is not None]
    return body


def _content(content: Any, fitting: Fitting) -> Any:
    """Returns a turn without other providers' signatures, or None if nothing else was in it.

    If the turn's first function call is left with no signature, it gets Gemini's placeholder.
    """
    if not isinstance(content, dict) or content.get("role") != "model" or not isinstance(content.get("parts"), list):
        return content
    parts = []
    called = False
    for part in content["parts"]:
        if isinstance(part, dict):
            signature = part.get("thoughtSignature") or part.get("thought_signature")
            if signature and not fitting.owns_state(signature, "gemini"):
                part, signature = {name: value for name, value in part.items() if name not in _SIGNATURE_FIELDS}, None
                if not any(part.values()):
                    continue
            if not called and (part.get("functionCall") or part.get("function_call")):
                called = True  # Gemini 3 wants a signature on the first call of each step
                part = part if signature else part | {"thoughtSignature": opaque.NO_SIGNATURE}
        parts.append(part)
    return content | {"parts": parts} if parts else None
