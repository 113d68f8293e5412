"""What the library returns: plain dictionaries whose fields can also be read as attributes."""

from collections import deque
from typing import Any, Self

from rotator.dialects import sse
from rotator.pipeline.stream import Stream

# Providers leave these out where OpenAI's SDK reads them as None.
_OPTIONAL = frozenset(
    {"content", "role", "tool_calls", "function_call", "function", "refusal", "reasoning", "reasoning_content"}
    | {"finish_reason", "logprobs", "usage", "id", "name", "arguments", "type", "system_fingerprint"}
    | {"prompt_tokens_details", "completion_tokens_details", "annotations", "audio"}
)


class Fields(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in _OPTIONAL:
            raise AttributeError(name)
        return self.get(name)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return dict(self)


def wrap(value: Any) -> Any:
    if isinstance(value, dict):
        return Fields({name: wrap(item) for name, item in value.items()})
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [wrap(item) for item in value]
    return value


class Chunks:
    """A streamed completion. It holds its key until it is read to the end, closed or dropped."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._unread: deque[bytes] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Fields:
        while True:
            if not self._unread:
                self._unread.extend(sse.events(await self._stream.read()))
            if not self._unread:
                raise StopAsyncIteration
            if chunk := sse.parse(self._unread.popleft()):
                return Fields(wrap(chunk))

    async def aclose(self) -> None:
        self._stream.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._stream.close()

    def __del__(self) -> None:
        self._stream.close_soon()
