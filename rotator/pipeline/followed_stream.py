"""Relays the stream of a provider's background response, which a caller asks for by the response's id."""

import asyncio
import contextlib

from rotator.dialects import sse
from rotator.dialects.apis import INSPECTORS
from rotator.errors import RotatorError, StreamError
from rotator.failures.classify import Failure
from rotator.model.redaction import Secrets, StreamScrubber
from rotator.model.request import RESPONSES, Source
from rotator.pipeline.issuers import Issuer
from rotator.pipeline.stream import Stream

_INSPECTOR = INSPECTORS[RESPONSES]


class FollowedStream(Stream):
    """Passes on a background response's events, with the key scrubbed out.

    It is never continued after a cut: the caller asks again, with `starting_after`.
    """

    complete = False

    def __init__(self, source: Source, secrets: Secrets, issuer: Issuer, idle_timeout: float) -> None:
        self._source, self._issuer, self._idle_timeout = source, issuer, idle_timeout
        self._framer, self._scrubber = sse.Framer(), StreamScrubber(secrets, _INSPECTOR.delta_text)

    async def read(self) -> bytes:
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(self._idle_timeout):
                while self._framer.held <= sse.MAX_EVENT_BYTES:
                    data = await self._source.read()
                    block = self._framer.feed(data) if data else self._framer.finish()
                    if block or not data:
                        self._issuer.note_events(block)
                        return self._scrubber.scrub(block, b"".join(_INSPECTOR.delta_text.findall(block)))
        raise StreamError("The provider broke off the stream. The response itself may go on.")

    def close(self) -> None:
        self._source.close()

    def error_event(self, error: RotatorError) -> bytes:
        return sse.encode({"type": "error", "code": error.code, "message": str(error), "param": None}, named=True)
