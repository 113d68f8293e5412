"""Frames, parses and encodes server-sent events as bytes. The events are the same however a stream is split."""

from codecs import BOM_UTF8
from typing import Any

import orjson

from rotator.dialects.lenient import json_object

DONE = b"data: [DONE]\n\n"
MAX_EVENT_BYTES = 64 * 2**20  # of one event, or of all that precedes the first output; a stream with more is given up


class Framer:
    """Holds back the unfinished end of a stream, so that only whole events pass."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._after_cr = False
        self._at_start = True

    @property
    def held(self) -> int:
        return len(self._held)

    def feed(self, data: bytes) -> bytes:
        """Returns the events that `data` completes, with every line ending in LF."""
        if self._at_start:
            data = bytes(self._held) + data
            self._held.clear()
            self._at_start = len(data) < len(BOM_UTF8) and BOM_UTF8.startswith(data)
            data = data.removeprefix(BOM_UTF8)
        if self._after_cr or b"\r" in data:
            rest = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not self._held and data.endswith(b"\n\n"):
            return data
        searched = max(len(self._held) - 1, 0)
        self._held += data
        end = self._held.rfind(b"\n\n", searched)
        if end < 0:
            return b""
        block = bytes(self._held[: end + 2])
        del self._held[: end + 2]
        return block

    def finish(self) -> bytes:
        """Returns the last event if it lacks only its blank line. An event that was cut in the middle is dropped."""
        last = bytes(self._held).strip()
        self._held.clear()
        return last + b"\n\n" if payload(last) == b"[DONE]" or parse(last) else b""


def events(block: bytes) -> list[bytes]:
    return [event.lstrip(b"\n") + b"\n\n" for event in block.split(b"\n\n") if event.strip()]


def payload(event: bytes) -> bytes:
    """Returns the content of an event's `data:` lines."""
    if event.startswith(b"data:") and b"\n" not in (only := event[5:].strip()):
        return only
    return b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:"))


def payloads(block: bytes) -> list[bytes]:
    return [data for event in block.split(b"\n\n") if (data := payload(event))]


def parse(event: bytes) -> dict[str, Any]:
    """Returns an event's JSON object, or an empty one for comments, `[DONE]` and anything else."""
    data = payload(event)
    return json_object(data) if data.startswith(b"{") else {}


def encode(data: dict[str, Any], *, named: bool = False) -> bytes:
    """Returns one event. With `named`, it has an `event:` line that gives the data's type."""
    name = f"event: {data['type']}\n".encode() if named else b""
    return name + b"data: " + orjson.dumps(data) + b"\n\n"
