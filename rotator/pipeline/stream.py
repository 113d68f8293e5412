"""A stream, which holds its attempt. Up to the first output it can still fail over; after that it only relays."""

import asyncio
from collections import deque
from typing import Any

from rotator.dialects import sse
from rotator.dialects.amendments import is_overflow
from rotator.dialects.apis import SIGNALS
from rotator.dialects.chat.signals import without_usage_chunk
from rotator.dialects.signals import split_at_error
from rotator.dialects.usage import usage_in
from rotator.errors import RotatorError, StreamError
from rotator.failures.rules import Kind
from rotator.failures.verdicts import Failure, Verdict
from rotator.model.redaction import StreamScrubber
from rotator.model.request import Reply
from rotator.model.usage import Usage
from rotator.pipeline.attempt import Attempt
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuer
from rotator.pipeline.plan import Plan
from rotator.transports.base import unusable

MOST_HELD = 64 * 2**20  # bytes of one event, or of all that precedes the first output
_TAIL = 4  # the finish reason, the usage and the closing event are among the last few


class Stream:
    """Whole server-sent events, as bytes. `read` raises StreamError if the provider breaks off."""

    def __init__(
        self, context: Context, attempt: Attempt[Any], reply: Reply, plan: Plan, estimate: int, issuer: Issuer | None
    ) -> None:
        """`estimate` stands for the prompt's tokens if the provider reports none."""
        assert reply.source
        self._context, self._attempt, self._source = context, attempt, reply.source
        self._estimate, self._issuer, self._extra_usage = estimate, issuer, plan.extra_usage
        self._signals = SIGNALS[plan.request.route]
        self._translator = plan.translation and plan.translation.reply(int(context.services.clock.now()), estimate)
        self._scrubber = StreamScrubber(attempt.key.secret, self._signals.delta_text)
        self._idle = context.settings.idle_timeout
        self._choices, self._finished = self._signals.choices_asked(plan.request.body), set[int]()
        self._framer = sse.Framer()
        self._opening = b""
        self._first: dict[str, Any] = {}
        self._tail: deque[bytes] = deque(maxlen=_TAIL)
        self._usage = Usage()
        self._failure: Failure | None = None
        self._drained = self._reading = self._closed = False
        self._has_output = self._has_answer = False
        self._bytes, self._event_size = 0, 1
        self._watchdog: asyncio.TimerHandle | None = None
        self.headers = reply.headers
        self.complete = False

    async def open(self) -> None:
        """Read to the first output. Raises Failure, with the stream closed."""
        blocks = []
        try:
            while True:
                blocks.append(await self._next())
                if self._has_output:
                    break
                if self._drained or self._bytes > MOST_HELD:
                    raise Failure.of(Kind.EMPTY, "The stream ended without any output.")
        except BaseException:
            self._source.close()
            raise
        self._opening = b"".join(blocks)
        self._loop = asyncio.get_running_loop()
        self._active = self._loop.time()
        self._watchdog = self._loop.call_later(self._idle, self._watch)

    async def read(self) -> bytes:
        """The next events, or none at the end."""
        if self._opening:
            block, self._opening = self._opening, b""
            return block
        if self._closed:
            if self._failure:
                raise StreamError("The stream was closed because nobody read it (ROTATOR_IDLE_TIMEOUT).")
            return b""
        self._reading = True
        try:
            while not (block := await self._next()) and not self._drained:
                if self._translator and self._tail:  # it may be holding a call until that is whole
                    self._active = self._loop.time()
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
        closed_properly = self._inspect_tail()
        if self.complete and (failure.kind or closed_properly):
            self._failure = None
            self._end(None)
            if self._translator:
                return self._translator.finish()
            return b"" if closed_properly else self._signals.closing
        self.complete, self._failure = False, None
        raise _broken_off(self._end(failure))

    def error_event(self, error: RotatorError) -> bytes:
        if self._translator:
            return self._translator.fail(error)
        last = sse.parse(self._last_events()[-1]) if self._tail else {}
        return self._signals.error_event(error, self._first, last)

    def close(self) -> None:
        """Drop the upstream request and free the key. Closing twice is harmless."""
        if not self._closed:
            self._inspect_tail()
            self._end(None)

    async def _next(self) -> bytes:
        if self._failure:
            raise self._failure
        if self._drained:
            return b""
        data = await self._source.read()
        self._drained = not data
        block, error = split_at_error(self._framer.feed(data) if data else self._framer.finish())
        if error:
            self._failure = Failure(200, error, self.headers)
            self._drained = False
        if not self._has_answer:
            block = self._until_answer(block)
        if not block:
            if self._framer.held > MOST_HELD:
                raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
            return block
        if b"data:" in block:  # keep-alive comments must not push the end out of the tail
            self._tail.append(block)
        self._bytes += len(block)
        if self._choices > 1:
            self._finished.update(*(self._signals.choices_finished(sse.parse(event)) for event in sse.events(block)))
        if self._issuer:
            self._issuer.note_events(block)
        block = self._scrubber.scrub(block)
        if not self._translator:
            return without_usage_chunk(block) if self._extra_usage else block
        if self._bytes > self._context.settings.max_reply_mb * 2**20:  # a translator keeps some of what it reads
            raise Failure.of(Kind.BLOCKED, "The reply is larger than ROTATOR_MAX_REPLY_MB.")
        return self._translator.feed(block)

    def _until_answer(self, block: bytes) -> bytes:
        """Look at each event until the answer begins. The block is cut where the stream ends without one."""
        start = 0
        while not self._has_answer and (end := block.find(b"\n\n", start)) >= 0:
            event = sse.parse(block[start:end])
            self._first = self._first or event
            self._note_usage(event)
            self._has_answer = self._signals.says(event)
            if not self._has_answer and (reason := self._signals.unexplained(event)):
                self._failure, self._drained = unusable(b"", self.headers, reason), False
                return block[:start]
            if not self._has_output and (self._has_answer or self._signals.is_output(event)):
                self._has_output, self._event_size = True, end + 2 - start
            start = end + 2
        return block

    def _last_events(self) -> list[bytes]:
        events: list[bytes] = []
        for block in reversed(self._tail):
            events[:0] = [event for event in block.rsplit(b"\n\n", _TAIL + 1)[-_TAIL - 1 :] if b"data:" in event]
            if len(events) >= _TAIL:
                break
        return events or [b""]

    def _inspect_tail(self) -> bool:
        """Take the usage and the end from the last events. True if `[DONE]` is among them."""
        done = False
        all_finished = self._choices == 1 or len(self._finished) >= self._choices
        for text in self._last_events():
            if text.endswith(b"[DONE]"):
                self.complete = self.complete or self._signals.closing == sse.DONE
                done = self.complete
            elif event := sse.parse(text):
                self._note_usage(event)
                self.complete = self.complete or (all_finished and self._signals.is_end(event))
        return done

    def _note_usage(self, event: dict[str, Any]) -> None:
        if usage := usage_in(event):
            self._usage = Usage(*map(max, usage, self._usage))

    def _end(self, failure: Failure | None) -> Verdict | None:
        """Drop the upstream request, record what it used, and end the attempt."""
        if self._closed:
            return None
        self._closed = True
        self._source.close()
        if self._watchdog:
            self._watchdog.cancel()
        output = self._usage.output
        if not (self.complete and output):
            output = max(output, self._bytes // self._event_size)  # an event is about a token
        usage = self._context.record.usage = Usage(self._usage.input or self._estimate, output, self._usage.cached)
        if failure:
            return self._attempt.fail(failure, usage.total)
        self._attempt.close(usage.total)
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


def _broken_off(verdict: Verdict | None) -> StreamError:
    """Where the request is at fault, the provider's code is kept, since clients act on it."""
    error = StreamError("The provider broke off its answer.", detail=verdict.message if verdict else "")
    if verdict and verdict.status == 400:
        error.code = "context_length_exceeded" if is_overflow(verdict.message) else verdict.code or error.code
        error.extra = dict(verdict.extra or {})
    return error
