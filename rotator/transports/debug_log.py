"""Writes the log of `rotator serve --debug`: each call to a provider and its reply, with keys removed."""

import asyncio
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from pydantic import SecretStr
from yarl import URL

from rotator.config.settings import Settings
from rotator.model.key import CREDENTIAL_NAME, credentials_in
from rotator.model.redaction import REDACTED, Secrets, StreamScrubber, redact, scrub_all

MAX_SHOWN = 2**20  # bytes of one body
MAX_WAITING = 200  # entries waiting to be written; any more are dropped and counted
MIN_HIDDEN_LENGTH = 8  # characters; a shorter secret could be any word of a prompt

_DELTA_TEXT = re.compile(
    rb'"(?:content|text|delta|arguments|partial_json|thinking|reasoning\w*)": ?"((?:[^"\\]|\\.)*)"'
)
_HIDDEN = REDACTED.decode()


class DebugLog:
    """Numbers the calls and logs them. Searching a long prompt for keys is slow, so a thread does that."""

    def __init__(self, say: Callable[[str], None], settings: Callable[[], Settings]) -> None:
        self._say, self._settings = say, settings
        self._numbers = itertools.count(1)
        self._thread = ThreadPoolExecutor(1, "debug-log")
        self._waiting: set[asyncio.Future[None]] = set()
        self._left_out = 0

    def sent(self, method: str, url: URL, headers: Mapping[str, str], content: bytes) -> "LoggedCall":
        """Logs a request, and returns the LoggedCall through which to log its reply."""
        call = LoggedCall(self, next(self._numbers), credentials_in(headers))
        if headers.get("Content-Type", "").startswith("multipart/"):
            content = b"(a form with a file, which is not shown)"
        query = {name: "redacted" if CREDENTIAL_NAME.search(name) else value for name, value in url.query.items()}
        shown = url.with_user(None).with_query(query)
        self.write(call, f"sent {method} {shown}", headers, content[:MAX_SHOWN], len(content))
        return call

    def write(self, call: "LoggedCall", title: str, headers: Mapping[str, str], content: bytes, size: int) -> None:
        """Queues one entry. `size` is the full length of the body, of which `content` may be only the start."""
        if len(self._waiting) >= MAX_WAITING:
            self._left_out += 1
            return
        if self._left_out:
            title, self._left_out = f"{title} ({self._left_out} entries before this are left out)", 0
        lines = [f"call {call.number} {title}"]
        lines += [f"{name}: {_HIDDEN if CREDENTIAL_NAME.search(name) else value}" for name, value in headers.items()]
        ending = f"\n({size - len(content):,} more bytes are not shown)" if size > len(content) else ""
        entry = b"\n".join([*(line.encode(errors="replace") for line in lines), content + ending.encode()])
        writing = asyncio.wrap_future(self._thread.submit(self._say_safely, entry, call.credentials, self._settings()))
        self._waiting.add(writing)
        writing.add_done_callback(self._waiting.discard)

    async def aclose(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)

    def _say_safely(self, entry: bytes, credentials: Secrets, settings: Settings) -> None:
        entry = StreamScrubber(credentials, _DELTA_TEXT).scrub(entry, b"".join(_DELTA_TEXT.findall(entry)))
        # Any other configured key may be in the prompt too, since a coding agent reads files.
        text = scrub_all(entry, _secrets_in(settings.model_dump())).decode(errors="replace")
        for secret in _secrets_in(settings.model_dump()):
            if len(secret) >= MIN_HIDDEN_LENGTH:
                text = text.replace(secret, _HIDDEN)
        text = redact(text, credentials)
        self._say("\n".join(line for line in text.splitlines() if line))


class LoggedCall:
    """Logs the reply to one call. The body is logged only when it ends, since a key may span several pieces."""

    def __init__(self, debug_log: DebugLog, number: int, credentials: Secrets) -> None:
        self._debug_log, self.number, self.credentials = debug_log, number, credentials
        self._content, self._size = bytearray(), 0

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        self._debug_log.write(self, f"got {status}", headers, b"", 0)

    def received(self, piece: bytes) -> None:
        self._content += piece[: MAX_SHOWN - len(self._content)]
        self._size += len(piece)

    def ended(self) -> None:
        if self._size:
            self._debug_log.write(self, "got this body", {}, bytes(self._content), self._size)
            self._content, self._size = bytearray(), 0


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, dict | list):
        for inner in value if isinstance(value, list) else value.values():
            yield from _secrets_in(inner)
