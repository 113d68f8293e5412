"""The one HTTP client. Each request is sent once, and whatever goes wrong becomes a Failure."""

import asyncio
import urllib.request
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from rotator.config.settings import Settings
from rotator.failures.rules import Kind
from rotator.failures.verdicts import ERROR_BYTES, Failure

_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Body:
    """An upstream reply that is still arriving."""

    __slots__ = ("_response", "headers", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response, self.status, self.headers = response, response.status, response.headers

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except _BROKEN as error:
            raise Failure.of(Kind.DOWN, f"The connection broke ({type(error).__name__}).") from None

    async def read_all(self, limit: float, *, truncate: bool = False) -> bytes:
        try:
            first = await self.read()
            if self._response.content.at_eof() and len(first) <= limit:
                return first
            content = bytearray(first)  # grows in place: joining tens of megabytes would stall the loop
            while len(content) <= limit and (piece := await self.read()):
                content += piece
            if len(content) > limit and not truncate:
                message = f"The reply is larger than {limit / 2**20:g} MB (ROTATOR_MAX_REPLY_MB)."
                raise Failure.of(Kind.BLOCKED, message)
            return bytes(content) if len(content) < 2**20 else content  # type: ignore[return-value]
        finally:
            self.close()

    def close(self) -> None:
        """Keeps the connection if the reply was read to its end, and otherwise drops it."""
        if self._response.content.is_eof():
            self._response.release()
        else:
            self._response.close()


class Connections:
    """The pooled connections to every provider.

    Requests go straight to aiohttp's connector. A ClientSession would add cookies, redirects and resending, none of
    which may happen to a key, costs a tenth of a fast call, and cannot say whether a connection was a kept one.
    """

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)
        self._loop = asyncio.get_running_loop()
        # The pool bounds concurrency.
        self._connector = aiohttp.TCPConnector(limit=0, ttl_dns_cache=60, keepalive_timeout=30)
        self._arriving: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._proxy_for = lru_cache(maxsize=256)(_proxy_for)
        # When a kept connection turns out to be dead, its host begins a new generation, and the old is dropped.
        self._generations: Counter[str | None] = Counter()
        self._born_in: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def configure(self, settings: Settings) -> None:
        self.reply_limit = settings.max_reply_mb * 2**20
        self._timeout = aiohttp.ClientTimeout(total=None, connect=settings.connect_timeout)

    async def open(self, method: str, url: URL, headers: Mapping[str, str], data: Any = None) -> Body:
        """A successful reply. Redirects are failures: following one would take the key along."""
        request = aiohttp.ClientRequest(
            method, url, headers=headers, data=data, loop=self._loop, proxy=self._proxy_for(url)
        )
        connection, kept = await self._connect(request)
        try:
            response = await _exchange(request, connection)
        except _BROKEN as error:
            if kept and isinstance(error, aiohttp.ClientConnectionError | ConnectionError):
                self._generations[url.host] += 1
                raise Failure.of(Kind.STALE, "A kept connection was closed before any reply.") from None
            raise Failure.of(Kind.DOWN, f"The connection broke ({type(error).__name__}).") from None
        if not response.content.is_eof():
            self._arriving.add(response)
        body = Body(response)
        if body.status >= 300:
            raise Failure(body.status, await body.read_all(ERROR_BYTES, truncate=True), body.headers)
        return body

    async def aclose(self) -> None:
        for response in list(self._arriving):  # closing the connector alone would leave their readers waiting
            response.close()
        await self._connector.close()

    async def _connect(self, request: aiohttp.ClientRequest) -> tuple[Connection, bool]:
        """A connection, and whether it has been used before."""
        while True:
            try:
                connection = await self._connector.connect(request, [], self._timeout)
            except _BROKEN as error:
                cause, host = (
                    getattr(error, "strerror", None) or type(error).__name__,
                    request.url.host_port_subcomponent,
                )
                raise Failure.of(Kind.UNREACHABLE, f"Cannot connect to {host} ({cause}).") from None
            generation, born_in = self._generations[request.url.host], self._born_in.get(connection.protocol)
            if born_in == generation:
                return connection, True
            if born_in is None:
                self._born_in[connection.protocol] = generation
                return connection, False
            connection.close()


async def _exchange(request: aiohttp.ClientRequest, connection: Connection) -> aiohttp.ClientResponse:
    """Send the request, and read as far as the reply's headers."""
    assert connection.protocol is not None
    connection.protocol.set_response_params(read_until_eof=True, read_bufsize=2**16)
    response = None
    try:
        response = await request.send(connection)
        return await response.start(connection)
    except BaseException:
        if response is not None:
            response.close()
        connection.close()
        raise


def _proxy_for(url: URL) -> URL | None:
    """aiohttp's own `trust_env` reads the environment and .netrc in a thread, on every request."""
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or ""):
        return None
    address = urllib.request.getproxies().get(url.scheme)
    return URL(address) if address else None
