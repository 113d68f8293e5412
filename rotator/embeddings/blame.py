"""Decides which callers get a failed batch's error, and what it says to each."""

import copy

from rotator.embeddings.batch import Batch, BatchSpec
from rotator.embeddings.queue import QueuedText, Submission, TextQueue
from rotator.errors import RateLimitError, RotatorError


class Blame:
    """Ends submissions with an error.

    The provider's own message is withheld if the call held another caller's text, since it might quote that text.
    """

    def __init__(self, spec: BatchSpec, queue: TextQueue) -> None:
        self._spec, self._queue = spec, queue

    def everyone(self, batch: Batch, error: RotatorError) -> None:
        """Fails the batch's submissions with an error that no one text caused.

        If the batch is empty because it never got a key, the error applies to every submission in the queue. A rate
        limit fails only those that cannot wait for it to pass.
        """
        submissions = _waiting_for(batch.entries) if batch.entries else self._queue.submissions
        if isinstance(error, RateLimitError) and error.code != "queue_full":
            submissions = self._out_of_time(submissions, batch, error.retry_after or 0)
        for submission in submissions:
            submission.end(_own_copy(error, submission, batch.entries))

    def text(self, batch: Batch, error: RotatorError, *, isolated: bool) -> None:
        """Fails the submissions of a batch that cannot be halved, and names the input at fault where it can.

        `isolated` means that the batch is a part of a larger one that failed.
        """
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
        """Returns the submissions that cannot wait another `wait` seconds. The others stay queued.

        If all can wait, it returns one that has made no progress since the batch was created, so that the lane cannot
        loop forever.
        """
        spare = self._spec.settings.max_wait - wait
        late = [submission for submission in submissions if submission.stalled_for() > spare]
        stuck = [submission for submission in submissions if submission.progressed_at <= batch.made_at]
        return late or stuck[:1]


def _waiting_for(entries: list[QueuedText]) -> list[Submission]:
    waiters = dict.fromkeys(submission for entry in entries for submission in entry.waiters)
    return [submission for submission in waiters if not submission.over]


def _own_copy(error: RotatorError, submission: Submission, sent: list[QueuedText]) -> RotatorError:
    """Returns a copy of the error that is safe to show to this submission's caller."""
    own = copy.copy(error)
    all_its_own = bool(sent) and all(entry.digest in submission.texts for entry in sent)
    if not all_its_own or isinstance(error, RateLimitError):
        own.detail = ""
    if not own.message and not own.detail:
        own.message = f"The provider refused '{error.param}'." if error.param else "The provider refused the batch."
    return own
