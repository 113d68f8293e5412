"""The one HTTP client. Each request is sent once, and whatever goes wrong becomes a Failure."""

import urllib.request
from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import aiohttp
from yarl import URL

from rotator.config.settings import Settings
from rotator.failures.rules import Kind
from rotator.failures.verdicts import ERROR_BYTES, Failure

_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_reused: ContextVar[bool] = ContextVar("reused", default=False)  # of this task's last connection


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


class _Connector(aiohttp.TCPConnector):
    """Tells whether a request went out on a kept connection, and can write off all that are idle."""

    def __init__(self) -> None:
        super().__init__(limit=0, ttl_dns_cache=60, keepalive_timeout=30)  # the pool bounds concurrency
        self._known: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # each with the generation that it is from
        self._generations: Counter[str | None] = Counter()  # by host

    async def connect(self, req: aiohttp.ClientRequest, *others: Any, **named: Any) -> aiohttp.connector.Connection:
        while True:
            connection = await super().connect(req, *others, **named)
            current, born = self._generations[req.url.host], self._known.get(connection.protocol)
            if born is None:
                self._known[connection.protocol] = current
            if born is None or born == current:
                _reused.set(born is not None)
                return connection
            connection.close()

    def drop_idle(self, host: str | None) -> None:
        self._generations[host] += 1


class Connections:
    """The pooled connections to every provider."""

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)
        self._connector = _Connector()
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would tie one key's calls to another's
            read_bufsize=2**16,
        )
        self._arriving: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._proxy_for = lru_cache(maxsize=256)(_proxy_for)

    def configure(self, settings: Settings) -> None:
        self.reply_limit = settings.max_reply_mb * 2**20
        self._timeout = aiohttp.ClientTimeout(total=None, connect=settings.connect_timeout)

    async def open(self, method: str, url: URL, headers: Mapping[str, str], data: Any = None) -> Body:
        """A successful reply. Redirects are failures: following one would take the key along."""
        try:
            proxy = self._proxy_for(url)
            response = await self._session.request(
                method, url, headers=headers, data=data, allow_redirects=False, timeout=self._timeout, proxy=proxy
            )
        except _NEVER_SENT as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Failure.of(Kind.UNREACHABLE, f"Cannot connect to {url.host_port_subcomponent} ({cause}).") from None
        except _BROKEN as error:
            if _reused.get() and isinstance(error, aiohttp.ClientConnectionError | ConnectionError):
                self._connector.drop_idle(url.host)  # whatever closed this one has probably closed the rest
                raise Failure.of(Kind.STALE, "A kept connection was closed before any reply.") from None
            raise Failure.of(Kind.DOWN, f"The connection broke ({type(error).__name__}).") from None
        if not response.content.is_eof():
            self._arriving.add(response)
        body = Body(response)
        if body.status >= 300:
            raise Failure(body.status, await body.read_all(ERROR_BYTES, truncate=True), body.headers)
        return body

    async def aclose(self) -> None:
        for response in list(self._arriving):  # closing the session alone would leave their readers waiting
            response.close()
        await self._session.close()


def _proxy_for(url: URL) -> str | None:
    """aiohttp's own `trust_env` reads the environment and .netrc in a thread, on every request."""
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)
