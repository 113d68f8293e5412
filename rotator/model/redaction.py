"""Keeping keys out of what is shown and stored.

A provider may echo a key as it is, URL-encoded, JSON-escaped, in base64, cut short, or across the events of a
stream. So what is hidden is any long enough stretch of the key or of its base64, once escapes are read.

That is too slow to look for everywhere. Replies are searched for a few probes, which are short pieces of the key
that no encoding alters, and only the surroundings of a probe are read closely.
"""

import base64
import re
from functools import cached_property, lru_cache

# A shorter key is a placeholder such as "ollama", and a model may well say that word.
SHORTEST_SECRET = 16
# So many characters of a key in a row are hidden. Fewer may be a prefix that every key of its provider has.
STRETCH = 16
REDACTED = b"[redacted]"

_LONGEST_ESCAPE = len(r"\u002f")
_CHARACTER = re.compile(rb"%(?:25)*[0-9a-fA-F]{2}|\\+u00[0-9a-fA-F]{2}|\\+/|\\.|.", re.DOTALL)
_UNALTERED = re.compile(rb"[\w.-]+")
_ALPHANUMERIC = re.compile(rb"[A-Za-z0-9]+")
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_ACCOUNT_IDS = re.compile(
    r"\borg[-_][A-Za-z0-9]{16,}|\bproj_[A-Za-z0-9]{16,}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b[\w-]{2,24}\*{3,200}[\w-]{2,8}|(?<=[?&]key=)[\w%-]+|\bAIza[\w-]{30,}|\b(?:sk-|gsk_|xai-|hf_)[\w-]{20,}"
)

Span = tuple[int, int]


class _Finder:
    """Finds the traces of one key."""

    def __init__(self, secret: str) -> None:
        self._key = key = secret.encode()
        self._stretch = stretch = min(STRETCH, len(key) - 4)
        # A key that follows other bytes has three spellings in base64, by where it starts in a group of three.
        self._base64 = [base64.b64encode(key[start:])[:-4] for start in range(3)]
        self.probes = [_longest(_UNALTERED, key[:stretch]), _longest(_UNALTERED, key[-stretch:])]
        self.probes += [_longest(_ALPHANUMERIC, encoded[:stretch]) for encoded in self._base64]

    @cached_property
    def close_probes(self) -> list[bytes]:
        """Enough to find a stretch from the middle of the key too."""
        half = self._stretch // 2
        starts = range(0, len(self._key) - half + 1, half)
        return self.probes[2:] + [_longest(_UNALTERED, self._key[start : start + half]) for start in starts]

    @cached_property
    def _stretches(self) -> frozenset[bytes]:
        forms = [self._key, *self._base64, *(encoded.translate(_URL_SAFE) for encoded in self._base64)]
        return frozenset(form[at : at + self._stretch] for form in forms for at in range(len(form) - self._stretch + 1))

    def find(self, content: bytes, probes: list[bytes]) -> list[Span]:
        reach = _LONGEST_ESCAPE * len(self._key)
        near: list[Span] = []
        for probe in probes:
            at = content.rfind(probe)  # CPython searches backwards twice as fast
            while at >= 0:
                near.append((max(at - reach, 0), at + reach))
                at = content.rfind(probe, 0, at)
        if not near:
            return near
        return _merged([span for start, end in _merged(near) for span in self._read_closely(content, start, end)])

    def _read_closely(self, content: bytes, start: int, end: int) -> list[Span]:
        characters = list(_CHARACTER.finditer(content, start, end))
        plain = bytes(_unescaped(character[0]) for character in characters)
        places = (at for at in range(len(plain)) if plain[at : at + self._stretch] in self._stretches)
        spans = [(characters[at].start(), characters[at + self._stretch - 1].end()) for at in places]
        at = content.find(self._key, start, end)  # a key that itself holds something like an escape
        while at >= 0:
            spans.append((at, at + len(self._key)))
            at = content.find(self._key, at + 1, end)
        return spans


_finder = lru_cache(maxsize=16_384)(_Finder)  # keys take turns, so a cache smaller than the pool never hits


def _longest(pattern: re.Pattern[bytes], piece: bytes) -> bytes:
    return max(pattern.findall(piece), key=len, default=piece)


def _unescaped(character: bytes) -> int:
    if len(character) == 1 or character.endswith((b"/", b"\\", b'"')):
        return character[-1]
    return int(character[-2:], 16) if len(character) > 2 else ord(" ")


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            earlier_start, earlier_end = merged.pop()
            start, end = earlier_start, max(end, earlier_end)
        merged.append((start, end))
    return merged


def _replaced(content: bytes, replacements: list[tuple[Span, bytes]]) -> bytes:
    pieces, position = [], 0
    for (start, end), replacement in replacements:
        pieces += [content[position:start], replacement]
        position = end
    return b"".join([*pieces, content[position:]])


def _hidden(content: bytes, spans: list[Span]) -> bytes:
    return _replaced(content, [(span, REDACTED) for span in spans]) if spans else content


def redact(text: str, secret: str) -> str:
    """An error's text without the key, other things that look like keys, or account ids."""
    if len(secret) >= SHORTEST_SECRET:
        finder, content = _finder(secret), text.encode(errors="replace")
        text = _hidden(content, finder.find(content, finder.close_probes)).decode(errors="replace")
    elif len(secret) >= 4:
        text = text.replace(secret, REDACTED.decode())
    return _ACCOUNT_IDS.sub(REDACTED.decode(), text)


def scrub(body: bytes, secret: str) -> bytes:
    """A successful reply without the key. Anything else in it is the caller's, and stays."""
    if len(secret) < SHORTEST_SECRET:
        return body
    finder = _finder(secret)
    return _hidden(body, finder.find(body, finder.probes))


class StreamScrubber:
    """Keeps a key out of one stream, in which it may be spread over the text of several events.

    Nothing is held back. The text is joined to the end of what came before, and a key is cut off from the event
    that makes it recognisable. So fewer than STRETCH of its characters can pass.
    """

    def __init__(self, secret: str, delta_text: re.Pattern[bytes]) -> None:
        """The one group of `delta_text` is the text that an event adds, as it stands between its quotes."""
        self._secret, self._delta_text = secret, delta_text
        self._earlier = b""
        self._hiding = False  # the text so far ends within a key

    def scrub(self, block: bytes, added: bytes) -> bytes:
        """`added` is all that `delta_text` finds in the block."""
        if len(self._secret) < SHORTEST_SECRET:
            return block
        finder, earlier = _finder(self._secret), self._earlier
        if added:
            text = earlier + added
            self._earlier = text[-_LONGEST_ESCAPE * STRETCH :]
            spans = finder.find(text, finder.close_probes)
            if spans:
                block = self._hide_in_events(block, spans, len(earlier))
            self._hiding = bool(spans) and spans[-1][1] == len(text)
        return _hidden(block, finder.find(block, finder.probes))

    def _hide_in_events(self, block: bytes, spans: list[Span], offset: int) -> bytes:
        """`spans` are places in the joined text, in which this block's first event begins at `offset`."""
        replacements = []
        marked = {span for span in spans if span[0] < offset and self._hiding}
        for delta in self._delta_text.finditer(block):
            shift, following = delta.start(1) - offset, offset + len(delta[1])
            for span in spans:
                start, end = max(span[0], offset), min(span[1], following)
                if start < end:
                    replacements.append(((start + shift, end + shift), b"" if span in marked else REDACTED))
                    marked.add(span)
            offset = following
        return _replaced(block, replacements)
