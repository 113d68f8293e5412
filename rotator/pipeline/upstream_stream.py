"""Reads the stream of one upstream call. Until its first output, a failure can be retried without the caller seeing."""

import asyncio
import contextlib
from collections.abc import Callable
from math import inf
from typing import Any

from rotator.dialects import sse
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.chat.inspector import without_usage_chunk
from rotator.dialects.inspector import split_at_error
from rotator.dialects.progress import StreamProgress
from rotator.dialects.seam import UnprovedSeamError
from rotator.dialects.sequel import Sequel
from rotator.dialects.translation import ReplyTranslator
from rotator.errors import RotatorError, StreamError
from rotator.failures.classify import ClassifiedError, Failure
from rotator.failures.rules import CALLER_FAULTS, Kind
from rotator.model.redaction import StreamScrubber
from rotator.model.request import Reply
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt
from rotator.pipeline.context import Context
from rotator.pipeline.draft import Draft, Renderer
from rotator.pipeline.issuers import Issuer
from rotator.planning.planner import Plan
from rotator.transports.base import no_answer

# Seconds to wait for the usage that follows a finish reason. After a failure it is short, as the caller is waiting.
LAST_READ, LAST_READ_AFTER_FAILURE = 10.0, 0.5
IN_TRANSIT = 1.0  # seconds of output that may be in transit when a stream is dropped
KEEP_ALIVE_GAP = 1.0  # seconds between the keep-alives that are sent while events are held back


class Unfinished(Exception):
    """Raised when a call's stream ends without giving a complete, acceptable answer."""

    def __init__(self, error: RotatorError, *, may_continue: bool, has_tool_call: bool) -> None:
        self.error = error  # for the caller, if no other call finishes the answer
        self.may_continue, self.has_tool_call = may_continue, has_tool_call
        self.is_unproved = False  # the call was a sequel, and its seam did not match the text already sent
        self.withheld: bytes | None = None  # the last events of a reply that was complete but flawed


