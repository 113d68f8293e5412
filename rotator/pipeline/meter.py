"""Works out what one call has used, from what its reply says or else from how it ended."""

from math import ceil, inf

from rotator.dialects.usage import BYTES_PER_TOKEN
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import Kind
from rotator.model.usage import Bill, Size, Usage

UNSEEN_TOKENS_A_SECOND = 250  # the most that a silent stream is assumed to generate, as when the model reasons


class Meter:
    """Collects what is seen of one call's reply, and turns it into a bill. The reply's reader sets its fields.

    Usage that is not reported is estimated at four bytes a token, for both prompt and text. Under a budget, unreported
    output is counted at its upper bound instead: one token a byte, plus all that the model could have generated unseen.
    """

    __slots__ = ("_max_output", "has_output", "is_final", "reported", "size", "text_bytes", "unseen_seconds")

    def __init__(self, size: Size, max_output: int | None) -> None:
        """`max_output` is the output cap that a budget reserved for, or None if the call is under no budget."""
        self.size, self._max_output = size, max_output
        self.reported: Bill | None = None
        self.is_final = False  # what is reported covers the whole call
        self.has_output, self.text_bytes = False, 0
        self.unseen_seconds = inf  # how long the model may have worked on output that we never received

    def note_reply(self, bill: Bill | None, size: int) -> None:
        """Records a non-streamed reply of `size` bytes."""
        self.reported, self.is_final, self.text_bytes, self.unseen_seconds = bill, True, size, 0

    def note_failure(self, error: ClassifiedError, *, was_accepted: bool) -> None:
        """Records a failure, which decides how much of the call is billed if the provider reported no usage.

        `was_accepted` means that the provider had accepted the call with a 200.
        """
        if self.reported:
            return
        if error.replied and not self.has_output:  # the provider sent an error, perhaps inside a 200
            self.size, self.unseen_seconds = self.size if error.kind is Kind.TIMEOUT else Size(0), 0
        elif not (was_accepted or error.has_hung):
            self.size, self.unseen_seconds = self.size if error.kind in (Kind.EMPTY, Kind.DOWN) else Size(0), 0

    def bill(self) -> tuple[Bill, bool]:
        """Returns what is charged, and whether any of it is an estimate."""
        size, bill = self.size, self.reported or Bill()
        sent, received, cached, written, _ = bill.usage
        if size.options and not bill.options:
            bill = bill._replace(options=size.options)
        if size.units and self._max_output is None:  # it is priced by the unit, or by the tokens that it reports
            return bill._replace(usage=bill.usage._replace(units=size.units)), False
        if self.is_final and sent and not size.units:
            return bill, False
        if not (self.is_final and (received or self.reported)):
            received, bill = max(received, self._unreported_output()), bill._replace(cost=None)
        usage = Usage(sent or size.prompt, received, cached, written, size.units)
        return bill._replace(usage=usage), usage[:2] != bill.usage[:2] or (
            self.reported is not None and not self.is_final
        )

    def _unreported_output(self) -> int:
        if self.size.output == 0:
            return 0
        if self._max_output is None:
            return ceil(self.text_bytes / BYTES_PER_TOKEN)
        seconds = inf if self.size.units else self.unseen_seconds  # bytes say nothing of an image's tokens
        most = self._max_output * self.size.answers
        return int(min(self.text_bytes + UNSEEN_TOKENS_A_SECOND * seconds * self.size.answers, most))
