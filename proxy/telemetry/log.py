"""One line for each request. A thread does the writing, so that a slow terminal or pipe stalls nothing."""

import contextlib
import logging
import sys
import threading
import time
from collections import deque
from typing import Any

import orjson

from rotator.hosting import Observer, Record

MOST_UNWRITTEN = 20_000  # lines; beyond that the oldest are dropped
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160), 0x2028, 0x2029]}


def as_json(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "time": round(record.ended, 3),
        "route": record.route,
        "client": record.caller,
        "model": record.model,
        "status": record.status,
        "error": record.error,
        "ms": _ms(record.seconds),
        "first_output_ms": None if record.first_output is None else _ms(record.first_output),
        "wait_ms": _ms(record.waited),
        "input_tokens": record.usage.input,
        "output_tokens": record.usage.output,
        "attempts": [
            {
                "provider": attempt.provider,
                "key": attempt.key,
                "model": attempt.model,
                "outcome": attempt.outcome,
                "status": attempt.status,
                "ms": _ms(attempt.seconds),
                "wait_ms": _ms(attempt.waited),
            }
            for attempt in record.attempts[-20:]
        ],
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)


class Log(logging.Handler, Observer):
    """Standard output, for requests and for warnings from any logger."""

    def __init__(self, style: str) -> None:
        super().__init__(logging.WARNING)
        self.style = style
        self._lines: deque[str] = deque(maxlen=MOST_UNWRITTEN)
        self._second, self._clock = 0, ""
        self._stopping = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._writer.start()

    def request_ended(self, record: Record) -> None:
        if self.style == "json":
            self._lines.append(orjson.dumps(as_json(record)).decode())
        elif self.style == "text":
            # Model names and request ids were checked to be printable on their way in.
            tried = " ".join([f"{attempt.key}:{attempt.outcome}" for attempt in record.attempts[-8:]])
            line = (
                f"{self._time(record.ended)} {record.status} {record.route} {record.model or '-'} "
                f"{int(record.seconds * 1000)}ms tokens={record.usage.input}+{record.usage.output} "
                f"client={record.caller} id={record.id} [{tried}]"
            )
            if record.waited > 0.001:
                line += f" waited={record.waited:.2f}s"
            self._lines.append(f"{line} error={record.error.translate(_CONTROLS)}" if record.error else line)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(self.format(record), record.levelname.lower())

    def say(self, message: str, level: str = "info") -> None:
        if self.style == "json":
            self._lines.append(
                orjson.dumps({"time": round(time.time(), 3), "level": level, "message": message}).decode()
            )
        else:
            lines = [line.translate(_CONTROLS) for line in message.split("\n")]
            self._lines.append(f"{self._time(time.time())} {level}: " + "\n    ".join(lines))

    def close(self) -> None:
        self._stopping.set()
        self._writer.join(2)
        super().close()

    def _time(self, now: float) -> str:
        if int(now) != self._second:
            self._second, self._clock = int(now), time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
        return self._clock

    def _keep_writing(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(0.1)
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                with contextlib.suppress(OSError, ValueError):
                    sys.stdout.write("\n".join(lines) + "\n")
                    sys.stdout.flush()
