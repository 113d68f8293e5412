"""Carries HTTP/1.1 calls over a connection that aiohttp has opened. llhttp parses the replies, through httptools.

aiohttp's ClientSession is not used. It accounts for a fifth of the cost of a relayed call and a third of a relayed
stream's, and it cannot say whether a broken connection was a reused one. aiohttp still does everything before the first
byte: DNS, TLS and proxies.
"""

import asyncio
import zlib
from collections.abc import Callable

import httptools
from aiohttp.connector import Connection
from multidict import CIMultiDict

from rotator.transports.unzip import Unzipper

PIECE = 2**18  # bytes that are written or decompressed at once, or buffered before reading is paused
MAX_FRAMING = 2**20  # the most bytes in a row that are not part of the body, such as headers
_ZIPPED = ("gzip", "deflate")


class BrokenReplyError(Exception):
    """The connection ended early, or did not speak HTTP. The message says which."""


class Response:
    """A reply as it arrives. Its `on_` methods are the parser's callbacks."""

    def __init__(self, socket: "Socket") -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.has_begun = self.is_complete = False
        self._socket: Socket | None = socket
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._unread = self._framing = 0  # bytes
        self._unzipper: Unzipper | None = None
        self._error: BrokenReplyError | None = None
        self._keeps_alive = False
        self._changed: asyncio.Future[None] | None = None

    @property
    def is_read(self) -> bool:
        """Whether the whole body has arrived and been read."""
        return self.is_complete and not self._pieces and not self._unzipper

    async def read(self) -> bytes:
        """Returns the body bytes that have arrived since the last read, waiting if need be. Empty at the end."""
        while True:
            if self._unzipper and (piece := self._unzip(self._unzipper)):
                return piece
            if self._pieces and not self._unzipper:
                return self._take()
            if self.is_read:
                return b""
            if not self._pieces:
                await self.next_change()

    def next_change(self) -> "asyncio.Future[None]":
        """Returns a future that is done when more has arrived. Raises if the connection has broken."""
        if self._error:
            raise self._error
        self._changed = asyncio.get_running_loop().create_future()
        return self._changed

    def close(self) -> None:
        """Drops the connection, unless the reply has arrived whole. A read that is under way then fails."""
        self._end(BrokenReplyError("it was closed"))

    def feed(self, data: bytes) -> None:
        """Parses bytes received from the socket."""
        pieces, self.has_begun = len(self._pieces), True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._end(None if self.is_complete else BrokenReplyError("the reply is not valid HTTP"))
        self._unread += len(data)
        self._framing = 0 if len(self._pieces) > pieces else self._framing + len(data)
        if self.is_complete:
            return self._end(None, keep=self._keeps_alive)
        if self._framing > MAX_FRAMING:
            return self._end(BrokenReplyError("the reply's headers have no end"))
        if self._socket and self._pieces and self._unread > PIECE:
            self._socket.transport.pause_reading()
        return self._wake()

    def feed_end(self, *, is_clean: bool) -> None:
        """Handles the end of the connection. A clean close completes a body that has no stated length."""
        has_length = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        self.is_complete = is_clean and bool(self.status) and not has_length
        self._end(None if self.is_complete else BrokenReplyError("it ended early"))

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise BrokenReplyError("a second reply came")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # once the status is set, this is a trailer, which is ignored
            self.headers.add(name.decode("latin-1"), value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:  # an interim reply; the final one follows
            self.headers.clear()
            return
        self.status, self._keeps_alive = status, self._parser.should_keep_alive()
        if self.headers.get("Content-Encoding", "").lower() in _ZIPPED:
            self._unzipper = Unzipper()

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)

    def _take(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._socket and self._unread > PIECE:
            self._socket.transport.resume_reading()
        self._unread = 0
        return data

    def _unzip(self, unzipper: Unzipper) -> bytes:
        """Decompresses at most PIECE bytes, since a small input may expand enormously."""
        try:
            if not (piece := unzipper.read(PIECE)):
                unzipper.feed(self._take())
                piece = unzipper.read(PIECE)
        except zlib.error:
            raise BrokenReplyError("the reply cannot be unzipped") from None
        if not piece and self.is_complete:
            if not unzipper.is_whole and self.status < 300:
                raise BrokenReplyError("it ended early")
            self._unzipper = None
        return piece

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    def _end(self, error: BrokenReplyError | None, *, keep: bool = False) -> None:
        if socket := self._socket:
            self._socket, self._error = None, error
            del self._parser  # breaks a reference cycle
            socket.end_call(keep=keep)
            self._wake()


class Socket(asyncio.Protocol):
    """One connection, which carries one call at a time."""

    def __init__(self, connection: Connection, on_idle: "Callable[[Socket], None]") -> None:
        """Takes over the connection from aiohttp. `on_idle` is called whenever the socket can take another call."""
        assert connection.transport
        self._connection, self.transport, self._on_idle = connection, connection.transport, on_idle
        self._aiohttp_protocol = self.transport.get_protocol()
        self.transport.set_protocol(self)
        self._response: Response | None = None
        self._is_sending = False
        self._writable = asyncio.Event()
        self._writable.set()

    async def call(self, head: bytes, body: bytes) -> Response:
        """Sends a request, and returns the response once its headers have arrived.

        Raises ConnectionResetError if the connection ends before any byte of a reply, and BrokenReplyError if it breaks
        later.
        """
        response = self._response = Response(self)
        try:
            if len(body) <= PIECE:
                self.transport.write(head + body)
            else:
                await self._write_in_pieces(head, memoryview(body))
            while not response.status:
                await response.next_change()
        except BrokenReplyError:
            if response.has_begun:
                raise
            raise ConnectionResetError from None
        except BaseException:
            response.close()
            raise
        return response

    def end_call(self, *, keep: bool) -> None:
        """Offers the socket for reuse if `keep` is set and the request was sent in full. Otherwise closes it."""
        self._response = None
        if keep and not self._is_sending:
            self.transport.resume_reading()
            self._on_idle(self)
        else:
            self.close()

    def close(self) -> None:
        self._writable.set()
        self.transport.abort()
        self._connection.close()

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response.feed(data)
        else:
            self.close()  # data outside any call, such as a 408 on an idle connection

    def connection_lost(self, exc: Exception | None) -> None:
        self._aiohttp_protocol.connection_lost(exc)
        if self._response:
            self._response.feed_end(is_clean=exc is None)
        self.close()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _write_in_pieces(self, head: bytes, body: memoryview) -> None:
        """Writes a large body without blocking the loop. It stops if the provider answers early and ends the call."""
        self._is_sending = True
        self.transport.write(head)
        for start in range(0, len(body), PIECE):
            await self._writable.wait()
            await asyncio.sleep(0)
            if self.transport.is_closing():
                return
            self.transport.write(body[start : start + PIECE])
        self._is_sending = False
