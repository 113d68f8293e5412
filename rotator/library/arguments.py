"""Reads a library call's arguments, as users of the OpenAI SDK and of litellm write them."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import orjson

from rotator.backoff import backoff
from rotator.errors import BadRequestError, ProviderError, RateLimitError

T = TypeVar("T")

INITIAL_PAUSE, MAX_PAUSE_SECONDS = 0.5, 8.0  # seconds between a caller's own retries
MAX_STATED_WAIT_SECONDS = 60.0  # an error that asks for more is raised at once

_UNSET = ("NotGiven", "Omit")  # the types of the SDKs' markers for an argument that is left out


class TimedOut(ProviderError, TimeoutError):
    """A call's own `timeout` has passed. It can be caught as a ProviderError or as a TimeoutError."""

    status = 504
    code = "timeout"


@dataclass(frozen=True, slots=True)
class Options:
    """The arguments that control how a call is made, and are not sent in its body."""

    timeout: float | None
    retries: int
    headers: Mapping[str, str]

    async def apply(self, send: Callable[[], Awaitable[T]]) -> T:
        """Awaits `send` with the caller's retries and timeout. Each try may use the whole pool and the full timeout."""
        for failures in range(1, self.retries + 1):
            try:
                return await self.in_time(send)
            except (RateLimitError, ProviderError) as error:
                if (error.retry_after or 0) > MAX_STATED_WAIT_SECONDS:
                    raise
                await asyncio.sleep(error.retry_after or backoff(failures, INITIAL_PAUSE, MAX_PAUSE_SECONDS))
        return await self.in_time(send)

    async def in_time(self, work: Callable[[], Awaitable[T]]) -> T:
        if self.timeout is None:
            return await work()
        try:
            async with asyncio.timeout(self.timeout):
                return await work()
        except TimeoutError:
            raise TimedOut(f"No answer within the timeout of {self.timeout:g} s.") from None


def take_options(parameters: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Splits a call's arguments into its options and the fields of its body."""
    fields = {name: value for name, value in parameters.items() if _is_set(value)}
    timeout = _take(fields, "timeout", "request_timeout")
    timeout = getattr(timeout, "read", timeout)  # of an httpx.Timeout
    retries = _take(fields, "max_retries", "num_retries")
    headers = _take(fields, "extra_headers") or {}
    extra_body = _take(fields, "extra_body") or {}
    _take(fields, "extra_query")  # ignored, since a caller may not change the URL that a key is sent to
    options = Options(
        timeout=None if timeout is None else _amount(timeout, "timeout"),
        retries=int(min(_amount(retries or 0, "max_retries"), sys.maxsize)),
        headers={name.lower(): str(value) for name, value in headers.items() if _is_set(value)},
    )
    return options, {**extra_body, **fields}


def encode(value: Any) -> bytes:
    """Returns the value as JSON. It also takes numpy's numbers and arrays, Pydantic objects and other iterables."""
    try:
        return orjson.dumps(value, default=_simpler, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        cause = "it is nested more than 254 deep" if "Recursion" in str(error) else error
        raise BadRequestError(f"The request cannot be sent as JSON: {cause}.") from None


def plain(value: Any) -> Any:
    """Returns a deep copy of the value that holds only JSON types."""
    return orjson.loads(encode(value))


def _simpler(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if hasattr(value, "tolist"):  # a pandas column, or an array that orjson does not take
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # DataFrames and bytes are refused, since iterating them would give column names and integers.
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray) and not hasattr(value, "columns"):
        return list(value)
    raise TypeError


def _is_set(value: Any) -> bool:
    return type(value).__name__ not in _UNSET


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove every spelling of an argument, and return the first that has a value."""
    values = [fields.pop(name, None) for name in names]
    return next((value for value in values if value is not None), None)


def _amount(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not float(value) >= 0:
        raise BadRequestError(f"'{name}' must be a number, zero or more.", param=name)
    return float(value)
