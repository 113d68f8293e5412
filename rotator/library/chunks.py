"""The iterators that the library returns for a streamed completion."""

import contextlib
from collections import deque
from typing import Protocol, Self

from rotator.dialects import sse
from rotator.errors import RotatorError, shutting_down
from rotator.library.arguments import Options
from rotator.library.loop_thread import LoopThread
from rotator.library.objects import Chunk, wrap
from rotator.pipeline.context import Context
from rotator.pipeline.stream import Stream


class StreamOwner(Protocol):
    """The client of a stream. The stream refers to it, so that it is not garbage collected and closed meanwhile."""

    loop_thread: LoopThread


class Feed:
    """The part of a stream that runs on the client's loop. It owns the request's context, and closes it."""

    def __init__(self, context: Context, stream: Stream, options: Options) -> None:
        self._context, self._stream, self._options = context, stream, options
        self.closed = False

    async def read(self) -> bytes:
        """Returns the next complete SSE events, or empty bytes at the end. An error or the end closes the feed."""
        events = b""
        try:
            events = await self._options.in_time(self._stream.read)
        finally:
            if not events:
                self.close()
        return events

    def close(self) -> None:
        self.closed = True
        self._stream.close()
        self._context.close()

    async def aclose(self) -> None:
        self.close()


class Chunks:
    """A streamed completion. It holds its key until it is read to the end, closed or dropped."""

    def __init__(self, feed: Feed, owner: StreamOwner) -> None:
        self._feed, self._owner = feed, owner
        self._unread: deque[bytes] = deque()
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while self._unread or await self._read():
            if chunk := sse.parse(self._unread.popleft()):
                return Chunk(wrap(chunk))
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._ended = True
        self._unread.clear()
        with contextlib.suppress(RotatorError):  # the client has closed, and the feed with it
            await self._owner.loop_thread.run(self._feed.aclose)

    close = aclose  # the OpenAI SDK's name for it

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        # A finaliser may run in any thread at any moment, so the feed is closed on its own loop.
        if not self._feed.closed:
            self._owner.loop_thread.call_soon(self._feed.close)

    async def _read(self) -> bool:
        """Reads more events into `_unread`. Returns False at the end of the stream."""
        if self._ended:
            return False
        if self._owner.loop_thread.closed:
            raise shutting_down()  # so that half a reply is not taken for the whole
        try:
            self._unread.extend(sse.events(await self._owner.loop_thread.run(self._feed.read)))
        finally:
            if not self._unread:
                self._ended = True
                self._owner.loop_thread.call_soon(self._feed.close)
        return bool(self._unread)


class BlockingChunks:
    """A streamed completion for a plain `for` loop. It wraps `Chunks`."""

    def __init__(self, chunks: Chunks, loop_thread: LoopThread) -> None:
        self._chunks, self._loop_thread = chunks, loop_thread

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        chunk = self._loop_thread.block(self._next)
        if chunk is None:
            raise StopIteration
        return chunk

    def close(self) -> None:
        with contextlib.suppress(RotatorError):
            self._loop_thread.block(self._chunks.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def _next(self) -> Chunk | None:
        return await anext(self._chunks, None)
