"""The caller's text is never evidence: a provider may quote it, and it may say anything."""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property

MOST_SEARCHED = 2**17  # bytes at each end of a request

_NOT_LETTERS = re.compile(r"\\[nrtbf]|\\u00[01][0-9a-f]|[\W_]+?")


def _folded(text: str) -> str:
    """Only the letters and digits, so that no case, spacing, escape or look-alike hides a match."""
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold())


class Echo:
    """Tells whether words in a reply could have come from the request, which is read only if that is asked."""

    def __init__(self, sent: Callable[[], bytes]) -> None:
        self._sent = sent

    def could_be(self, words: str) -> bool:
        return _folded(words) in self._text

    @property
    def partial(self) -> bool:
        """Whether the request is too long to be searched whole."""
        return len(self._request) > 2 * MOST_SEARCHED

    def cut_at_quote(self, message: str) -> str:
        """The message up to the first three words in a row that are in the request too."""
        for run in re.finditer(r"\b(?=(\w+ \w+ \w+|[^\x00-\x7f]{6}))", message):
            if run[1].encode() in self._ends:
                return message[: run.start()] + "..."
        return message

    @cached_property
    def _request(self) -> bytes:
        return self._sent()

    @cached_property
    def _ends(self) -> bytes:
        request = self._request
        return request[:MOST_SEARCHED] + request[-MOST_SEARCHED:] if self.partial else request

    @cached_property
    def _text(self) -> str:
        return _folded(self._ends.decode(errors="ignore"))
