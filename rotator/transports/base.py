"""What every transport does."""

from collections.abc import Mapping
from typing import Protocol

from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.model.request import Reply, Request
from rotator.routing.provider import Target


class Transport(Protocol):
    """Carries one upstream request. It never retries, sleeps, learns or touches the pool."""

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        """The reply, in the dialect of the request's route. The request is left as it was.

        Raises Failure with what the upstream said or did, or RotatorError if no key could do better.
        Cancelling it, or closing the reply's source, drops the upstream request.
        """


def unusable(content: bytes, headers: Mapping[str, str]) -> Failure:
    """Returns the failure that a 200 without an answer stands for."""
    if b'error"' in content:
        return Failure(200, content, headers)
    failure = no_answer(finish_reason="")
    failure.reply = content
    return failure


def no_answer(finish_reason: str) -> Failure:
    reason = f" Its finish reason was {finish_reason[:100]}." if finish_reason else ""
    return Failure.of(Kind.EMPTY, f"The reply was a 200 with no answer in it.{reason}")
