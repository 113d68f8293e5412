"""Removes provider keys from text that is shown or stored.

A provider may echo any part of a key, as it is, URL-encoded, JSON-escaped, in base64, or across the events of a
stream. So every run of STRETCH characters of the key or of its base64 is hidden, whether or not it is escaped.

Comparing at every byte would be too slow, so a quick filter comes first. Short content is searched for a few pieces of
the key, chosen so that every run contains one. Long content is divided into aligned 8-byte words, since any run of 15
bytes or more contains a whole one. numpy looks those words up in a hash table, which costs the same for a key of any
length. Only the bytes around a matching word are then compared in full.
"""

import re
from binascii import b2a_base64
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, chain

import numpy as np

# A shorter key is a placeholder such as "ollama", which may well appear in a model's answer.
MIN_SECRET_LENGTH = 16
# The shortest run of a key's characters that is hidden. A shorter one may be a prefix that all a provider's keys share.
STRETCH = 16
REDACTED = b"[redacted]"
MAX_CACHED_KEYS = 512  # any further key has its finder rebuilt, which costs some microseconds a call

_HASH_BITS, _HASH_FACTOR = 13, np.uint64(0x9E3779B97F4A7C15)
_MAX_SEARCHED = 2**15  # content length times number of markers; beyond this, hashing is quicker than searching
_MAX_ESCAPE_LENGTH = len(r"\\u002f")
_ESCAPE = re.compile(rb"(%(?:25){0,3}[0-9a-fA-F]{2}|\\\\?u[0-9a-fA-F]{4}|\\{1,3}/|\\.)")
_URL_ESCAPE = re.compile(rb"%[2-7][0-9a-fA-F]")
_PERCENT, _BACKSLASH = b"%\\"  # as integers, which `in` finds faster than bytes
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_ACCOUNT_IDS = re.compile(
    r"\borg[-_][A-Za-z0-9]{16,}|\bproj_[A-Za-z0-9]{16,}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b[\w-]{2,24}\*{3,200}[\w-]{2,8}|(?<=[?&]key=)[\w%-]+|\bAIza[\w-]{30,}|\b(?:sk-|gsk_|xai-|hf_)[\w-]{20,}"
)

Span = tuple[int, int]
Secrets = tuple[str, ...]  # what one call sends in confidence: a key, and any credential in its headers


class _Finder:
    """Finds the runs of one key in some content."""

    def __init__(self, secret: str) -> None:
        key = secret.encode()
        self._stretch = min(STRETCH, len(key) - 4)  # so that a nearly complete short key is also hidden
        self.word_size = 8 if self._stretch >= 15 else 4
        # Base64 encodes three bytes at a time, so a key has three encodings, depending on its offset in the data.
        encoded = b" ".join([b2a_base64(key[start:], newline=False) for start in range(3)]).replace(b"=", b"")
        self._spellings = {key, *encoded.split(), *encoded.translate(_URL_SAFE).split()}
        step = self._stretch - 7
        self._markers = [one[at : at + 8] for one in self._spellings for at in range(0, len(one) - 7, step)]
        self._is_escaped_in_json = b'"' in key or b"\\" in key

    def find(self, content: bytes) -> list[Span]:
        """Returns the spans of the key's runs. A span never splits an escape, so JSON stays valid when it is cut."""
        as_written = self._runs(content)
        if not (as_written or self._is_escaped_in_json or _may_escape_a_key(content)):
            return as_written
        parts = _ESCAPE.split(content)  # alternately text and escapes
        plain_parts = _unescaped(parts)
        as_read = self._runs(b"".join(plain_parts))
        if not (as_written or as_read):
            return []
        return _merged([*_located(as_written, parts, parts), *_located(as_read, plain_parts, parts)])

    def _runs(self, content: bytes) -> list[Span]:
        """Returns the spans in which the content matches the key or its base64 literally."""
        if not self._may_be_in(content):
            return []
        size, stretch, words = self.word_size, self._stretch, _words(content, self.word_size)
        matches = (number * size for number, word in enumerate(words) if word in self.pieces)
        starts = {start for at in matches for start in range(max(at + size - stretch, 0), at + 1)}
        runs = ((start, content[start : start + stretch]) for start in starts if start + stretch <= len(content))
        return _merged([(start, start + stretch) for start, run in runs if any(run in one for one in self._spellings)])

    def _may_be_in(self, content: bytes) -> bool:
        """The quick filter: False if the content certainly has no run of the key."""
        if len(content) * len(self._markers) <= _MAX_SEARCHED:
            return max(map(content.find, self._markers)) >= 0
        words = np.asarray(_words(content, self.word_size))
        return not self.pieces.isdisjoint(words[self._is_hash_of_a_piece.take(_hashes(words))].tolist())

    @cached_property
    def pieces(self) -> frozenset[int]:
        """Every word that occurs, at any offset, in the key or its base64.

        It is computed only when needed, since in a large pool most finders are not cached and are built for each call.
        """
        joined, size = b"".join(self._spellings), self.word_size
        return frozenset(chain(*(_words(joined[start:], size) for start in range(size))))

    @cached_property
    def _is_hash_of_a_piece(self) -> np.ndarray:
        table = np.zeros(2**_HASH_BITS, bool)
        table[_hashes(np.array(list(self.pieces), np.uint64))] = True
        return table


