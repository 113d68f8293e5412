"""Holds the HTTP state of one request, and builds the replies and headers that all routes share."""

import math
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import orjson
from aiohttp import web

from proxy.api.audiences import audience_of
from proxy.api.memory import Memory
from rotator import BadRequestError, RotatorError
from rotator.hosting import DIALECTS, Context, Request

# The Node SDK does not honour a longer wait, and would retry at once.
MAX_SDK_WAIT_SECONDS = 60
MAX_DROPPED = 32  # the most fields that x-rotator-dropped lists


class Exchange:
    """The HTTP side of a request: what came in, and the reply's headers and state."""

    def __init__(self, http: web.BaseRequest, context: Context, tail: str, memory: Memory) -> None:
        self.http, self.context, self.record, self.settings = http, context, context.record, context.settings
        self.tail = tail  # the part of the path after the route's prefix, such as a model's name
        self._memory = memory
        self.held = 0  # bytes of memory reserved for the body
        self.headers = {"x-request-id": context.record.id}  # of the reply
        self.started: web.StreamResponse | None = None  # set once the status has been sent

    def hold(self, size: int) -> None:
        """Reserves this many more bytes for the body. Raises RateLimitError if too much memory is in use."""
        self._memory.take(self.record.caller, size, self.settings.max_body_mb * 2**20)
        self.held += size

    def release(self) -> None:
        """Releases all the memory that `hold` reserved."""
        self._memory.give_back(self.record.caller, self.held)
        self.held = 0

    def request(self, body: dict[str, Any], size: int = 0) -> Request:
        """Returns the library's Request for this route, with the given body."""
        return Request(self.record.route, body, self.http.headers, size)

    def reply(self, body: bytes, content_type: str = "application/json", status: int = 200) -> web.Response:
        return web.Response(body=body, status=status, headers=self._headers(content_type))

    def json(self, data: Any) -> web.Response:
        return self.reply(orjson.dumps(data))

    async def start(self, content_type: str) -> web.StreamResponse:
        """Sends the status 200 and the headers, and returns the response to write the body to."""
        self.started = web.StreamResponse(headers=self._headers(content_type))
        await self.started.prepare(self.http)
        return self.started

    def error(self, error: RotatorError) -> web.Response:
        """Records the error, and returns its reply in the caller's dialect, with the headers that guide SDK retries."""
        self.record.error = error.code
        error = audience_of(self.record.route, self.http.headers).adapt_error(error)
        wait = error.retry_after
        if wait is not None:
            self.headers |= {"Retry-After": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1000))}
        is_lasting = error.code in ("no_usable_key", "timeout", "blocked", "rotator_loop")
        if (wait or 0) > MAX_SDK_WAIT_SECONDS or is_lasting or isinstance(error, BadRequestError):
            self.headers["x-should-retry"] = "false"
        return self.reply(orjson.dumps(DIALECTS[self.dialect].error_body(error)), status=error.status)

    @property
    def dialect(self) -> str:
        """The dialect in which the caller expects an error or a list of models."""
        route, http = self.record.route, self.http
        is_shared = route in ("models", "unknown")
        if route.startswith("messages") or (is_shared and "anthropic-version" in http.headers):
            return "messages"
        is_gemini = http.path.startswith("/v1beta/") or route.endswith(("Content", "Contents", "countTokens"))
        return "gemini" if is_gemini or (is_shared and "x-goog-api-key" in http.headers) else "chat"

    def _headers(self, content_type: str) -> dict[str, str]:
        headers, attempts = self.headers, self.record.attempts
        headers["Content-Type"] = content_type
        headers["x-rotator-attempts"] = str(len(attempts))
        if attempts:
            last = self.record.last_attempt
            headers["x-rotator-provider"], headers["x-rotator-key"] = last.provider, last.key
            headers["x-rotator-model"] = _as_header(last.target)
        if self.record.cache_age is not None:
            headers["x-rotator-cache"], headers["Age"] = "hit", str(int(self.record.cache_age))
            headers["x-rotator-model"] = _as_header(self.record.target)
        elif self.record.missed_cache:
            headers["x-rotator-cache"] = "miss"
        if self.record.dropped:  # the names come from the caller, so they are shortened and escaped
            names = (quote(name[:64], safe="[]", errors="replace") for name in self.record.dropped[:MAX_DROPPED])
            headers["x-rotator-dropped"] = ", ".join(names)
        return headers


@lru_cache(maxsize=1024)
def _as_header(model: str) -> str:
    """Returns a model's name percent-encoded for a header, since the name may come from the caller."""
    return quote(model, safe="/:@", errors="replace")