class UpstreamStream:
    """One call's events, scrubbed of the key and rendered for the caller. It holds the attempt until it ends."""

    def __init__(
        self,
        context: Context,
        draft: Draft,
        attempt: Attempt[Any],
        reply: Reply,
        plan: Plan,
        issuer: Issuer | None,
        sequel: Sequel | None,
    ) -> None:
        assert reply.source
        self._context, self._draft, self._source, self._issuer = context, draft, reply.source, issuer
        self.attempt, self.plan = attempt, plan
        self._inspector = INSPECTORS[plan.request.route]
        self._renderer = draft.renderer(plan, int(context.services.clock.now()), sequel)
        self._is_relayed = not isinstance(self._renderer, ReplyTranslator)
        self._is_rendered = False  # the renderer's last events have been produced
        self._filler = INSPECTORS[draft.request.route].keep_alive
        self._withheld: bytes | None = None
        self._on_silence: Callable[[], None] | None = None
        self._scrubber = StreamScrubber(attempt.key.secrets, self._inspector.delta_text)
        self._idle = self._patience = context.settings.idle_timeout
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

    @property
    def has_tool_call(self) -> bool:
        """Whether the reply has begun a tool call."""
        return self._renderer is not None and self._renderer.has_tool_call

    async def open(self) -> None:
        """Reads up to the first output. On a failure, it drops the upstream request and raises Failure."""
        blocks = []
        try:
            while True:
                blocks.append(await self._next())
                if self._progress.has_output:
                    break
                if self._drained or self._bytes > sse.MAX_EVENT_BYTES:
                    raise Failure.of(Kind.EMPTY, "The stream ended without any output.")
        except Failure:
            await self._read_for_usage(LAST_READ_AFTER_FAILURE)
            raise
        except BaseException:
            self._stop_reading()
            raise
        self._opening = b"".join(blocks)
        self._silence, self._active = self._loop.time() - self._active, self._loop.time()

    def watch(self, on_silence: Callable[[], None] | None = None, seconds: float = inf) -> None:
        """Starts the idle timer. While a read gets nothing, `on_silence` is called every `seconds`."""
        if self._watchdog:
            self._watchdog.cancel()
        self._on_silence, self._patience = on_silence, min(seconds, self._idle)
        self._watchdog = self._loop.call_later(self._patience, self._watch)

    async def wait_for_events(self) -> None:
        """Reads until there is something for the caller, and keeps that for `read`. Raises Unfinished."""
        self.watch()
        while (block := await self.read()) is self._filler:
            pass
        self._opening = block

    def drop(self, reason: str) -> None:
        """Ends the call as timed out. A read that is under way raises Unfinished."""
        self._failure = Failure.of(Kind.TIMEOUT, reason)
        self._source.close()

    async def read(self) -> bytes:
        """Returns the next events, or empty bytes at the end. Raises Unfinished if the answer is not complete."""
        if self._opening:
            block, self._opening = self._opening, b""
            return block
        if self._closed:
            if self._failure:
                raise StreamError("The stream was closed because nobody read it (ROTATOR_IDLE_TIMEOUT).")
            return b""
        self._reading = True
        try:
            began, size = self._loop.time(), self._bytes
            while not (block := await self._next()) and not self._drained:
                if self._bytes > size:  # events arrived, but are being held back
                    size, self._active = self._bytes, self._loop.time()
                    if self._active - began > KEEP_ALIVE_GAP:
                        return self._filler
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

    def close(self) -> None:
        """Drops the upstream request and frees the key, after reading any usage still due. It is idempotent."""
        if self._closed:
            return
        progress, services = self._progress, self._context.services
        progress.conclude()
        if progress.complete and not (
            progress.has_final_bill or progress.was_closed or self._drained or services.pool.closed
        ):
            self._closed, self._context.cleanup_task = (
                True,
                services.tasks.run_once("read usage", self._finish_in_background()),
            )
        else:
            self._end(None)

    async def _finish_in_background(self) -> None:
        try:
            await self._read_for_usage(LAST_READ)
        finally:
            self.attempt.close()

    async def _read_for_usage(self, seconds: float) -> None:
        """Reads on for a moment after a finish reason, since the usage follows it, and then drops the request."""
        try:
            with contextlib.suppress(Failure, TimeoutError):
                async with asyncio.timeout(seconds):
                    while (self._progress.complete or self._progress.unexplained) and (
                        data := await self._source.read()
                    ):
                        self._progress.note_last(self._framer.feed(data))
                        if self._framer.held > sse.MAX_EVENT_BYTES:
                            break
        finally:
            self._stop_reading()

    def _stop_reading(self) -> None:
        """Drops the upstream request, and tells the meter what was seen of it."""
        progress, meter = self._progress, self.attempt.meter
        self._source.close()
        if self._watchdog:
            self._watchdog.cancel()
        self._on_silence = None  # break the reference cycle, which would keep the prompt until garbage collection
        progress.conclude()
        has_ended = progress.complete or bool(progress.unexplained)
        meter.reported, meter.is_final = progress.bill, progress.has_final_bill or bool(progress.unexplained)
        meter.has_output, meter.text_bytes = progress.has_output, progress.text_size
        meter.unseen_seconds = 0 if has_ended else self._silence + self._loop.time() - self._active + IN_TRANSIT

    async def _next(self) -> bytes:
        """Reads once from upstream, and returns what is ready for the caller. An error event raises next time."""
        if self._failure:
            raise self._failure
        if self._drained:
            return b""
        if self._renderer and self._renderer.has_ended and not self._is_rendered:
            return self._render_end(self._renderer)
        data = await self._source.read()
        self._drained = not data
        block, error = split_at_error(self._framer.feed(data) if data else self._framer.finish())
        block, text = self._progress.follow(block)
        if self._progress.unexplained:
            self._failure, self._drained = no_answer(self._progress.unexplained), False
        elif error:
            self._failure, self._drained = Failure(200, error, self.headers), False
        if self._framer.held > sse.MAX_EVENT_BYTES:
            raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
        return self._for_caller(block, text) if block else block

    def _for_caller(self, block: bytes, text: bytes) -> bytes:
        self._bytes += len(block)
        if self._issuer:
            self._issuer.note_events(block)
        block = self._scrubber.scrub(block, text)
        if self._is_relayed and self.plan.extra_usage:
            block = without_usage_chunk(block)
        if not (renderer := self._renderer):
            return block
        block = renderer.feed(block)
        if renderer.kept_bytes > self._context.settings.max_reply_mb * 2**20:
            raise Failure.of(Kind.BLOCKED, "The reply is larger than ROTATOR_MAX_REPLY_MB.")
        if renderer.error:
            self._failure, self._drained = errors.untranslatable(renderer.error), False
        return block

    def _render_end(self, renderer: Renderer) -> bytes:
        """Returns the events that the renderer held back. If the reply is to be repeated, it withholds them."""
        self._is_rendered, last = True, renderer.finish()
        if renderer.error:
            raise errors.untranslatable(renderer.error)
        if renderer.flaw and self._draft.rejects(renderer.flaw, self.plan):
            self._draft.note_rejected(renderer.flaw)
            self._withheld, self._drained = last, True
            return b""
        self._context.is_flawed = renderer.flaw is not None
        return last

    def _last_block(self, failure: Failure) -> bytes:
        """Ends the stream and returns its last events, or raises Unfinished.

        `failure` is why reading stopped. It is ignored if the answer is complete and no error event followed it.
        """
        progress, renderer, last, self._failure = self._progress, self._renderer, b"", None
        progress.conclude()
        is_whole = progress.complete and (failure.kind or progress.was_closed) and not progress.unexplained
        if renderer and is_whole and not self._is_rendered:
            try:
                last = self._render_end(renderer)
            except Failure as untranslatable:
                failure = untranslatable
        if not is_whole or (renderer and renderer.error):
            raise self._broken_off(failure)
        closing = self._inspector.closing if self._is_relayed and not progress.was_closed else b""
        if renderer and renderer.flaw and self._withheld is not None:
            unfinished = self._rejected(renderer.flaw.value, is_whole=True)
            unfinished.withheld = self._withheld + closing
            raise unfinished
        self._end(None)
        return last + closing

    def _broken_off(self, failure: Failure) -> Unfinished:
        if self._renderer and isinstance(self._renderer.error, UnprovedSeamError):
            unfinished = self._rejected(str(self._renderer.error), is_whole=False)
            unfinished.is_unproved = True
            return unfinished
        self._progress.complete = False
        cause = self._end(failure)
        # After these errors, another call would be rejected in the same way, or its reply would be just as large.
        may_continue = cause is not None and cause.kind not in (*CALLER_FAULTS, Kind.BLOCKED)
        return Unfinished(errors.broken_off(cause), may_continue=may_continue, has_tool_call=self.has_tool_call)

    def _rejected(self, reason: str, *, is_whole: bool) -> Unfinished:
        self._closed = True
        self._stop_reading()
        self._progress.complete = False
        self.attempt.reject(reason, is_whole=is_whole)
        return Unfinished(errors.broken_off(None), may_continue=True, has_tool_call=self.has_tool_call)

    def _end(self, failure: Failure | None) -> ClassifiedError | None:
        """Drops the upstream request, records what it used, and ends the attempt."""
        if self._closed:
            return None
        self._closed = True
        is_whole = self._progress.complete
        self._stop_reading()
        self._progress.complete = is_whole
        if failure:
            return self.attempt.fail(failure)
        self.attempt.close(is_whole=is_whole)
        return None

    def _watch(self) -> None:
        """Checks for a stall or an idle timeout. One recurring timer costs less than a timeout on each read."""
        quiet = self._loop.time() - self._active
        if quiet < self._idle:
            is_stalled = quiet >= self._patience
            if is_stalled and self._reading and self._on_silence:
                self._on_silence()
            wait = min(self._patience if is_stalled else self._patience - quiet, self._idle - quiet)
            self._watchdog = self._loop.call_later(wait, self._watch)
            return
        self.drop(f"Nothing came for {self._idle:g} s (ROTATOR_IDLE_TIMEOUT).")
        if not self._reading:
            self.close()
            self._context.abandon()
