"""How large a request may turn out, in the units that limits and prices count."""

from math import ceil

from rotator.dialects import requests
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.fields import as_count, as_dict
from rotator.model.request import Request
from rotator.model.usage import Size

DOCUMENTS_IN_A_SEARCH = 100  # as Cohere bills


def size_of(request: Request, prompt: int) -> Size:
    body = request.body
    if request.route not in INSPECTORS:
        return Size(prompt, units=units_of(request))
    answers = as_count(body.get("n") or as_dict(body.get("generationConfig")).get("candidateCount"))
    return Size(prompt, requests.output_tokens(body) or None, answers or 1)


def units_of(request: Request) -> int:
    """Images, characters or searches. On other routes the call is one unit, so that it is never taken for free."""
    body = request.body
    if request.route.startswith("images/"):
        stated = next((part.content for part in request.form or () if part.name == "n"), b"")
        return as_count(body.get("n")) or (int(stated) if stated.isdigit() and len(stated) < 6 else 1)
    if request.route == "audio/speech" and isinstance(text := body.get("input"), str):
        return len(text) or 1
    if request.route == "rerank" and isinstance(documents := body.get("documents"), list):
        return ceil(len(documents) / DOCUMENTS_IN_A_SEARCH) or 1
    return 1
