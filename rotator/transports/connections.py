"""The one HTTP client. Each request is sent once, and whatever goes wrong becomes a Failure."""

import asyncio
import io
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import aiohttp
from cachetools import FIFOCache
from yarl import URL

from rotator.config.settings import Settings
from rotator.errors import ConfigError
from rotator.failures.classify import ERROR_BYTES, Failure
from rotator.failures.rules import Kind
from rotator.model.request import VIA_HEADER
from rotator.transports import network
from rotator.transports.kept_connections import KeptConnections, Use, connection_use
from rotator.transports.wiretap import TappedCall, Wiretap

MAX_ROUTES = 1024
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
        if not self._response.content.is_eof():
            self._response.close()


class _TappedBody(Body):
    """A reply that is also shown to the user."""

    __slots__ = ("_call",)

    def __init__(self, response: aiohttp.ClientResponse, call: TappedCall) -> None:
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

    session: aiohttp.ClientSession
    proxy: URL | None  # one for HTTP
    tls: ssl.SSLContext | bool
    through: str | None  # any forward proxy, as messages name it


class Connections:
    """The pooled connections to every provider. No cookie is kept, and no redirect followed: both could move a key."""

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)
        self.wiretap: Wiretap | None = None
        self._sessions: dict[URL | None, aiohttp.ClientSession] = {}  # by SOCKS proxy
        self._routes: FIFOCache[URL, _Route] = FIFOCache(MAX_ROUTES)
        self._tls: ssl.SSLContext | None = None
        self._loading_tls = asyncio.Lock()
        self._arriving: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._kept = KeptConnections()

    def configure(self, settings: Settings) -> None:
        self.reply_limit = settings.max_reply_mb * 2**20
        self._timeout = aiohttp.ClientTimeout(total=None, connect=settings.connect_timeout)

    async def open(self, method: str, url: URL, headers: Mapping[str, str], data: Any = None) -> Body:
        """Returns a successful reply, whose body is still to be read. Bytes are sent as JSON."""
        route = self._routes.get(url) or await self._find_route(url)
        if url.raw_user or url.raw_password:  # aiohttp sends these as the Authorization header
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        # Only calls to providers have this header. A webhook's URL is a secret, and is not shown.
        tapped = self.wiretap.new_call() if self.wiretap and VIA_HEADER in headers else None
        connection_use.set(Use.NONE)
        try:
            response = await route.session.request(
                method,
                url,
                headers=headers,
                data=_payload(data),
                allow_redirects=False,
                proxy=route.proxy,
                ssl=route.tls,
                timeout=self._timeout,
                middlewares=(tapped.show_request,) if tapped else None,
            )
        except Exception as error:  # those of SOCKS have no narrower base
            raise self._as_failure(url, route, error) from None
        if not response.content.is_eof():
            self._arriving.add(response)
        body = _TappedBody(response, tapped) if tapped else Body(response)
        if body.status >= 300:
            raise Failure(body.status, await body.read_all(ERROR_BYTES, truncate=True), body.headers)
        return body

    async def aclose(self) -> None:
        for response in list(self._arriving):  # closing the session alone would leave their readers waiting
            response.close()
        for session in self._sessions.values():
            await session.close()
        if self.wiretap:
            await self.wiretap.aclose()

    def _as_failure(self, url: URL, route: _Route, error: Exception) -> Exception:
        use = connection_use.get()
        if use is Use.CONNECTING:
            return _unreachable(url, route, error)
        if use is Use.NONE or not isinstance(error, _BROKEN):
            return error
        if use is Use.KEPT and isinstance(error, aiohttp.ClientConnectionError | ConnectionError):
            self._kept.distrust(url.host)
            return Failure.of(Kind.STALE, "A kept connection was closed before any reply.")
        return Failure.of(Kind.DOWN, f"The connection broke ({type(error).__name__}).")

    async def _find_route(self, url: URL) -> _Route:
        try:
            proxy = network.forward_proxy(url)
            if self._tls is None and "https" in (url.scheme, proxy and proxy.scheme):
                async with self._loading_tls:
                    self._tls = self._tls or await asyncio.to_thread(network.tls_context)
        except ConfigError as error:
            raise _unreachable(url, None, error) from None
        socks = proxy if network.is_socks(proxy) else None
        if socks not in self._sessions:
            # The pool bounds concurrency.
            connector = network.new_connector(
                socks, self._kept.watching, limit=0, ttl_dns_cache=60, keepalive_timeout=30
            )
            self._sessions[socks] = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        through = proxy.host_port_subcomponent if proxy else None
        tls = self._tls if self._tls and (proxy or url.scheme == "https") else True
        route = self._routes[url] = _Route(self._sessions[socks], None if socks else proxy, tls, through)
        return route


def _payload(data: Any) -> Any:
    """Wraps a JSON body. A large one goes as a file, which aiohttp writes in pieces."""
    if not isinstance(data, bytes):
        return data
    if len(data) < 2**20:
        return aiohttp.BytesPayload(data, content_type="application/json")
    return aiohttp.BytesIOPayload(io.BytesIO(data), content_type="application/json")


def _unreachable(url: URL, route: _Route | None, error: Exception) -> Failure:
    """Returns the failure to connect. An error's own text is not quoted: it may hold a proxy's password."""
    if isinstance(error, ConfigError):
        cause = error.message
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "not trusted")
        cause = f"its certificate: {reason}; to trust another authority, set SSL_CERT_FILE"
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"status {error.status}"
    else:
        cause = getattr(error, "strerror", None) or type(error).__name__
    through = f" through the proxy {route.through}" if route and route.through else ""
    return Failure.of(Kind.UNREACHABLE, f"Cannot connect to {url.host_port_subcomponent}{through} ({cause}).")
