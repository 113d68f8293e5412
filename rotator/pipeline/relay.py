"""The call for one caller's request, whose answer is the provider's own bytes."""

from typing import Any

from rotator.dialects import lenient
from rotator.dialects.replies import DIALECTS, is_error, usage_in
from rotator.model.redaction import redact, scrub
from rotator.model.request import RESPONSES, Reply, Request
from rotator.model.usage import Usage
from rotator.pipeline.attempt import Attempt, Call
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuer
from rotator.pipeline.stream import Stream
from rotator.pool.lease import Lease
from rotator.transports.base import unusable
from rotator.transports.registry import is_direct

LARGEST_PARSED = 2**20  # bytes of a reply on a route with no dialect, such as an image or speech


class Relay(Call[Reply | Stream]):
    """Sends the request as it came, and checks that the reply is an answer."""

    def __init__(self, context: Context, request: Request, estimate: int) -> None:
        self.route, self.record, self.settings = request.route, context.record, context.settings
        self._context, self._request, self._estimate = context, request, estimate
        self._dialect = DIALECTS.get(request.route)

    def encode(self, lease: Lease) -> Request:
        return self._request

    async def first_output(self, attempt: Attempt[Reply | Stream], reply: Reply) -> Reply | Stream:
        issuer = None
        if self.route == RESPONSES and is_direct(attempt.target.provider, RESPONSES):
            issuer = Issuer(self._context.services.pool.state, attempt.key)
        if reply.source and self._dialect:
            choices = self._dialect.choices_asked(self._request.body)
            stream = Stream(self._context, attempt, reply, self._dialect, self._estimate, issuer, choices)
            await stream.open()
            return stream

        answer, secret = self._checked(reply), attempt.key.secret
        if issuer:
            issuer.note(answer)
        self.record.usage = self._usage(answer, len(reply.body))
        stated_type = "" if self._dialect else redact(reply.headers.get("Content-Type", ""), secret)
        return Reply({"Content-Type": stated_type or "application/json"}, scrub(reply.body, secret))

    def sent(self) -> bytes:
        return self._request.json() + b" ".join(part.content[:1000] for part in self._request.form or [])

    def _checked(self, reply: Reply) -> dict[str, Any]:
        """The reply's JSON, if it has any. Raises Failure if it is no answer."""
        answer: dict[str, Any] = {}
        if self._dialect or len(reply.body) < LARGEST_PARSED:
            answer, reply.body = lenient.read(reply.body)
        if not reply.body or (b'error"' in reply.body and is_error(answer)):
            raise unusable(reply.body, reply.headers)
        if self._dialect and not self._dialect.is_output(answer):
            raise unusable(b"", reply.headers, self._dialect.unexplained(answer))
        return answer

    def _usage(self, answer: dict[str, Any], size: int) -> Usage:
        """As reported. What a generation leaves out is estimated."""
        reported = usage_in(answer)
        if not self._dialect:
            return reported or Usage()
        usage = reported or Usage(output=size // 4)
        return usage if usage.input else usage._replace(input=self._estimate)
