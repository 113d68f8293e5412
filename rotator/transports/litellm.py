"""The transport for protocols that we do not implement ourselves, such as Bedrock's and Vertex's.

It serves chat, legacy completions and embeddings through litellm. No other module imports litellm.
"""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial
from typing import Any

import httpx
import orjson
from yarl import URL

from rotator.dialects import sse
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.inspector import is_error
from rotator.dialects.lenient import json_object
from rotator.dialects.stops import outcome_of
from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.model.request import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    VIA_HEADER,
    Reply,
    Request,
    to_json,
)
from rotator.providers.profiles import LITELLM_FIELDS
from rotator.routing.provider import Provider, Target
from rotator.transports import tap
from rotator.transports.addresses import with_users_headers
from rotator.transports.base import unusable
from rotator.transports.connections import Connections
from rotator.transports.http import HttpTransport

_FUNCTIONS = {CHAT: "acompletion", COMPLETIONS: "atext_completion", EMBEDDINGS: "aembedding"}
# Fields that change the form of the answer, so must not be dropped silently. Each maps to its value that has no effect.
_SHAPING_FIELDS = {
    "tools": None,
    "functions": None,
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "n": 1,
    "modalities": ["text"],
    "web_search_options": None,
}
# These headers of litellm's are dropped, since our HTTP client manages them.
_OWN_HEADERS = frozenset({"host", "content-length", "accept-encoding", "connection", "transfer-encoding"})


@cache
def _litellm() -> Any:
    """Imports and configures litellm, and returns the module. The first call blocks for seconds."""
    os.environ.update(
        LITELLM_MODE="PRODUCTION",  # otherwise litellm loads .env
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_HTTP2="False",  # litellm's HTTP/2 client would bypass the tap
        MAX_IMAGE_URL_DOWNLOAD_SIZE_MB="0",  # a caller must not make us fetch a URL
    )
    import litellm
    from litellm.llms.custom_httpx.aiohttp_transport import LiteLLMAiohttpTransport

    tap.install(LiteLLMAiohttpTransport)
    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").disabled = True  # its messages quote requests, and so keys
    # litellm imports much of itself on first use. Mock calls trigger that now, so that it cannot block the event loop.
    for stream in (False, True):
        with contextlib.suppress(Exception):
            messages = [{"role": "user", "content": "."}]
            list(litellm.completion("anthropic/none", messages, api_key="none", mock_response=".", stream=stream))
    import openai.resources  # noqa: F401

    return litellm


class LitellmTransport:
    """Uses litellm to write the provider's request and read its reply. Constructing one blocks for seconds."""

    def __init__(self, connections: Connections, http: HttpTransport) -> None:
        self._connections, self._http, self._litellm = connections, http, _litellm()

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        provider, model = target
        function, fields = _FUNCTIONS[request.route], LITELLM_FIELDS[request.route]
        # A copy, since litellm edits what it is given and a retry needs the original.
        arguments = orjson.loads(to_json({name: value for name, value in request.body.items() if name in fields}))
        streamed = bool(arguments.get("stream"))
        if streamed and request.route in (CHAT, COMPLETIONS):
            arguments["stream_options"] = {"include_usage": True}
        call_tap = tap.Tap(partial(self._carry, request, key, streamed))
        arguments |= _target_arguments(provider, request.route, model, key)

        with _tapped(call_tap):
            if request.route == CHAT:
                self._check_support(arguments)
            result = await getattr(self._litellm, function)(**arguments, max_retries=0, drop_params=True, timeout=86400)
            if not streamed:
                return Reply(call_tap.headers or {}, orjson.dumps(_plain(result, call_tap)))
        chunks = _Chunks(aiter(result), call_tap)
        return Reply(chunks.headers, source=chunks)

    def _check_support(self, arguments: dict[str, Any]) -> None:
        """Raises Failure for a field that shapes the answer, if litellm would leave it out for this model."""
        asked = [name for name, neutral in _SHAPING_FIELDS.items() if arguments.get(name) not in (None, [], neutral)]
        if not asked:
            return
        provider, _, model = arguments["model"].partition("/")
        supported = self._litellm.get_supported_openai_params(model=model, custom_llm_provider=provider)
        if lacking := [name for name in asked if supported is not None and name not in supported]:
            message = f"'{lacking[0]}' cannot be sent to this model (litellm does not support it there)."
            raise Failure.of(Kind.CALLER, message, code="unsupported_content")

    async def _carry(self, request: Request, key: Key, streamed: bool, outgoing: httpx.Request) -> Reply:
        """Sends the HTTP request that litellm built, through our own client."""
        headers = {name: value for name, value in outgoing.headers.items() if name not in _OWN_HEADERS}
        headers[VIA_HEADER] = self._http.via(request.headers)
        body = await self._connections.open(
            outgoing.method,
            URL(str(outgoing.url), encoded=True),
            with_users_headers(headers, key),
            outgoing.content or None,
        )
        if streamed and not body.headers.get("Content-Type", "").startswith("application/json"):
            return Reply(body.headers, source=body)
        content = await body.read_all(self._connections.reply_limit)
        if len(content) < 65536 and (is_error(whole := json_object(content)) or whole.get("choices") == []):
            raise unusable(content, body.headers)
        return Reply(body.headers, content)


