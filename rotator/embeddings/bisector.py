"""Finds the text that made a batch fail, so that only the requests that hold it get the error."""

import asyncio
from collections.abc import Callable

from rotator.embeddings.batch import Batch, BatchSpec
from rotator.embeddings.blame import Blame
from rotator.embeddings.queue import QueuedText, Submission, TextQueue, tokens_in
from rotator.embeddings.sender import Sender
from rotator.errors import BadRequestError, ProviderError, RateLimitError, RotatorError
from rotator.failures.rules import KEY_FAULTS, Kind

CONTROLS = 3  # texts that must also fail when sent alone before a 5xx counts as an outage
_NEVER_A_TEXTS_FAULT = KEY_FAULTS | {Kind.UNREACHABLE, Kind.LOADING, Kind.STALE, Kind.BLOCKED}


class Bisector:
    """Sends a batch, and halves it repeatedly if one of its texts may have caused an error.

    A 4xx is about the call, so halving begins at once. A 5xx may be an outage, which more calls would only make
    worse, so the batch is halved only if the target is answering other calls. If it has answered none, a few of the
    batch's own texts are sent alone, as controls. If they all fail, the whole batch fails.

    When both halves are answered, no text was at fault, and the lane's caps are told that the size may have been.
    """

    def __init__(self, spec: BatchSpec, queue: TextQueue, sender: Sender, wake: Callable[[], None]) -> None:
        self._spec, self._queue, self._sender, self._wake = spec, queue, sender, wake
        self._blame = Blame(spec, queue)

    async def resolve(self, batch: Batch, parent: Batch | None = None) -> bool:
        """Sends the batch, and returns True if it was answered without being split.

        Afterwards each of its texts is answered, failed or back in the queue.
        """
        try:
            return await self._sender.send(batch)
        except RotatorError as error:
            await self._refused(batch, error, parent)
            return False
        finally:
            batch.give_back()

    async def _refused(self, batch: Batch, error: RotatorError, parent: Batch | None) -> None:
        if not self._a_text_could_cause(error, batch):
            self._blame.everyone(batch, error)
            return
        if batch.divisible and self._spec.learned.exceeded_by(len(batch.entries), batch.tokens):
            return  # it probed past the cap, or the cap has fallen since, so its texts go back to the queue
        since = parent.sent_at if parent else batch.sent_at
        may_be_outage = not isinstance(error, BadRequestError) and not _answered_since(batch, since)
        if not batch.divisible and (parent or not may_be_outage):
            self._blame.text(batch, error, isolated=parent is not None)
        elif batch.divisible and (not may_be_outage or await self._a_control_passes(batch)):
            await self._halve(batch, error)
        else:
            self._blame.everyone(batch, error)

    def _a_text_could_cause(self, error: RotatorError, batch: Batch) -> bool:
        if isinstance(error, BadRequestError):
            return error.status != 404 and error.param not in ("model", *self._spec.parameters)
        if batch.error is None or batch.error.kind in _NEVER_A_TEXTS_FAULT:
            return False
        # A 429 here means that one key failed on the batch, and the other keys had no room to retry it.
        return isinstance(error, ProviderError) or (isinstance(error, RateLimitError) and batch.divisible)

    async def _a_control_passes(self, batch: Batch) -> bool:
        """Sends a few of the batch's texts alone, and returns True as soon as the target answers any call."""
        controls = _controls(batch.entries)
        for entry in controls:
            if not entry.wanted:
                continue
            control = self._part(batch, [entry])
            # Only the last control tries every key and waits through the retry loop's backoff.
            control.divisible = control.suspected = entry is not controls[-1]
            try:
                if await self._sender.send(control):
                    return True
            except RotatorError:
                if _answered_since(batch, batch.sent_at):
                    return True
            finally:
                batch.take_back(control.release_texts())
        return False

    async def _halve(self, batch: Batch, error: RotatorError) -> None:
        inputs, tokens = len(batch.entries), batch.tokens
        by_caller = _by_caller(batch.entries)
        if len(by_caller) > 1:
            halves = _halves(by_caller)
            answered = await asyncio.gather(*(self._resolve_part(batch, half) for half in halves))
        else:
            # One half after the other, so that the error names the first bad input and no later one is paid for.
            halves = _halves([[entry] for entry in batch.entries if entry.wanted])
            answered = [await self._resolve_part(batch, half) for half in halves]
        if not all(answered) or sum(map(len, halves)) < inputs:  # the bad text may have left with its caller
            return
        learned, now = self._spec.learned, self._spec.services.clock.now()
        if _mentions_length(error):
            learned.tokens.suspect(tokens, max(map(tokens_in, halves)), batch.sent_at, now)
        else:
            learned.inputs.suspect(inputs, max(map(len, halves)), batch.sent_at, now)

    async def _resolve_part(self, batch: Batch, entries: list[QueuedText]) -> bool:
        wanted = [entry for entry in entries if entry.wanted]
        if not wanted or (len(wanted) > 1 and self._spec.learned.exceeded_by(len(wanted), tokens_in(wanted))):
            return False
        part = self._part(batch, wanted)
        part.suspected = True
        return await self.resolve(part, batch) and wanted == entries

    def _part(self, batch: Batch, entries: list[QueuedText]) -> Batch:
        batch.hand_over(entries)
        return Batch(self._spec, self._queue, self._wake, entries)


def _answered_since(batch: Batch, time: float) -> bool:
    return any(candidate.upstream.health.evidence.answered_at > time for candidate in batch.candidates)


def _mentions_length(error: RotatorError) -> bool:
    words = str(error).lower()
    return error.status == 413 or "token" in words or "too large" in words


def _by_caller(entries: list[QueuedText]) -> list[list[QueuedText]]:
    groups: dict[Submission, list[QueuedText]] = {}
    for entry in entries:
        if entry.wanted:
            groups.setdefault(next(iter(entry.waiters)), []).append(entry)
    return list(groups.values())


def _halves(groups: list[list[QueuedText]]) -> list[list[QueuedText]]:
    middle = (len(groups) + 1) // 2
    first = [entry for group in groups[:middle] for entry in group]
    second = [entry for group in groups[middle:] for entry in group]
    return [first, second]


def _controls(entries: list[QueuedText]) -> list[QueuedText]:
    """Chooses the texts to send alone: spread over the batch, and from different callers if there are enough."""
    by_caller = _by_caller(entries)
    if len(by_caller) >= CONTROLS:
        choice = [group[0] for group in by_caller]
    else:
        choice = [entry for group in by_caller for entry in group]
    count = min(CONTROLS, len(choice))
    return [choice[len(choice) * step // count] for step in range(count)]
