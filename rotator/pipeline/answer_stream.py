"""The stream that a caller reads. When the upstream call behind it is cut, it asks for the rest of the answer."""

import asyncio
import contextlib

from rotator.dialects import requests
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.events import Tokens
from rotator.dialects.sequel import ContinuationMethod, Sequel, ways_to_ask
from rotator.dialects.side_effects import has_side_effects
from rotator.dialects.transcript import Sent
from rotator.errors import BadRequestError, RotatorError
from rotator.failures.attempt_log import AttemptLog
from rotator.model.record import CONTINUATION, HEDGE, REPEAT
from rotator.pipeline.attempt import Attempt, CallFailed, NotSent
from rotator.pipeline.context import Context
from rotator.pipeline.draft import Draft
from rotator.pipeline.race import take_hedge
from rotator.pipeline.requester import Requester
from rotator.pipeline.stream import Stream
from rotator.pipeline.upstream_stream import Unfinished, UpstreamStream

MAX_FURTHER_CALLS = 8  # for one answer
MAX_FRUITLESS_CALLS = 3  # calls in a row that add nothing to the answer
MAX_UNPROVED_SEAMS = 2  # sequels that fail the seam check at one cut
# Seconds of silence before a stream is hedged. The longer is for tool calls and reasoning, which may not stream.
STALL_SECONDS, LONG_STALL_SECONDS = 10.0, 90.0


class _Gap:
    """The place where an answer stopped, and what has been tried to get past it."""

    def __init__(self, unfinished: Unfinished, size: int) -> None:
        self.latest = self.first = unfinished  # the caller gets the first one's error
        self.size = size  # the transcript's size at the cut
        self.withheld: bytes | None = None  # the end of a flawed reply, which is better than an error
        self.owes_tool_call = False
        self.ways: list[ContinuationMethod] | None = None  # the methods that have not been ruled out
        self.calls = self.unproved = 0

    def note(self, unfinished: Unfinished) -> None:
        self.latest, self.owes_tool_call = (
            unfinished,
            self.owes_tool_call or (unfinished.has_tool_call and not unfinished.is_unproved),
        )
        self.withheld = self.withheld if unfinished.withheld is None else unfinished.withheld
        if unfinished.is_unproved and self.ways:
            self.unproved += 1
            del self.ways[0]

    @property
    def is_worth_another_call(self) -> bool:
        has_tried_enough = self.calls >= MAX_FRUITLESS_CALLS or self.unproved >= MAX_UNPROVED_SEAMS or self.ways == []
        return self.latest.may_continue and not has_tried_enough


