"""Which callers a failed batch's error reaches, and in what words."""

import copy

from rotator.embeddings.batch import Batch, BatchSpec
from rotator.embeddings.queue import QueuedText, Submission, TextQueue
from rotator.errors import RateLimitError, RotatorError


class Blame:
    """Ends submissions with an error. Nobody reads a provider's words about a call that held another's text."""

    def __init__(self, spec: BatchSpec, queue: TextQueue) -> None:
        self._spec, self._queue = spec, queue

    def everyone(self, batch: Batch, error: RotatorError) -> None:
        """No text is at fault. A batch that never got a key stands for the whole queue."""
        submissions = _waiting_for(batch.entries) if batch.entries else self._queue.submissions
        if isinstance(error, RateLimitError) and error.code != "queue_full":
            submissions = self._out_of_time(submissions, batch, error.retry_after or 0)
        for submission in submissions:
            submission.end(_own_copy(error, submission, batch.entries))

    def text(self, batch: Batch, error: RotatorError, *, isolated: bool) -> None:
        """The batch cannot be halved, and what it holds is at fault."""
        entries = batch.entries
        if not entries and batch.head and error.status == 413:  # no key could ever have room for it
            entries = [batch.head]
        if len(entries) != 1 or error.param not in (None, "input", "input[0]"):
            self.everyone(batch, error)
            return
        for submission in _waiting_for(entries):
            own = _own_copy(error, submission, batch.entries)
            if isolated or submission.record.inputs > 1:
                own.param = f"input[{submission.texts[entries[0].digest].index}]"
                own.message = f"{own.param} was refused. {error.message}".strip()
            submission.end(own)

    def _out_of_time(self, submissions: list[Submission], batch: Batch, wait: float) -> list[Submission]:
        """Those with time to spare stay queued. But if nothing has moved, one goes, so that the lane cannot spin."""
        spare = self._spec.settings.max_wait - wait
        late = [submission for submission in submissions if submission.stalled_for() > spare]
        stuck = [submission for submission in submissions if submission.progressed_at <= batch.made_at]
        return late or stuck[:1]


def _waiting_for(entries: list[QueuedText]) -> list[Submission]:
    waiters = dict.fromkeys(submission for entry in entries for submission in entry.waiters)
    return [submission for submission in waiters if not submission.over]


def _own_copy(error: RotatorError, submission: Submission, sent: list[QueuedText]) -> RotatorError:
    own = copy.copy(error)
    all_its_own = bool(sent) and all(entry.digest in submission.texts for entry in sent)
    if not all_its_own or isinstance(error, RateLimitError):
        own.detail = ""
    if not own.message and not own.detail:
        own.message = f"The provider refused '{error.param}'." if error.param else "The provider refused the batch."
    return own
