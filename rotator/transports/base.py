"""The contract that every transport follows, and the failures for a 200 that holds no answer."""

from collections.abc import Mapping
from typing import Protocol

from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.model.request import Reply, Request
from rotator.routing.provider import Target


class Transport(Protocol):
    """Sends one upstream call. It never retries, sleeps, learns from failures or touches the pool."""

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        """Sends the request without modifying it, and returns the reply in the dialect of its route.

        Raises Failure if the upstream call fails, or RotatorError if no other key could do better. Cancelling this
        call, or closing the reply's source, drops the upstream request.
        """


def unusable(content: bytes, headers: Mapping[str, str]) -> Failure:
    """Returns the Failure for a 200 that holds no answer: the error in its body if any, or else `no_answer`."""
    if b'error"' in content:
        return Failure(200, content, headers)
    failure = no_answer(finish_reason="")
    failure.reply = content
    return failure


def no_answer(finish_reason: str) -> Failure:
    reason = f" Its finish reason was {finish_reason[:100]}." if finish_reason else ""
    return Failure.of(Kind.EMPTY, f"The reply was a 200 with no answer in it.{reason}")
