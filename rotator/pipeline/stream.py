"""A stream, which holds its attempt. Up to the first output it can still fail over; after that it only relays."""

import asyncio
import contextlib
from typing import Any

from rotator.dialects import sse
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.chat.inspector import without_usage_chunk
from rotator.dialects.inspector import split_at_error
from rotator.dialects.progress import StreamProgress
from rotator.errors import RotatorError, StreamError
from rotator.failures.classify import ClassifiedError, Failure
from rotator.failures.rules import Kind
from rotator.model.redaction import StreamScrubber
from rotator.model.request import Reply
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuer
from rotator.planning.planner import Plan
from rotator.transports.base import no_answer

MAX_HELD = 64 * 2**20  # bytes of one event, or of all that precedes the first output
# All in seconds.
LAST_READ, LAST_READ_AFTER_FAILURE = 10.0, 0.5  # for the usage that follows a finish; in the second case a caller waits
IN_TRANSIT = 1.0  # of output that may be on its way when a stream is dropped


class Stream:
    """Whole server-sent events in the caller's dialect, as bytes."""

    def __init__(
        self, context: Context, attempt: Attempt[Any], reply: Reply, plan: Plan, estimate: int, issuer: Issuer | None
    ) -> None:
        """`estimate` stands for the prompt's tokens if the provider reports none."""
        assert reply.source
        self._context, self._attempt, self._source = context, attempt, reply.source
        self._issuer, self._extra_usage = issuer, plan.extra_usage
        self._inspector = INSPECTORS[plan.request.route]
        self._translator = plan.translation and plan.translation.reply(int(context.services.clock.now()), estimate)
        self._scrubber = StreamScrubber(attempt.key.secret, self._inspector.delta_text)
        self._idle = context.settings.idle_timeout
        self._framer = sse.Framer()
        self._progress = StreamProgress(self._inspector, self._inspector.choices_asked(plan.request.body))
        self._opening = b""
        self._bytes = 0
        self._failure: Failure | None = None
        self._drained = self._reading = self._closed = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._silence = 0.0  # seconds before the first output
        self._active = self._loop.time() - (context.services.clock.now() - attempt.record.began)
        self.headers = reply.headers

    @property
    def complete(self) -> bool:
        return self._progress.complete

    async def open(self) -> None:
        """Read to the first output. Raises Failure, with the stream closed."""
        blocks = []
        try:
            while True:
                blocks.append(await self._next())
                if self._progress.has_output:
                    break
                if self._drained or self._bytes > MAX_HELD:
                    raise Failure.of(Kind.EMPTY, "The stream ended without any output.")
        except Failure:
            await self._read_for_usage(LAST_READ_AFTER_FAILURE)
            raise
        except BaseException:
            self._stop_reading()
            raise
        self._opening = b"".join(blocks)
        self._silence, self._active = self._loop.time() - self._active, self._loop.time()
        self._watchdog = self._loop.call_later(self._idle, self._watch)

    async def read(self) -> bytes:
        """The next events, or none at the end. Raises StreamError if the provider breaks off."""
        if self._opening:
            block, self._opening = self._opening, b""
            return block
        if self._closed:
            if self._failure:
                raise StreamError("The stream was closed because nobody read it (ROTATOR_IDLE_TIMEOUT).")
            return b""
        self._reading = True
        try:
            began = self._loop.time()
            while not (block := await self._next()) and not self._drained:
                if self._translator:  # it may be holding tool calls until the reply ends
                    self._active = self._loop.time()
                    if self._active - began > self._context.settings.keepalive:
                        return self._translator.keep_alive
            if block:
                self._active = self._loop.time()
                return block
            failure = Failure.of(Kind.DOWN, "The stream ended before the answer did.")
        except Failure as broken:
            failure = self._failure or broken
        except BaseException:
            self.close()
            raise
        finally:
            self._reading = False
        return self._last_block(failure)

    def error_event(self, error: RotatorError) -> bytes:
        if self._translator:
            return self._translator.fail(error)
        return self._inspector.error_event(error, self._progress.first, self._progress.last)

    def close(self) -> None:
        """Drops the upstream request and frees the key, once any usage that is due has come. It may be repeated."""
        if self._closed:
            return
        progress, services = self._progress, self._context.services
        progress.conclude()
        if progress.complete and not (
            progress.has_final_bill or progress.was_closed or self._drained or services.pool.closed
        ):
            self._closed, self._context.last_read = True, services.tasks.run_once("read usage", self._finish_alone())
        else:
            self._end(None)

    async def _finish_alone(self) -> None:
        try:
            await self._read_for_usage(LAST_READ)
        finally:
            self._attempt.close()

    async def _read_for_usage(self, seconds: float) -> None:
        """Reads on for a moment after a finish reason, since the usage follows it, and then drops the request."""
        try:
            with contextlib.suppress(Failure, TimeoutError):
                async with asyncio.timeout(seconds):
                    while (self._progress.complete or self._progress.unexplained) and (
                        data := await self._source.read()
                    ):
                        self._progress.note_last(self._framer.feed(data))
                        if self._framer.held > MAX_HELD:
                            break
        finally:
            self._stop_reading()

    def _stop_reading(self) -> None:
        """Drops the upstream request, and tells the meter what was seen of it."""
        progress, meter = self._progress, self._attempt.meter
        self._source.close()
        if self._watchdog:
            self._watchdog.cancel()
        progress.conclude()
        has_ended = progress.complete or bool(progress.unexplained)
        meter.reported, meter.is_final = progress.bill, progress.has_final_bill or bool(progress.unexplained)
        meter.has_output, meter.text_bytes = progress.has_output, progress.text_size
        meter.unseen_seconds = 0 if has_ended else self._silence + self._loop.time() - self._active + IN_TRANSIT

    async def _next(self) -> bytes:
        if self._failure:
            raise self._failure
        if self._drained:
            return b""
        data = await self._source.read()
        self._drained = not data
        block, error = split_at_error(self._framer.feed(data) if data else self._framer.finish())
        block, text = self._progress.follow(block)
        if self._progress.unexplained:
            self._failure, self._drained = no_answer(self._progress.unexplained), False
        elif error:
            self._failure, self._drained = Failure(200, error, self.headers), False
        if self._framer.held > MAX_HELD:
            raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
        return self._for_caller(block, text) if block else block

    def _for_caller(self, block: bytes, text: bytes) -> bytes:
        self._bytes += len(block)
        if self._issuer:
            self._issuer.note_events(block)
        block = self._scrubber.scrub(block, text)
        if not self._translator:
            return without_usage_chunk(block) if self._extra_usage else block
        if self._bytes > self._context.settings.max_reply_mb * 2**20:  # a translator keeps some of what it reads
            raise Failure.of(Kind.BLOCKED, "The reply is larger than ROTATOR_MAX_REPLY_MB.")
        translated = self._translator.feed(block)
        if self._translator.error:
            self._failure, self._drained = errors.untranslatable(self._translator.error), False
        return translated

    def _last_block(self, failure: Failure) -> bytes:
        """Nothing more will come. That is `failure` unless the answer is complete, and no error followed it."""
        progress, self._failure = self._progress, None
        progress.conclude()
        is_whole = progress.complete and (failure.kind or progress.was_closed) and not progress.unexplained
        last = self._translator.finish() if self._translator and is_whole else b""
        if self._translator and self._translator.error:
            is_whole, failure = False, errors.untranslatable(self._translator.error)
        if not is_whole:
            progress.complete = False
            raise errors.broken_off(self._end(failure))
        self._end(None)
        if self._translator:
            return last
        return b"" if progress.was_closed else self._inspector.closing

    def _end(self, failure: Failure | None) -> ClassifiedError | None:
        """Drop the upstream request, record what it used, and end the attempt."""
        if self._closed:
            return None
        self._closed = True
        is_whole = self._progress.complete
        self._stop_reading()
        self._progress.complete = is_whole
        if failure:
            return self._attempt.fail(failure)
        self._attempt.close(is_whole=is_whole)
        return None

    def _watch(self) -> None:
        """One timer for the stream's life costs less than one for each read."""
        quiet = self._loop.time() - self._active
        if quiet < self._idle:
            self._watchdog = self._loop.call_later(self._idle - quiet, self._watch)
            return
        self._failure = Failure.of(Kind.TIMEOUT, f"Nothing came for {self._idle:g} s (ROTATOR_IDLE_TIMEOUT).")
        if self._reading:
            self._source.close()
        else:
            self.close()
            self._context.abandon()