class AnswerStream(Stream):
    """Reads from one upstream stream after another, until the answer is complete."""

    def __init__(self, context: Context, draft: Draft, requester: Requester, upstream: UpstreamStream) -> None:
        self._context, self._draft, self._requester = context, draft, requester
        self._transcript, self._keep_alive = draft.transcript, INSPECTORS[draft.request.route].keep_alive
        self._gap: _Gap | None = None
        self._cut_by: frozenset[str] = frozenset()
        self._further_calls = 0
        self._hedge_task: asyncio.Task[None] | None = None  # hedges a call that has stalled
        self._hedge_stream: UpstreamStream | None = None  # the hedge's stream, once it has won
        self._is_closed = self._has_withheld_end = False
        self._follow(upstream)

    @property
    def complete(self) -> bool:
        return self._upstream.complete or self._has_withheld_end

    async def read(self) -> bytes:
        while True:
            try:
                block = await self._upstream.read()
            except Unfinished as unfinished:
                gap = self._note_gap(unfinished)
                if await self._continue_from(gap):
                    continue
                if gap.withheld is None:
                    raise gap.first.error from None
                block, self._has_withheld_end, self._context.is_flawed = gap.withheld, True, True
            if block is not self._keep_alive:
                self._transcript.add(block)
                if self._hedge_task:
                    await self._cancel_hedge()
            return block

    def close(self) -> None:
        self._is_closed = True
        self._upstream.close()
        if self._hedge_stream:
            self._hedge_stream.close()
        if self._hedge_task and self._hedge_task.cancel():
            self._context.cleanup_task = self._hedge_task

    def error_event(self, error: RotatorError) -> bytes:
        return self._draft.error_event(error)

    def _follow(self, upstream: UpstreamStream) -> None:
        self._upstream = upstream
        if self._is_closed:
            upstream.close()
            return
        body = self._draft.request.body
        expects_pauses = body.get("tools") or requests.reasoning_level(body)
        upstream.watch(self._start_hedge, LONG_STALL_SECONDS if expects_pauses else STALL_SECONDS)

    def _note_gap(self, unfinished: Unfinished) -> _Gap:
        if not self._gap or self._gap.size != self._transcript.size:
            self._gap = _Gap(unfinished, self._transcript.size)
        self._gap.note(unfinished)
        if unfinished.withheld is None:
            self._cut_by |= {self._upstream.attempt.key.fingerprint}
        return self._gap

    async def _continue_from(self, gap: _Gap) -> bool:
        """Switches to a call that continues the answer from the gap. Returns False if there is none."""
        if winner := self._hedge_stream:
            self._hedge_stream = self._hedge_task = None
            self._follow(winner)
            return True
        await self._cancel_hedge()
        if not gap.latest.may_continue or not (sent := await self._what_was_sent()):
            return False
        gap.ways = self._ways_to_ask(sent) if gap.ways is None else gap.ways
        purpose = CONTINUATION if sent.text or sent.thoughts else REPEAT
        while gap.is_worth_another_call and self._further_calls < MAX_FURTHER_CALLS and not self._is_closed:
            gap.calls, self._further_calls = gap.calls + 1, self._further_calls + 1
            sequel = self._sequel(sent, gap.ways[0], owes_tool_call=gap.owes_tool_call)
            try:
                call = await self._requester.further_call(purpose, self._upstream.attempt.target, sequel)
                upstream, _ = await self._requester.send(call, self._cut_by)
            except RotatorError as error:
                if not isinstance(error, BadRequestError) or error.content_refused:
                    return False
                del gap.ways[0]  # the provider may reject only this continuation method
            else:
                assert isinstance(upstream, UpstreamStream)
                self._follow(upstream)
                return True
        return False

    async def _what_was_sent(self) -> Sent | None:
        """Returns what the caller has received, or None if the answer may not be continued from there."""
        wanted, transcript, body = self._draft.wanted, self._transcript, self._draft.request.body
        if not wanted or has_side_effects(self._upstream.plan.request):
            return None
        is_long = transcript.size > requests.SLICE
        sent = await asyncio.to_thread(transcript.read, wanted.dialect) if is_long else transcript.read(wanted.dialect)
        if not sent or not sent.events:
            return sent
        is_allowed = self._context.settings.continue_ or not (sent.text or sent.thoughts)
        return sent if is_allowed and wanted.prompt and not requests.wants_logprobs(body) else None

    def _ways_to_ask(self, sent: Sent) -> list[ContinuationMethod]:
        wanted = self._draft.wanted
        return ways_to_ask(sent, wanted.prompt) if wanted and wanted.prompt else [ContinuationMethod.RESTART]

    def _sequel(self, sent: Sent, way: ContinuationMethod, *, owes_tool_call: bool) -> Sequel | None:
        """Returns the sequel to ask for, or None if nothing was sent, so that the next reply is read as a first."""
        if not sent.events:
            return None
        return Sequel(sent, way, owes_tool_call, Tokens(*self._context.record.usage[:4]))

    def _start_hedge(self) -> None:
        if self._context.settings.hedge and not self._hedge_task and self._further_calls < MAX_FURTHER_CALLS:
            self._hedge_task = self._context.services.tasks.run_once("rescue a stream", self._hedge_stalled_call())

    async def _hedge_stalled_call(self) -> None:
        """Asks another key for the rest. The stalled call can still win until the new one passes the seam check."""
        services, stalled = self._context.services, self._upstream
        if not (sent := await self._what_was_sent()):
            return
        with contextlib.suppress(RotatorError, NotSent, CallFailed, Unfinished):
            sequel = self._sequel(sent, self._ways_to_ask(sent)[0], owes_tool_call=stalled.has_tool_call)
            call = await self._requester.further_call(HEDGE, stalled.attempt.target, sequel)
            if not (lease := take_hedge(services, call, AttemptLog(0, 0, 0), [stalled.attempt.lease], hedges=0)):
                self._hedge_task = None  # try again at the next check, when a key may be free
                return
            self._further_calls += 1
            upstream = await (attempt := Attempt(services, call, lease, 0, CONTINUATION)).run()
            assert isinstance(upstream, UpstreamStream)
            await upstream.wait_for_events()
            self._hedge_stream = upstream
            self._requester.adopt(call, attempt)
            slow = stalled.attempt.lease.candidate
            slow.upstream.on_hedge_won(slow.demand.client, services.clock.now())
            stalled.drop("Nothing came for a long time, and another call went on with the answer.")

    async def _cancel_hedge(self) -> None:
        task, self._hedge_task = self._hedge_task, None
        if self._hedge_stream:
            self._hedge_stream.close()
            self._hedge_stream = None
        if task and task.cancel():
            await asyncio.wait([task])
