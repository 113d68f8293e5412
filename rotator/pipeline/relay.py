"""The call for one caller's request: its plan for each target, and the reading of the answer."""

from typing import Any

import orjson

from rotator.dialects import lenient, rewrites, state
from rotator.dialects.apis import BY_ROUTE, COUNTING, INSPECTORS
from rotator.dialects.inspector import Inspector, is_error
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.rewrites import AVOID_ROUTE, STATELESS, Rewrite
from rotator.dialects.usage import BYTES_PER_TOKEN, usage_in
from rotator.failures.classify import ClassifiedError
from rotator.failures.policy import RETRIES
from rotator.failures.rules import Kind
from rotator.model.redaction import redact, scrub
from rotator.model.request import RESPONSES, Reply, Request
from rotator.model.usage import Usage
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt, Call
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuer, is_shared
from rotator.pipeline.order import Order
from rotator.pipeline.sizes import units_of
from rotator.pipeline.stream import Stream
from rotator.planning.planner import Plan, Planner
from rotator.pool.lease import Lease
from rotator.transports.base import unusable

MAX_PARSED = 2**20  # bytes of a reply on a route with no dialect, such as an image or speech


class Relay(Call[Reply | Stream]):
    """Sends each target the request as planned for it, and checks that the reply is an answer."""

    def __init__(self, context: Context, request: Request, estimate: int, planner: Planner, order: Order) -> None:
        self.route, self.record, self.settings = request.route, context.record, context.settings
        self._context, self._request, self._estimate = context, request, estimate
        self._planner, self._order = planner, order
        self._rewritten: Plan | None = None  # as the latest error asks
        self._issuer_known = False
        self._keys_asked = 0

    async def aim_at(self, plans: list[Plan]) -> None:
        """Sets what each target is to get."""
        self._plans = {plan.target: plan for plan in plans}
        self._plan = plans[0]  # of the latest attempt
        self.candidates = await self._order.candidates(plans)

    def encode(self, lease: Lease) -> Request:
        self._plan = self._plans[lease.candidate.target]  # the lease's own is as a reload may have left it
        self._issuer_known = bool(lease.candidate.demand.required)
        self.record.dropped = self._plan.dropped
        return self._plan.request

    async def first_output(self, attempt: Attempt[Reply | Stream], reply: Reply) -> Reply | Stream:
        context, plan = self._context, self._plan
        inspector, issuer = INSPECTORS.get(plan.request.route), self._issuer(attempt)
        answer: Reply | Stream
        if reply.source and inspector:
            answer = Stream(context, attempt, reply, plan, self._estimate, issuer)
            await answer.open()
        else:
            answer = self._whole(reply, inspector, issuer, attempt.key.secret)
        self._planner.answered(plan)
        return answer

    def sent(self) -> bytes:
        return self._request.json() + b" ".join(part.content[:1000] for part in self._request.form or [])

    def failed(self, error: ClassifiedError | None) -> bool:
        plan, self._rewritten = self._plan, None
        if error and error.room is not None:
            self._need_more_than(error.room)
        if error and error.replied and not error.is_final and plan.request.route in INSPECTORS:
            changed = (self._planner.rewrite(plan, changes) for changes in self._rewrites_for(error) if changes)
            self._rewritten = next(filter(None, changed), None)
        return self._rewritten is not None

    async def rewrite(self) -> None:
        assert self._rewritten
        await self.aim_at(list((self._plans | {self._rewritten.target: self._rewritten}).values()))

    def _need_more_than(self, tokens: int) -> None:
        """Raises the estimate for the latest target, which counts more than we can see, such as the longest answer."""
        self.candidates = [
            one._replace(demand=one.demand._replace(tokens=max(one.demand.tokens, tokens + 1)))
            if one.target == self._plan.target
            else one
            for one in self.candidates
        ]

    def _rewrites_for(self, error: ClassifiedError) -> list[list[Rewrite]]:
        """Returns the ways to read an error as a request for a change, the likeliest first."""
        plan = self._plan
        if plan.has_fallback and rewrites.lacks_route(plan.request.route, error.status, error.message):
            return [[AVOID_ROUTE]]
        if error.status not in (400, 404, 422):
            return []
        if error.kind is Kind.FOREIGN:
            # Relayed state whose issuer is unknown is first shown to the other keys.
            self._keys_asked += 1
            keys_left = self._keys_asked < min(len(plan.target.provider.keys), RETRIES[Kind.FOREIGN].keys)
            keep_asking = keys_left and not plan.translation and not self._issuer_known
            return [] if keep_asking or state.stored(plan.request.body) else [[STATELESS]]
        body, message = plan.request.body, error.message
        return [
            rewrites.lacking(message),
            rewrites.unknown_fields(message, error.param, body),
            rewrites.stated_cap(message, body),
            [STATELESS] if rewrites.refuses_state(message) else [],
        ]

    def _issuer(self, attempt: Attempt[Any]) -> Issuer | None:
        """State that is translated carries its issuer's name. OpenAI's is also bound to the key's account."""
        route = self._plan.request.route
        may_stray = route in BY_ROUTE and not self._plan.translation and is_shared(self._context, BY_ROUTE[route].name)
        return Issuer(self._context, attempt.key, route) if route == RESPONSES or may_stray else None

    def _whole(self, reply: Reply, inspector: Inspector | None, issuer: Issuer | None, secret: str) -> Reply:
        """Raises Failure if the reply is no answer."""
        body = scrub(reply.body, secret)
        answer, body = lenient.read(body) if inspector or len(body) < MAX_PARSED else ({}, body)
        if not body or (b'error"' in body and is_error(answer)):
            raise unusable(body, reply.headers)
        if not inspector:
            units = 0 if self.route in COUNTING else units_of(self._request)
            self.record.usage = (usage_in(answer) or Usage())._replace(units=units)
            stated_type = redact(reply.headers.get("Content-Type", ""), secret)
            return Reply({"Content-Type": stated_type or "application/json"}, body)

        if not inspector.is_output(answer):
            raise unusable(b"", reply.headers, inspector.unexplained(answer))
        reported = usage_in(answer)
        usage = reported or Usage(output=len(body) // BYTES_PER_TOKEN)
        self.record.usage = usage if usage.input else usage._replace(input=self._estimate)
        self.record.estimated = self.record.usage != reported
        if issuer:
            issuer.note_reply(body)
        if translation := self._plan.translation:
            translator = translation.reply(int(self._context.services.clock.now()), self._estimate)
            try:
                body = orjson.dumps(translator.whole(answer))
            except UntranslatableReplyError as error:
                raise errors.untranslatable(error) from None
        return Reply({"Content-Type": "application/json"}, body)
