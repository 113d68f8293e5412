"""Logs one line for each request. A thread does the writing, so that a slow terminal or pipe blocks nothing."""

import contextlib
import logging
import sys
import threading
import time
from collections import deque
from functools import lru_cache

import orjson

from rotator.hosting import Ended, Observer, Record
from rotator.usage.description import described

MAX_UNWRITTEN = 20_000  # lines; beyond that the oldest are dropped
MAX_ATTEMPTS = 8  # a line of text shows only the last so many attempts
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160), 0x2028, 0x2029]}


class Log(logging.Handler, Observer):
    """Writes finished requests, and warnings from any logger, to standard output as text or JSON."""

    def __init__(self, style: str) -> None:
        super().__init__(logging.WARNING)
        self.style = style
        self._lines: deque[str] = deque(maxlen=MAX_UNWRITTEN)
        self._has_work, self._stopping = threading.Event(), False
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._writer.start()

    def observe(self, ended: Ended) -> None:
        if self.style == "json":
            self._write([orjson.dumps(described(record)).decode() for record in ended.records])
        elif self.style == "text":
            self._write([*map(_line, ended.records)])

    def emit(self, record: logging.LogRecord) -> None:
        self.say(self.format(record), record.levelname.lower())

    def say(self, message: str, level: str = "info") -> None:
        """Logs a message that is not a request's line. In text, its control characters are escaped."""
        if self.style == "json":
            message = message.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode
            self._write([orjson.dumps({"time": round(time.time(), 3), "level": level, "message": message}).decode()])
        else:
            lines = [line.translate(_CONTROLS) for line in message.split("\n")]
            self._write([f"{_timestamp(int(time.time()))} {level}: " + "\n    ".join(lines)])

    def close(self) -> None:
        self._stopping = True
        self._has_work.set()
        self._writer.join(2)
        super().close()

    def _write(self, lines: list[str]) -> None:
        self._lines.extend(lines)
        self._has_work.set()

    def _keep_writing(self) -> None:
        while self._lines or not self._stopping:
            if not self._lines:
                self._has_work.wait()
                self._has_work.clear()
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                with contextlib.suppress(OSError, ValueError):
                    # Characters that cannot be encoded are escaped, so that one of them does not lose all the lines.
                    encoding = sys.stdout.encoding
                    sys.stdout.write("\n".join([*lines, ""]).encode(encoding, "backslashreplace").decode(encoding))
                    sys.stdout.flush()


def _line(record: Record) -> str:
    """Returns a request's line of text.

    It escapes nothing: model names, request ids and error codes have already been checked to be printable.
    """
    tried = " ".join([f"{attempt.key}:{attempt.outcome}" for attempt in record.attempts[-MAX_ATTEMPTS:]])
    line = (
        f"{_timestamp(int(record.ended))} {record.status} {record.route} {record.model or '-'} "
        f"{int(record.seconds * 1000)}ms tokens={record.usage.input}+{record.usage.output} "
        f"client={record.caller} id={record.id} [{tried}]"
    )
    if record.waited > 0.001:
        line += f" waited={record.waited:.2f}s"
    if record.cache_age is not None:
        line += " cache=hit"
    if record.estimated:
        line += " usage=estimated"
    return f"{line} error={record.error}" if record.error else line


@lru_cache(maxsize=2)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))
