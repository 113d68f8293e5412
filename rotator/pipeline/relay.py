"""The call for one caller's request: its plan for each target, and the reading of the answer."""

from math import inf
from typing import Any

import orjson

from rotator.dialects import lenient, rewrites, state
from rotator.dialects.apis import BY_ROUTE, INSPECTORS
from rotator.dialects.bills import bill_in, usage_at_the_end
from rotator.dialects.inspector import Inspector, is_error
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.rewrites import AVOID_ROUTE, STATELESS, Rewrite
from rotator.failures.classify import ClassifiedError
from rotator.failures.policy import RETRIES
from rotator.failures.rules import Kind
from rotator.model.redaction import redact, scrub
from rotator.model.request import RESPONSES, Reply, Request
from rotator.model.usage import Size
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt, Call
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuer, is_shared
from rotator.pipeline.order import Order
from rotator.pipeline.sizes import rough_size
from rotator.pipeline.stream import Stream
from rotator.planning.planner import Plan, Planner
from rotator.pool.lease import Lease
from rotator.transports.base import no_answer, unusable

MIN_RESPONSES_CAP = 16  # tokens; that API refuses a lower one
MAX_PARSED = 2**20  # bytes of a reply on a route with no dialect, such as an image or speech


class Relay(Call[Reply | Stream]):
    """Sends each target the request as planned for it, and checks that the reply is an answer."""

    def __init__(self, context: Context, request: Request, estimate: int, planner: Planner, order: Order) -> None:
        self.route, self.record, self.settings = request.route, context.record, context.settings
        self._context, self._request, self._estimate = context, request, estimate
        self._planner, self._order = planner, order
        self._latest_planner = planner  # of the latest attempt, which may have had a cap added
        self._rewritten: Plan | None = None  # as the latest error asks
        self._issuer_known = False
        self._keys_asked = 0

    async def aim_at(self, plans: list[Plan]) -> None:
        """Sets what each target is to get."""
        self._plans = {plan.target: plan for plan in plans}
        self._plan = plans[0]  # of the latest attempt
        self.candidates = await self._order.candidates(plans)

    def encode(self, lease: Lease) -> Request:
        plan = self._plans[lease.candidate.target]  # the lease's own is as a reload may have left it
        self._latest_planner = self._planner
        if cap := self._cap_for(lease, plan):
            self._latest_planner = self._planner.with_cap(cap)
            plan = self._latest_planner.plan_again(plan)
        self._plan, self._issuer_known = plan, bool(lease.candidate.demand.required)
        self.record.dropped = plan.dropped
        return plan.request

    def size(self, lease: Lease) -> Size:
        return lease.candidate.demand.size or rough_size(self._plan.request, self._estimate)

    async def first_output(self, attempt: Attempt[Reply | Stream], reply: Reply) -> Reply | Stream:
        context, plan = self._context, self._plan
        inspector, issuer = INSPECTORS.get(plan.request.route), self._issuer(attempt)
        answer: Reply | Stream
        if reply.source and inspector:
            answer = Stream(context, attempt, reply, plan, self._estimate, issuer)
            await answer.open()
        else:
            answer = self._whole(reply, inspector, issuer, attempt)
        self._planner.answered(plan)
        return answer

    def sent(self) -> bytes:
        return self._request.json() + b" ".join(part.content[:1000] for part in self._request.form or [])

    def failed(self, error: ClassifiedError | None) -> bool:
        plan, self._rewritten = self._plan, None
        if error and error.room is not None:
            self._need_more_than(error.room)
        if error and error.replied and not error.is_final and plan.request.route in INSPECTORS:
            changed = (self._latest_planner.rewrite(plan, changes) for changes in self._rewrites_for(error) if changes)
            self._rewritten = next(filter(None, changed), None)
            if self._rewritten and self._latest_planner is not self._planner:
                self._rewritten = self._planner.plan_again(self._rewritten)  # the next attempt gets a cap of its own
        return self._rewritten is not None

    async def rewrite(self) -> None:
        assert self._rewritten
        await self.aim_at(list((self._plans | {self._rewritten.target: self._rewritten}).values()))

    def _cap_for(self, lease: Lease, plan: Plan) -> int | None:
        """Returns the cap that a budget needs the request to go with, unless its own or its model's will do."""
        size = lease.candidate.demand.size
        if lease.max_output is None or size is None or not size.takes_cap:
            return None
        tariffs = self._context.services.pool.state.prices.tariffs_for(*lease.target, size)
        longest = min(size.output or inf, max(tariff.longest_output or inf for tariff in tariffs))
        if lease.max_output >= longest:
            return None
        room = min(tariff.context or inf for tariff in tariffs) - size.prompt  # some servers refuse a cap beyond this
        cap = int(min(lease.max_output, room if room > 0 else inf))
        return max(cap, MIN_RESPONSES_CAP) if plan.request.route == RESPONSES else cap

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

    def _whole(self, reply: Reply, inspector: Inspector | None, issuer: Issuer | None, attempt: Attempt[Any]) -> Reply:
        """Raises Failure if the reply is no answer."""
        secret = attempt.key.secret
        body = scrub(reply.body, secret)
        answer, body = lenient.read(body) if inspector or len(body) < MAX_PARSED else (usage_at_the_end(body), body)
        if answer.get("status") not in ("queued", "in_progress"):  # or else it works on, in the background
            attempt.meter.note_reply(bill_in(answer), len(body))
        if not body or (b'error"' in body and is_error(answer)):
            raise unusable(body, reply.headers)
        if not inspector:
            stated_type = redact(reply.headers.get("Content-Type", ""), secret)
            return Reply({"Content-Type": stated_type or "application/json"}, body)

        if not inspector.is_output(answer):
            raise no_answer(inspector.unexplained(answer))
        if issuer:
            issuer.note_reply(body)
        if translation := self._plan.translation:
            translator = translation.reply(int(self._context.services.clock.now()), self._estimate)
            try:
                body = orjson.dumps(translator.whole(answer))
            except UntranslatableReplyError as error:
                raise errors.untranslatable(error) from None
        return Reply({"Content-Type": "application/json"}, body)
