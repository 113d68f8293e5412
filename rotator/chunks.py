"""A stream as the library's users read it."""

import asyncio
from collections import deque
from typing import Self

from rotator.dialects import sse
from rotator.objects import Fields, wrap
from rotator.pipeline.context import Context
from rotator.pipeline.stream import Stream


class Chunks:
    """A streamed completion. It holds its key until it is read to the end, closed or dropped."""

    def __init__(self, context: Context, stream: Stream) -> None:
        self._context, self._stream = context, stream
        self._loop = asyncio.get_running_loop()
        self._unread: deque[bytes] = deque()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Fields:
        while self._unread or await self._read():
            if chunk := sse.parse(self._unread.popleft()):
                return Fields(wrap(chunk))
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._close()

    def __del__(self) -> None:
        # A finaliser may run in any thread and in the middle of anything.
        if not self._closed and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._close)

    async def _read(self) -> bool:
        """False at the end."""
        try:
            self._unread.extend(sse.events(await self._stream.read()))
        finally:
            if not self._unread:
                self._close()
        return bool(self._unread)

    def _close(self) -> None:
        self._closed = True
        self._stream.close()
        self._context.close()
