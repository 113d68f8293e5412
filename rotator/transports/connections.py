"""The HTTP client for all upstream calls. It sends each request once, and raises Failure for whatever goes wrong."""

import asyncio
import ssl
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from cachetools import FIFOCache
from multidict import CIMultiDict
from yarl import URL

from rotator.config.settings import Settings
from rotator.errors import ConfigError
from rotator.failures.classify import ERROR_BYTES, Failure
from rotator.failures.rules import Kind
from rotator.model.request import VIA_HEADER
from rotator.transports import network
from rotator.transports.debug_log import DebugLog, LoggedCall
from rotator.transports.http1 import BrokenReplyError, Response, Socket
from rotator.transports.kept_sockets import KeptSockets

MAX_ROUTES = 1024
_USUAL_HEADERS = {"Accept": "*/*", "Accept-Encoding": "gzip, deflate", "User-Agent": "rotator-proxy"}


class Body:
    """An upstream reply that is still arriving."""

    __slots__ = ("_response", "headers", "status")

    def __init__(self, response: Response) -> None:
        self._response, self.status, self.headers = response, response.status, response.headers

    async def read(self) -> bytes:
        """Returns the next bytes, or empty bytes at the end. Raises Failure if the connection breaks."""
        try:
            return await self._response.read()
        except BrokenReplyError as error:
            raise self._after_headers(_broken(error)) from None

    async def read_all(self, limit: float, *, truncate: bool = False) -> bytes:
        """Reads the whole body and closes it.

        A body of more than `limit` bytes raises Failure. With `truncate`, what has been read by then is returned
        instead.
        """
        try:
            first = await self.read()
            if self._response.is_read and len(first) <= limit:
                return first
            content = bytearray(first)  # grows in place: joining tens of megabytes would stall the loop
            while len(content) <= limit and (piece := await self.read()):
                content += piece
                await asyncio.sleep(0)  # let others run, since reading a compressed reply may never have to wait
            if len(content) > limit and not truncate:
                message = f"The reply is larger than {limit / 2**20:g} MB (ROTATOR_MAX_REPLY_MB)."
                raise self._after_headers(Failure.of(Kind.BLOCKED, message))
            return bytes(content) if len(content) < 2**20 else content  # type: ignore[return-value]
        finally:
            self.close()

    def close(self) -> None:
        """Keeps the connection for reuse if the whole reply has arrived, and otherwise closes it."""
        self._response.close()

    def _after_headers(self, failure: Failure) -> Failure:
        """Marks the failure as billable if the reply's status was a success, and returns it."""
        failure.was_accepted = self.status < 300
        return failure


class _LoggedBody(Body):
    """A reply that is also copied to the debug log (see `debug_log.py`)."""

    __slots__ = ("_call",)

    def __init__(self, response: Response, call: LoggedCall) -> None:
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
    """The connection route to one URL: its connector, forward proxy, TLS context and idle sockets."""

    connector: aiohttp.TCPConnector
    proxy: URL | None  # an HTTP forward proxy; a SOCKS proxy is part of the connector
    tls: ssl.SSLContext | bool
    through: str | None  # the host and port of either kind of proxy, for error messages
    kept: KeptSockets
    target: str  # the request target, as it appears in the request line
    headers: dict[str, str]  # these override any of the same name that `open` is given


