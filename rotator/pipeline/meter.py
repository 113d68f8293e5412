"""Works out what one call has used, from what its reply says or else from how it ended."""

from math import ceil, inf

from rotator.dialects.usage import BYTES_PER_TOKEN
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import Kind
from rotator.model.usage import Bill, Size, Usage

UNSEEN_TOKENS_A_SECOND = 250  # that a stream is taken to produce at most while it sends nothing, as when it reasons


class Meter:
    """Whoever reads the reply notes here what it shows.

    What is not reported is estimated: the prompt and the text at four bytes a token. Under a budget, output that is not
    reported counts at its upper bound instead, which is a token a byte and all that the model could have kept unseen.
    """

    __slots__ = ("_max_output", "has_output", "is_final", "reported", "size", "text_bytes", "unseen_seconds")

    def __init__(self, size: Size, max_output: int | None) -> None:
        """`max_output` is the cap that a budget has reserved for, if the call is under one."""
        self.size, self._max_output = size, max_output
        self.reported: Bill | None = None
        self.is_final = False  # what is reported covers the whole call
        self.has_output, self.text_bytes = False, 0
        self.unseen_seconds = inf  # for which the model may have worked on output that we never got

    def note_reply(self, bill: Bill | None, size: int) -> None:
        """Notes a reply of so many bytes that came whole."""
        self.reported, self.is_final, self.text_bytes, self.unseen_seconds = bill, True, size, 0

    def note_failure(self, error: ClassifiedError, *, was_taken: bool) -> None:
        """Notes that the call failed, after the provider had begun to answer it or before."""
        if self.reported:
            return
        if error.replied and not self.has_output:  # it was refused, though perhaps inside a 200
            self.size, self.unseen_seconds = self.size if error.kind is Kind.TIMEOUT else Size(0), 0
        elif not (was_taken or error.has_hung):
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
        seconds = inf if self.size.units else self.unseen_seconds  # an image's tokens are not its bytes
        most = self._max_output * self.size.answers
        return int(min(self.text_bytes + UNSEEN_TOKENS_A_SECOND * seconds * self.size.answers, most))
