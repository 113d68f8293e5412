"""Sends embedding calls over HTTP, on the OpenAI-compatible route or on the provider's native one."""

import asyncio

import orjson
from yarl import URL

from rotator.dialects.fields import as_dict
from rotator.dialects.native_vectors import NATIVE_ROUTES, NativeRoute
from rotator.model.key import Key
from rotator.model.request import VIA_HEADER, Reply, Request, to_json
from rotator.providers.embedding import embedding_profile
from rotator.routing.provider import Target
from rotator.transports.addresses import with_users_headers
from rotator.transports.base import unusable
from rotator.transports.connections import Connections
from rotator.transports.http import HttpTransport


class EmbeddingTransport:
    """Wraps the HTTP transport for embeddings.

    It uses a provider's native route if the provider has no other, or if the request names a task that only the native
    route accepts. The reply is then converted to OpenAI's format.
    """

    def __init__(self, connections: Connections, http: HttpTransport) -> None:
        self._connections, self._http = connections, http

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        provider, model = target
        profile = embedding_profile(provider.name, provider.wire, provider.base)
        only_gemini = provider.wire == "gemini"
        if not only_gemini and not (profile.native_base and profile.task in request.body):
            return await self._http.send(request, target, key)
        route = NATIVE_ROUTES["gemini" if only_gemini else provider.name]
        url = URL(f"{profile.native_base}/{route.path(model)}", encoded=True)
        headers = {"Content-Type": "application/json", VIA_HEADER: self._http.via(request.headers)}
        if key.secret:
            headers |= route.credentials(key.secret)
        sent = to_json(route.write(model, request.body["input"], request.body))
        body = await self._connections.open("POST", url, with_users_headers(headers, key), sent)
        content = await body.read_all(self._connections.reply_limit)
        try:
            translated = await asyncio.to_thread(_in_openai_format, route, content)
        except ValueError:
            raise unusable(content, body.headers) from None
        return Reply(body.headers, translated)


def _in_openai_format(route: NativeRoute, content: bytes) -> bytes:
    vectors, tokens = route.read(as_dict(orjson.loads(content)))
    if not vectors:
        raise ValueError("no vectors")
    # Serialise one row at a time, since orjson holds the GIL until it returns.
    rows = [orjson.Fragment(orjson.dumps({"embedding": vector})) for vector in vectors]
    return orjson.dumps({"data": rows, "usage": {"total_tokens": tokens}})