class Connections:
    """The pool of connections to all providers.

    It keeps no cookies and follows no redirects, since either could send a credential where it does not belong.
    """

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)
        self.debug_log: DebugLog | None = None
        self._connectors: dict[URL | None, aiohttp.TCPConnector] = {}  # by SOCKS proxy
        self._routes: FIFOCache[URL, _Route] = FIFOCache(MAX_ROUTES)
        self._kept: defaultdict[URL, KeptSockets] = defaultdict(KeptSockets)  # by origin
        self._tls: ssl.SSLContext | None = None
        self._loading_tls = asyncio.Lock()

    def configure(self, settings: Settings) -> None:
        self.reply_limit = settings.max_reply_mb * 2**20
        self._timeout = aiohttp.ClientTimeout(total=None, connect=settings.connect_timeout)

    async def open(self, method: str, url: URL, headers: Mapping[str, str], content: bytes | None = None) -> Body:
        """Sends a request, and returns the reply once its headers have arrived. Raises Failure unless it is a 2xx.

        The Content-Type of `content` defaults to JSON.
        """
        route = self._routes.get(url) or await self._find_route(url)
        sent = CIMultiDict(_USUAL_HEADERS)
        if content is not None:
            sent["Content-Type"], sent["Content-Length"] = "application/json", str(len(content))
        sent.update(headers)
        sent.update(route.headers)
        head = _head(f"{method} {route.target} HTTP/1.1", sent)
        # Only calls to providers have VIA_HEADER. That keeps webhooks, whose URLs are secret, out of the debug log.
        logged = (
            self.debug_log.sent(method, url, sent, content or b"") if self.debug_log and VIA_HEADER in sent else None
        )
        kept = route.kept.take()
        socket = kept or await self._connect(url, route)
        try:
            response = await socket.call(head, content or b"")
        except ConnectionResetError:
            if not kept:
                raise _broken("it ended before any reply") from None
            route.kept.close_all()  # the other idle sockets have been idle at least as long
            raise Failure.of(Kind.STALE, "A kept connection was closed before any reply.") from None
        except BrokenReplyError as error:
            raise _broken(error) from None
        body = _LoggedBody(response, logged) if logged else Body(response)
        if body.status >= 300:
            raise Failure(body.status, await body.read_all(ERROR_BYTES, truncate=True), body.headers)
        return body

    async def aclose(self) -> None:
        for kept in self._kept.values():
            kept.close_all()
        for connector in self._connectors.values():
            await connector.close(abort_ssl=True)
        if self.debug_log:
            await self.debug_log.aclose()

    async def _connect(self, url: URL, route: _Route) -> Socket:
        loop = asyncio.get_running_loop()
        request = aiohttp.ClientRequest("GET", url.origin(), loop=loop, proxy=route.proxy, ssl=route.tls)
        try:
            connection = await route.connector.connect(request, [], self._timeout)
        except Exception as error:  # SOCKS errors share no narrower base class
            raise _unreachable(url, route, error) from None
        if connection.transport is None or connection.transport.is_closing():
            connection.close()
            raise _broken("it ended before any reply")
        return Socket(connection, route.kept.keep)

    async def _find_route(self, url: URL) -> _Route:
        try:
            proxy = network.forward_proxy(url)
            if self._tls is None and "https" in (url.scheme, proxy and proxy.scheme):
                async with self._loading_tls:
                    self._tls = self._tls or await asyncio.to_thread(network.tls_context)
        except ConfigError as error:
            raise _unreachable(url, None, error) from None
        socks, http_proxy = (proxy, None) if network.is_socks(proxy) else (None, proxy)
        if socks not in self._connectors:
            # The connector needs no limit, since the key pool already limits concurrent calls.
            self._connectors[socks] = network.new_connector(socks, limit=0, ttl_dns_cache=60)
        target = url.raw_path_qs
        headers = {"Host": url.host_port_subcomponent or ""} | _basic_auth("Authorization", url)
        if http_proxy and url.scheme == "http":  # there is no tunnel, so the proxy reads the request itself
            target, headers = f"{url.origin()}{target}", headers | _basic_auth("Proxy-Authorization", http_proxy)
        through = proxy.host_port_subcomponent if proxy else None
        tls = self._tls if self._tls and (proxy or url.scheme == "https") else True
        route = _Route(self._connectors[socks], http_proxy, tls, through, self._kept[url.origin()], target, headers)
        self._routes[url] = route
        return route


def _head(first_line: str, headers: Mapping[str, str]) -> bytes:
    head = "\r\n".join([first_line, *map(": ".join, headers.items()), "\r\n"])
    if not head.count("\r") == head.count("\n") == len(headers) + 2:
        raise ValueError("A header holds a line break, which would be header injection.")
    return head.encode()


def _basic_auth(header: str, url: URL) -> dict[str, str]:
    """Returns a Basic authentication header for the user and password in a URL, if it has any."""
    pair = f"{url.user or ''}:{url.password or ''}"
    return {header: f"Basic {b64encode(pair.encode()).decode()}"} if pair != ":" else {}


def _broken(cause: object) -> Failure:
    return Failure.of(Kind.DOWN, f"The connection broke ({cause}).")


def _unreachable(url: URL, route: _Route | None, error: Exception) -> Failure:
    """Returns the Failure for a failed connect. It omits the error's full text, which may hold a proxy's password."""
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