_finder = lru_cache(maxsize=MAX_CACHED_KEYS)(_Finder)


def _words(content: bytes, size: int) -> memoryview:
    """Returns a view of the content as unsigned integers of `size` bytes each, without copying it."""
    return memoryview(content)[: len(content) - len(content) % size].cast("Q" if size == 8 else "I")


def _hashes(words: np.ndarray) -> np.ndarray:
    hashes: np.ndarray = words * _HASH_FACTOR >> np.uint64(64 - _HASH_BITS)
    return hashes.view(np.int64)


def _may_escape_a_key(content: bytes) -> bool:
    """True if the content is text, and may have an escape that stands for a character of a key."""
    in_url = _PERCENT in content and _URL_ESCAPE.search(content) is not None
    in_json = _BACKSLASH in content and (b"\\u00" in content or b"\\/" in content)
    return (in_url or in_json) and 0 not in content


def _unescaped(parts: list[bytes]) -> list[bytes]:
    """Returns the parts that `_ESCAPE` split some content into, with each escape decoded to one byte."""
    plain = parts.copy()
    plain[1::2] = map(_character, parts[1::2])
    return plain


@lru_cache(maxsize=256)
def _character(escape: bytes) -> bytes:
    if escape.endswith((b"/", b"\\", b'"')):
        return escape[-1:]
    is_one_byte = escape.startswith(b"%") or escape[-5:-2] == b"u00"
    return bytes([int(escape[-2:], 16)]) if is_one_byte else b" "


def _located(spans: list[Span], searched: list[bytes], parts: list[bytes]) -> Iterator[Span]:
    """Maps spans in the joined `searched` to spans in the joined `parts`, widened to cover whole escapes."""
    found_at, really_at = ([0, *accumulate(map(len, pieces))] for pieces in (searched, parts))
    for start, end in spans:
        first, last = bisect_right(found_at, start) - 1, bisect_left(found_at, end) - 1
        yield (
            really_at[first] + (0 if first % 2 else start - found_at[first]),
            really_at[last + 1] - (0 if last % 2 else found_at[last + 1] - end),
        )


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


def _finders(secrets: Iterable[str]) -> list[_Finder]:
    return [_finder(secret) for secret in secrets if len(secret) >= MIN_SECRET_LENGTH]


def _find_all(finders: list[_Finder], content: bytes) -> list[Span]:
    spans: list[Span] = []
    for finder in finders:
        spans += finder.find(content)
    return _merged(spans) if spans else spans


def redact(text: str, secrets: Secrets) -> str:
    """Returns an error's text with the secrets, anything else that looks like a key, and account ids removed."""
    text = scrub(text.encode(errors="replace"), secrets).decode(errors="replace")
    for secret in secrets:
        if 4 <= len(secret) < MIN_SECRET_LENGTH:
            text = text.replace(secret, REDACTED.decode())
    return _ACCOUNT_IDS.sub(REDACTED.decode(), text)


def scrub(body: bytes, secrets: Secrets) -> bytes:
    """Returns a successful reply with the secrets removed. Unlike `redact`, it leaves all other text alone."""
    return _hidden(body, _find_all(_finders(secrets), body))


def scrub_all(content: bytes, secrets: Iterable[str]) -> bytes:
    """Returns the content with all these keys removed. It searches only for keys that share a word with it."""
    readings = content, b"".join(_unescaped(_ESCAPE.split(content)))
    words = {size: set(chain(*(_words(reading, size) for reading in readings))) for size in (4, 8)}
    for finder in _finders(secrets):
        if not finder.pieces.isdisjoint(words[finder.word_size]):
            content = _hidden(content, finder.find(content))
    return content


class StreamScrubber:
    """Removes secrets from one stream, in which a key may be spread over the text of several events.

    No event is delayed. Each event's text is searched together with the end of the earlier text, and a key is hidden
    from the event that makes it recognisable onwards. So fewer than STRETCH of its characters can get through.
    """

    def __init__(self, secrets: Secrets, delta_text: re.Pattern[bytes]) -> None:
        """`delta_text` has one group, which matches the text that an event adds, still JSON-escaped."""
        self._finders = _finders(secrets)
        self._delta_text = delta_text
        self._earlier = b""
        self._hiding = False  # the text so far ends within a key

    def scrub(self, block: bytes, added: bytes) -> bytes:
        """Returns a block of events with the secrets removed. `added` is the block's `delta_text` matches, joined."""
        finders, earlier = self._finders, self._earlier
        if not finders:
            return block
        if added:
            text = earlier + added
            self._earlier = text[-_MAX_ESCAPE_LENGTH * STRETCH :]
            spans = _find_all(finders, text)
            if spans:
                block = self._hide_in_events(block, spans, len(earlier))
            self._hiding = bool(spans) and spans[-1][1] == len(text)
        return _hidden(block, _find_all(finders, block))

    def _hide_in_events(self, block: bytes, spans: list[Span], offset: int) -> bytes:
        """Cuts the spans out of the block's events, and writes REDACTED once for each.

        The spans are positions in the joined text, in which this block's first event begins at `offset`.
        """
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
