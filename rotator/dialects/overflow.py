"""Tells from an error whether a prompt is too long for its model, or only leaves too little room for its cap.

Providers word this in many ways, and some in other languages. So a message's numbers are checked as well as its words.
"""

import re

MIN_ROOM = 256  # tokens; a prompt that leaves less is too long
MIN_WINDOW = 2000  # tokens; a smaller number is not taken for a context window

_PHRASES = re.compile(
    r"context.(length|window|size)|prompt is too long|input token count .{0,20}exceeds|too many tokens"
    r"|maximum prompt length|input is too long|reduce the length of the (messages|prompt)|too large for model",
    re.IGNORECASE,
)
_OTHER_SUBJECT = re.compile(r"image|pixel|tool|schema|max_?(\w+_?)?tokens|budget|per min|quota", re.IGNORECASE)
_FIGURE = re.compile(r"(?<![\w.-])(?:\d{1,3}(?:,\d{3})+|\d{1,9})(?![\w-]|\.\d)")


def is_overflow(message: str) -> bool:
    """Returns whether an error message has a known phrase for a prompt that is too long."""
    return bool(_PHRASES.search(message))


def is_overflow_by_size(message: str, tokens: int, context: int) -> bool:
    """Returns whether a prompt of about `tokens` exceeds the model's context, or a window that the error names.

    The estimate can be too low by half, so a named window counts if it is at most twice `tokens`.
    """
    if _OTHER_SUBJECT.search(message):
        return False
    windows = [size for size in _figures(message) if size >= MIN_WINDOW and _is_round(size)]
    return 0 < context < tokens or any(size <= 2 * tokens for size in windows)


def room_stated(message: str, tokens: int, cap: int) -> int | None:
    """Returns the tokens left for output, if the error says that the prompt and the cap together are too many."""

    def is_like_the_prompt(size: int) -> bool:
        return tokens / 3 <= size <= 3 * tokens + MIN_ROOM

    figures = _figures(message)
    if cap in figures:
        prompts = [size for size in figures if size != cap and is_like_the_prompt(size)]
    else:
        prompts = [size - cap for size in figures if size > cap and not is_like_the_prompt(size)]
    for prompt in sorted(filter(is_like_the_prompt, prompts), key=lambda size: abs(size - tokens)):
        if windows := [size for size in figures if prompt < size < prompt + cap]:
            room = min(windows, key=lambda size: (size == cap, size)) - prompt - 1
            return room if room >= MIN_ROOM else None
    return None


def _figures(message: str) -> list[int]:
    return [int(figure.replace(",", "")) for figure in _FIGURE.findall(message)]


def _is_round(size: int) -> bool:
    """Returns whether a number looks like a context window: a multiple of 128 or 1,000, or one less."""
    return any((size + off) % step == 0 for step in (128, 1000) for off in (0, 1))
