"""Chat and embeddings on the wires beyond our own four, such as Bedrock and Vertex. Only this imports litellm."""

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
# Fields that do more than tune, each with a value that asks for nothing.
_SHAPING_FIELDS = {
    "tools": None,
    "functions": None,
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "n": 1,
    "modalities": ["text"],
    "web_search_options": None,
}
_OWN_HEADERS = frozenset({"host", "content-length", "accept-encoding", "connection", "transfer-encoding"})


@cache
def _litellm() -> Any:
    os.environ.update(
        LITELLM_MODE="PRODUCTION",  # or it loads .env
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_HTTP2="False",  # that client would pass the tap by
        MAX_IMAGE_URL_DOWNLOAD_SIZE_MB="0",  # a caller must not make us fetch a URL
    )
    import litellm
    from litellm.llms.custom_httpx.aiohttp_transport import LiteLLMAiohttpTransport

    tap.install(LiteLLMAiohttpTransport)
    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").disabled = True  # its messages quote requests, and so keys
    # Much of it is imported on first use, which must not happen on the event loop either.
    for stream in (False, True):
        with contextlib.suppress(Exception):
            messages = [{"role": "user", "content": "."}]
            list(litellm.completion("anthropic/none", messages, api_key="none", mock_response=".", stream=stream))
    import openai.resources  # noqa: F401

    return litellm


class LitellmTransport:
    """Has litellm write the provider's request and read its reply. Making one takes seconds, and blocks."""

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
        line = tap.Tap(partial(self._carry, request, key, streamed))
        arguments |= _address(provider, request.route, model, key)

        with _tapped(line):
            if request.route == CHAT:
                self._check_support(arguments)
            result = await getattr(self._litellm, function)(**arguments, max_retries=0, drop_params=True, timeout=86400)
            if not streamed:
                return Reply(line.headers or {}, orjson.dumps(_plain(result, line)))
        chunks = _Chunks(aiter(result), line)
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


def _address(provider: Provider, route: str, model: str, key: Key) -> dict[str, Any]:
    if "://" in model:  # for some providers, litellm would send the key there
        raise Failure.of(Kind.CALLER, "A model's name cannot be a URL. Set the provider's base URL instead.")
    name, strips = provider.litellm_name, provider.profile.litellm_strips
    if name == "custom_openai" and route in (EMBEDDINGS, COMPLETIONS):
        name = "openai"
    address = {option: value.get_secret_value() for option, value in provider.settings.litellm.items()}
    address["model"] = f"{name}/{model}"
    # Said outright where possible, or litellm reads a base URL and a key from the environment.
    if strips or provider.settings.api_base or provider.litellm_name in ("openai", "custom_openai"):
        address["api_base"] = provider.base.rstrip("/").removesuffix(strips)
    if key.secret or name in ("openai", "custom_openai"):
        address["api_key"] = key.secret or "none"
    return address


@contextlib.contextmanager
def _tapped(line: tap.Tap) -> Iterator[None]:
    token = tap.current.set(line)
    try:
        yield
        if line.failure:
            raise line.failure
    except BaseException as error:
        line.close()
        if isinstance(error, Failure) or not isinstance(error, Exception):
            raise
        raise line.failure or _explain(error, sent=line.headers is not None) from None
    finally:
        tap.current.reset(token)


def _explain(error: Exception, *, sent: bool) -> Failure:
    """A failure that did not pass the tap: litellm could not build the request, or read the reply."""
    message = str(error).split("Traceback")[0].strip()[:500]
    status = getattr(error, "status_code", None)
    if status in (401, 402, 403, 429) or (status == 400 and sent):
        return Failure(status, orjson.dumps({"message": message}))
    return Failure.of(Kind.EMPTY if sent else Kind.CALLER, f"Translation failed: {message}")


def _plain(value: Any, line: tap.Tap) -> dict[str, Any]:
    if isinstance(value, dict):
        return dict(orjson.loads(to_json(value)))
    data: dict[str, Any] = value.model_dump(mode="json", exclude_none=True, warnings=False)
    for choice in dicts_in(data.get("choices")):
        choice.setdefault("finish_reason", None)
        native = as_dict(choice.get("provider_specific_fields")).get("native_finish_reason")
        _restore_reason(choice, native or (line.stop_reason if len(data["choices"]) == 1 else None))
        as_dict(choice.get("message")).setdefault("content", None)
    return data


def _restore_reason(choice: dict[str, Any], native: object) -> None:
    """Puts back the provider's reason for an unclean stop. litellm reports any that it does not know as "stop"."""
    if choice["finish_reason"] in ("stop", "tool_calls") and isinstance(native, str) and native:
        outcome = outcome_of(native)
        if outcome == "failed":
            raise Failure.of(Kind.EMPTY, f"The answer is unfinished. Its stop reason was {native[:100]}.")
        if outcome in ("length", "filtered"):
            choice["finish_reason"] = "length" if outcome == "length" else "content_filter"


class _Chunks:
    """litellm's stream of objects, as server-sent events."""

    def __init__(self, chunks: AsyncIterator[Any], line: tap.Tap) -> None:
        self._chunks, self._line = chunks, line
        self.headers: dict[str, str] = {}  # some requests are not sent until the first read
        self.close = line.close

    async def read(self) -> bytes:
        with _tapped(self._line):
            chunk = await anext(self._chunks, None)
        if not self.headers:
            self.headers.update({name.lower(): value for name, value in (self._line.headers or {}).items()})
        if chunk is None:
            return b""
        event = _plain(chunk, self._line)
        if event.get("usage") and event.get("choices") and not INSPECTORS[CHAT].is_output(event):
            event["choices"] = []  # as in OpenAI's own usage chunk
        return sse.encode(event)