def _target_arguments(provider: Provider, route: str, model: str, key: Key) -> dict[str, Any]:
    """Returns litellm's arguments for the model, the base URL and the key, with the provider's litellm options."""
    if "://" in model:  # for some providers, litellm would send the key there
        raise Failure.of(Kind.CALLER, "A model's name cannot be a URL. Set the provider's base URL instead.")
    name, strips = provider.litellm_name, provider.profile.litellm_strips
    if name == "custom_openai" and route in (EMBEDDINGS, COMPLETIONS):
        name = "openai"
    address = {option: value.get_secret_value() for option, value in provider.settings.litellm.items()}
    address["model"] = f"{name}/{model}"
    # Pass the base URL and the key explicitly where possible. Otherwise litellm reads them from the environment.
    if strips or provider.settings.api_base or provider.litellm_name in ("openai", "custom_openai"):
        address["api_base"] = provider.base.rstrip("/").removesuffix(strips)
    if key.secret or name in ("openai", "custom_openai"):
        address["api_key"] = key.secret or "none"
    return address


@contextlib.contextmanager
def _tapped(call_tap: tap.Tap) -> Iterator[None]:
    """Routes litellm's requests in this block through the tap, and turns any error into a Failure."""
    token = tap.current.set(call_tap)
    try:
        yield
        if call_tap.failure:
            raise call_tap.failure
    except BaseException as error:
        call_tap.close()
        if isinstance(error, Failure) or not isinstance(error, Exception):
            raise
        raise call_tap.failure or _as_failure(error, sent=call_tap.headers is not None) from None
    finally:
        tap.current.reset(token)


def _as_failure(error: Exception, *, sent: bool) -> Failure:
    """Returns the Failure for an error that the tap did not see: litellm could not build the request or read the reply.

    `sent` says whether the provider has answered.
    """
    message = str(error).split("Traceback")[0].strip()[:500]
    status = getattr(error, "status_code", None)
    if status in (401, 402, 403, 429) or (status == 400 and sent):
        return Failure(status, orjson.dumps({"message": message}))
    return Failure.of(Kind.EMPTY if sent else Kind.CALLER, f"Translation failed: {message}")


def _plain(value: Any, call_tap: tap.Tap) -> dict[str, Any]:
    """Converts a reply or a chunk from litellm into a plain dictionary in OpenAI's format."""
    if isinstance(value, dict):
        return dict(orjson.loads(to_json(value)))
    data: dict[str, Any] = value.model_dump(mode="json", exclude_none=True, warnings=False)
    for choice in dicts_in(data.get("choices")):
        choice.setdefault("finish_reason", None)
        native = as_dict(choice.get("provider_specific_fields")).get("native_finish_reason")
        _restore_reason(choice, native or (call_tap.stop_reason if len(data["choices"]) == 1 else None))
        as_dict(choice.get("message")).setdefault("content", None)
    return data


def _restore_reason(choice: dict[str, Any], native: object) -> None:
    """Restores the provider's reason for an abnormal stop, since litellm reports any unknown reason as "stop"."""
    if choice["finish_reason"] in ("stop", "tool_calls") and isinstance(native, str) and native:
        outcome = outcome_of(native)
        if outcome == "failed":
            raise Failure.of(Kind.EMPTY, f"The answer is unfinished. Its stop reason was {native[:100]}.")
        if outcome in ("length", "filtered"):
            choice["finish_reason"] = "length" if outcome == "length" else "content_filter"


class _Chunks:
    """A Source that converts litellm's stream of objects to server-sent events."""

    def __init__(self, chunks: AsyncIterator[Any], call_tap: tap.Tap) -> None:
        self._chunks, self._tap = chunks, call_tap
        self.headers: dict[str, str] = {}  # filled in by `read`, since some requests are not sent until then
        self.close = call_tap.close

    async def read(self) -> bytes:
        with _tapped(self._tap):
            chunk = await anext(self._chunks, None)
        if not self.headers:
            self.headers.update({name.lower(): value for name, value in (self._tap.headers or {}).items()})
        if chunk is None:
            return b""
        event = _plain(chunk, self._tap)
        if event.get("usage") and event.get("choices") and not INSPECTORS[CHAT].is_output(event):
            event["choices"] = []  # as in OpenAI's own usage chunk
        return sse.encode(event)
