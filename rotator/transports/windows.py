"""Divides a long text into the windows that a local model reads one at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rotator.errors import BadRequestError

MAX_TOKENS = 2**20  # in one text; embedding this many takes minutes of CPU time
PIECE_LENGTH = 16_384  # characters that are tokenized at once


class Frame(NamedTuple):
    """The token ids that surround the text in every window, and the model's token limit."""

    opening: list[int]
    prompt: list[int]
    closing: list[int]
    limit: int


class TextWindows:
    """A long text as consecutive windows that do not overlap. Each has the special tokens and the prompt."""

    def __init__(self, ids: Sequence[int], frame: Frame) -> None:
        """`ids` covers the prompt and the text together, so the prompt's last token may have merged with the text."""
        shared = next((n for n, (a, b) in enumerate(zip(frame.prompt, ids, strict=False)) if a != b), len(frame.prompt))
        self._before, self._after = frame.opening + frame.prompt[:shared], frame.closing
        self._ids = ids[shared:]
        self._size = frame.limit - len(self._before) - len(self._after)
        if self._size < 1:
            raise too_long(f"has no room beside its prompt in this model's {frame.limit} tokens")

    @property
    def tokens(self) -> int:
        """The token count that a model with no limit would report. Tokens that every window repeats count once."""
        return len(self._before) + len(self._ids) + len(self._after)

    def __iter__(self) -> Iterator[tuple[list[int], float]]:
        """Yields each window's token ids, and the fraction of the text that it covers."""
        for start in range(0, len(self._ids), self._size):
            own = self._ids[start : start + self._size]
            yield [*self._before, *own, *self._after], len(own) / len(self._ids)


def pieces_of(text: str) -> Iterator[str]:
    """Yields the text in pieces. Each ends before a space or a line break if possible, so that no word is split."""
    start = 0
    while len(text) - start > PIECE_LENGTH:
        limit = start + PIECE_LENGTH
        end = next((found for gap in " \n" if (found := text.rfind(gap, start + 1, limit)) > 0), limit)
        yield text[start:end]
        start = end
    yield text[start:]


def too_long(problem: str) -> BadRequestError:
    return BadRequestError(f"The text {problem}.", code="context_length_exceeded", param="input")
