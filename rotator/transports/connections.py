"""The one HTTP client. Each request is sent once, and whatever goes wrong becomes a Failure."""

import asyncio
import io
import ssl
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from rotator.config.settings import Settings
from rotator.errors import ConfigError
from rotator.failures.classify import ERROR_BYTES, Failure
from rotator.failures.rules import Kind
from rotator.model.request import VIA_HEADER
from rotator.transports import network
from rotator.transports.exchanges import SMALL, Response, exchange, post_small
from rotator.transports.wiretap import TappedCall, Wiretap

MAX_WAYS = 1024
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Body:
    """An upstream reply that is still arriving."""

    __slots__ = ("_response", "headers", "status")

    def __init__(self, response: Response) -> None:
        self._response, self.status, self.headers = response, response.status, response.headers
        # We always read all that is buffered. Below this mark aiohttp restarts its parser for each HTTP chunk.
        response.content._low_water = 1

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
        if not self._response.content.is_eof():
            self._response.close()


class _TappedBody(Body):
    """A reply that is also shown to the user."""

    __slots__ = ("_call",)

    def __init__(self, response: Response, call: TappedCall) -> None:
        super().__init__(response)
        self._call = call
        call.answered(self.status, self.headers)

    async def read(self) -> bytes:
        piece = await super().read()
        self._call.received(piece)
        return piece

    def close(self) -> None:
        super().close()
        self._call.ended()


class _Route(NamedTuple):
    """How one URL is reached."""

    connector: aiohttp.TCPConnector
    proxy: URL | None  # one for HTTP
    tls: ssl.SSLContext | bool
    through: str | None  # any forward proxy, as messages name it
    post: aiohttp.ClientRequest | None  # a model for `post_small`, unless the URL or a proxy asks for more


class Connections:
    """The pooled connections to every provider.

    Requests go straight to aiohttp's connector. A ClientSession would add cookies, redirects and resending, none of
    which may happen to a key, costs a tenth of a fast call, and cannot say whether a connection was a kept one.
    """

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)
        self._loop = asyncio.get_running_loop()
        self.wiretap: Wiretap | None = None
        self._connectors: dict[URL | None, aiohttp.TCPConnector] = {}  # by SOCKS proxy
        self._ways: dict[URL, _Route] = {}
        self._tls: ssl.SSLContext | None = None
        self._loading_tls = asyncio.Lock()
        self._arriving: WeakSet[Response] = WeakSet()
        # When a kept connection turns out to be dead, its host begins a new generation, and the old is dropped.
        self._generations: Counter[str | None] = Counter()
        self._born_in: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def configure(self, settings: Settings) -> None:
        self.reply_limit = settings.max_reply_mb * 2**20
        self._timeout = aiohttp.ClientTimeout(total=None, connect=settings.connect_timeout)

    async def open(self, method: str, url: URL, headers: Mapping[str, str], data: Any = None) -> Body:
        """A successful reply. Redirects are failures: following one would take the key along. Bytes go as JSON."""
        way = self._ways.get(url) or await self._find_way(url)
        is_small = method == "POST" and isinstance(data, bytes) and len(data) < SMALL
        tapped = None
        if is_small and way.post and not self.wiretap:
            request = way.post
        else:
            request = aiohttp.ClientRequest(
                method, url, headers=headers, data=_payload(data), loop=self._loop, proxy=way.proxy, ssl=way.tls
            )
            if self.wiretap and VIA_HEADER in headers:  # only calls to providers have it; a webhook's URL is a secret
                tapped = await self.wiretap.sent(request)
        connection, kept = await self._connect(request, way)
        try:
            if request is way.post:
                response = await post_small(request, headers, data, connection)
            else:
                response = await exchange(request, connection)
        except BaseException as error:
            connection.close()
            if not isinstance(error, _BROKEN):
                raise
            if kept and isinstance(error, aiohttp.ClientConnectionError | ConnectionError):
                self._generations[url.host] += 1
                raise Failure.of(Kind.STALE, "A kept connection was closed before any reply.") from None
            raise Failure.of(Kind.DOWN, f"The connection broke ({type(error).__name__}).") from None
        if not response.content.is_eof():
            self._arriving.add(response)
        body = _TappedBody(response, tapped) if tapped else Body(response)
        if body.status >= 300:
            raise Failure(body.status, await body.read_all(ERROR_BYTES, truncate=True), body.headers)
        return body

    async def aclose(self) -> None:
        for response in list(self._arriving):  # closing the connector alone would leave their readers waiting
            response.close()
        for connector in self._connectors.values():
            await connector.close()
        if self.wiretap:
            await self.wiretap.aclose()

    async def _find_way(self, url: URL) -> _Route:
        try:
            proxy = network.forward_proxy(url)
            if self._tls is None and "https" in (url.scheme, proxy and proxy.scheme):
                async with self._loading_tls:
                    self._tls = self._tls or await asyncio.to_thread(network.tls_context)
        except ConfigError as error:
            raise _unreachable(url, None, error) from None
        socks = proxy if network.is_socks(proxy) else None
        if socks not in self._connectors:
            # The pool bounds concurrency.
            self._connectors[socks] = network.new_connector(socks, limit=0, ttl_dns_cache=60, keepalive_timeout=30)
        if len(self._ways) >= MAX_WAYS:
            self._ways.clear()
        through = proxy.host_port_subcomponent if proxy else None
        tls = self._tls if self._tls and (proxy or url.scheme == "https") else True
        is_plain = proxy is None and url.user is None and url.password is None
        post = aiohttp.ClientRequest("POST", url, data=_payload(b""), loop=self._loop, ssl=tls) if is_plain else None
        way = self._ways[url] = _Route(self._connectors[socks], None if socks else proxy, tls, through, post)
        return way

    async def _connect(self, request: aiohttp.ClientRequest, way: _Route) -> tuple[Connection, bool]:
        """A connection, and whether it has been used before."""
        while True:
            try:
                connection = await way.connector.connect(request, [], self._timeout)
            except Exception as error:  # those of SOCKS have no narrower base
                raise _unreachable(request.url, way, error) from None
            generation, born_in = self._generations[request.url.host], self._born_in.get(connection.protocol)
            if born_in == generation:
                return connection, True
            if born_in is None:
                self._born_in[connection.protocol] = generation
                return connection, False
            connection.close()


def _payload(data: Any) -> Any:
    """aiohttp writes bytes in one go, but a file in pieces."""
    if not isinstance(data, bytes):
        return data
    if len(data) < 2**20:
        return aiohttp.BytesPayload(data, content_type="application/json")
    return aiohttp.BytesIOPayload(io.BytesIO(data), content_type="application/json")


def _unreachable(url: URL, way: _Route | None, error: Exception) -> Failure:
    """An error's own text is not quoted, since it may hold a forward proxy's password."""
    if isinstance(error, ConfigError):
        cause = error.message
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "not trusted")
        cause = f"its certificate: {reason}; to trust another authority, set SSL_CERT_FILE"
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"status {error.status}"
    else:
        cause = getattr(error, "strerror", None) or type(error).__name__
    through = f" through the proxy {way.through}" if way and way.through else ""
    return Failure.of(Kind.UNREACHABLE, f"Cannot connect to {url.host_port_subcomponent}{through} ({cause}).")
