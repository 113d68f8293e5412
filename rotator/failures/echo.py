"""Detects text that a provider's error copied from the request.

Such text is ignored when the error is classified, so that a caller cannot fake a rate limit or a bad key. It is also
removed before the error is stored, so that no part of a prompt is kept.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property

from rotator.failures.vocabulary import ERROR_WORDS

MAX_SEARCHED = 2**17  # bytes at each end of a request
MIN_TELLING_LENGTH = 4  # letters or digits; fewer are found in almost any request

_NOT_LETTERS = re.compile(r"\\[nrtbf]|\\u00[01][0-9a-f]|[\W_]+?")
_WORD = re.compile(r"(?:\\+u[0-9a-fA-F]{4}|\\+x[0-9a-fA-F]{2}|%[0-9a-fA-F]{2})+|\w+")
_PART = re.compile(r"[^\W\d_]+|\d+")


def _folded(text: str) -> str:
    """Returns only the letters and digits, normalised so that case, spacing, escapes and look-alikes hide no match."""
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold())


def _pieces(part: str) -> list[str]:
    """Returns the substrings to search the request for: an ASCII word whole, or any other in runs of three characters.

    In a script with no spaces, quoted text runs into the provider's own words.
    """
    return [part] if part.isascii() else [part[start : start + 3] for start in range(max(len(part) - 2, 1))]


class Echo:
    """Tells whether words in a reply could have come from the request. The request is read only when needed."""

    def __init__(self, sent: Callable[[], bytes]) -> None:
        self._sent = sent

    def could_be(self, words: str) -> bool:
        """Returns whether these words also occur in the searched part of the request."""
        return _folded(words) in self._text

    @property
    def partial(self) -> bool:
        """Whether the request is too long to be searched whole."""
        return len(self._request) > 2 * MAX_SEARCHED

    def _cut_at_quote(self, message: str) -> str:
        """Cuts the message at the first three words, or six non-ASCII characters, in a row that are in the request."""
        for run in re.finditer(r"\b(?=(\w+ \w+ \w+|[^\x00-\x7f]{6}))", message):
            if run[1].encode() in self._ends:
                return message[: run.start()] + "..."
        return message

    def without_quotes(self, message: str, harmless: str = "") -> str:
        """Returns the message with the request's text removed, so that it is safe to store.

        The message is cut at the first quoted passage, and any single word from the request becomes "...". Common error
        words, short words, the request's field names and the words in `harmless` are kept, unless they are next to a
        hidden word both here and in the request.
        """
        message, allowed = self._cut_at_quote(message), set(_WORD.findall(harmless))
        words = _WORD.findall(message)
        hidden = [word not in allowed and self._may_have_said(word) for word in words]
        gaps = range(1, len(words))
        for gap in [*gaps, *reversed(gaps)]:
            if hidden[gap - 1] != hidden[gap] and self._may_have_said_both(words[gap - 1], words[gap]):
                hidden[gap - 1] = hidden[gap] = True
        hides = iter(hidden)
        return re.sub(
            r"\.{3}(\W{0,2}\.{3})+", "...", _WORD.sub(lambda word: "..." if next(hides) else word[0], message)
        )

    def _may_have_said_both(self, first: str, second: str) -> bool:
        """Returns whether the two words may be next to each other in the request."""
        pair = first.casefold(), second.casefold()
        if self.partial and ERROR_WORDS.isdisjoint(pair):
            return True
        return re.search(r"(\W|\\[nrt]){1,3}".join(map(re.escape, pair)), self._lower) is not None

    def _may_have_said(self, word: str) -> bool:
        """Returns whether the word is distinctive and may come from the request."""
        if word.startswith(("\\", "%")):  # escapes could spell anything
            return True
        telling = [part for part in _PART.findall(word.casefold()) if part not in ERROR_WORDS]
        long_parts = [part for part in telling if len(part) >= MIN_TELLING_LENGTH or not part.isascii()]
        if not long_parts and (len(telling) < 2 or len(word) < MIN_TELLING_LENGTH):
            return False
        if f'"{word}":'.encode() in self._ends:
            return False
        if self.partial:
            return True  # it may be in the middle, which is not searched
        pieces = [word.casefold(), *(piece for part in long_parts for piece in _pieces(part))]
        return any(piece in self._lower for piece in pieces)

    @cached_property
    def _lower(self) -> str:
        return self._ends.decode(errors="ignore").casefold()

    @cached_property
    def _request(self) -> bytes:
        return self._sent()

    @cached_property
    def _ends(self) -> bytes:
        request = self._request
        return request[:MAX_SEARCHED] + request[-MAX_SEARCHED:] if self.partial else request

    @cached_property
    def _text(self) -> str:
        return _folded(self._ends.decode(errors="ignore"))
