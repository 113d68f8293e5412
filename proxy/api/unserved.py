"""Answers a request for a route that the proxy does not have. For a provider's other APIs, it says what to use."""

import re

from rotator import BadRequestError

_INLINE = "Put a file's content in the request itself."
_HISTORY = "Use /v1/responses with previous_response_id."
_BATCH = "`rotator batch` runs a file of requests in that format."
_DIRECTLY = "Call the provider directly."
# Maps a pattern for the start of the path to the API's name, and to advice on what to use instead.
_APIS = {
    "files|uploads|upload": ("Files", _INLINE),
    "batches|messages/batches": ("Batch", _BATCH),
    "vector_stores|fileSearchStores": ("vector stores", "Use /v1/embeddings with an index of your own."),
    "conversations": ("Conversations", _HISTORY),
    "assistants|threads": ("Assistants", _HISTORY),
    "cachedContents": ("cached contents", "Send the whole prompt."),
    "api": ("Ollama", "Choose your client's OpenAI-compatible setting, with this proxy's /v1 as its base URL."),
    "realtime": ("Realtime", _DIRECTLY),
    "fine_tuning|tunedModels": ("fine-tuning", _DIRECTLY),
    "containers|evals|videos|skills|organization|images/variations": ("requested", _DIRECTLY),
}
_PATTERNS = {re.compile(rf"(/v\d\w*)*/({starts})(/|$)"): advice for starts, advice in _APIS.items()}


def no_such_route(path: str) -> BadRequestError:
    """Returns the 404 error for a path, with advice if the path belongs to a known API."""
    for pattern, (name, advice) in _PATTERNS.items():
        if pattern.match(path):
            return BadRequestError(
                f"The {name} API is not served by this proxy. {advice}", status=404, code="no_such_route"
            )
    message = "No such route. The base URL ends in /v1, and has chat/completions, embeddings, models and more."
    return BadRequestError(message, status=404, code="no_such_route")
