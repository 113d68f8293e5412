"""Plain descriptions of the admin API's codes. The dashboard shows them, and its searches match them."""

WORDS = {
    # Why a key cannot take calls, or how an attempt ended.
    "ok": "Answered",
    "cancelled": "Cancelled",
    "error": "Failed in the proxy",
    "rate_limit": "Rate limited",
    "daily_quota": "Daily or monthly quota used up",
    "no_credit": "Out of credit",
    "bad_key": "Key rejected",
    "key_lacks_model": "No access to the model",
    "unknown_model": "No such model",
    "unaffordable": "Balance too low for the request",
    "other_account": "Refers to another account's data",
    "caller_error": "Request refused as invalid",
    "never_fits": "Too large for the key's limit",
    "batch_too_large": "Batch too large",
    "no_such_route": "No such route",
    "provider_down": "Provider down or overloaded",
    "unreachable": "Provider unreachable",
    "blocked": "Blocked by region, CDN or redirect",
    "bad_reply": "Unusable reply",
    "timeout": "Timed out",
    "loading": "The server was loading its model",
    "stale_connection": "A kept connection had closed",
    "failing": "Fails where other keys answer",
    "hanging": "Not answering",
    "unknown_price": "The model's price is unknown",
    "paused": "Paused",
    "busy": "Busy",
    # Why a request was refused.
    "rate_limit_exceeded": "No key was free in time",
    "no_usable_key": "Every key is rejected, out of credit or paused",
    "client_limit_exceeded": "The client reached its own limit",
    "model_not_allowed": "The client may not use this model",
    "model_not_found": "No key has this model",
    "invalid_api_key": "Wrong or missing proxy key",
    "invalid_request": "Invalid request",
    "invalid_json": "The body is not valid JSON",
    "method_not_allowed": "Wrong HTTP method",
    "request_too_large": "Request too large",
    "queue_full": "Too much work was queued",
    "foreign_origin": "Came from another machine or a web page",
    "rotator_loop": "A base URL leads back to this proxy",
    "provider_error": "The provider failed",
    "stream_interrupted": "The stream broke",
    "store_unavailable": "The state store was unreachable",
    "shutting_down": "The proxy was shutting down",
    "internal_error": "Failed in the proxy",
    "client_revoked": "The client's key was revoked",
}


def in_words(code: str | None) -> str:
    """Returns a code's description. An unknown code, such as a provider's, just has its underscores made spaces."""
    return WORDS.get(code, code.replace("_", " ")) if code else ""
