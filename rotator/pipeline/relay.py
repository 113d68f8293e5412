"""Defines the call that carries one caller's request: what each target is sent, and how its reply is read."""

from functools import partial
from math import inf
from typing import Any

import orjson

from rotator.dialects import lenient, requests, rewrites, state
from rotator.dialects.apis import BY_ROUTE, INSPECTORS
from rotator.dialects.bills import bill_in, usage_of_large_reply
from rotator.dialects.form import Json
from rotator.dialects.inspector import Inspector, is_error
from rotator.dialects.overflow import is_overflow
from rotator.dialects.relaying import flaw_of_whole, is_ordinary_reply, repair_whole
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.rewrites import AVOID_ROUTE, STATELESS, Rewrite
from rotator.dialects.sequel import Sequel
from rotator.dialects.side_effects import has_side_effects
from rotator.dialects.translation import ReplyOptions
from rotator.failures.classify import ClassifiedError
from rotator.failures.policy import RETRIES
from rotator.failures.rules import ClientError, Kind
from rotator.model.redaction import redact, scrub
from rotator.model.request import COMPACT, RESPONSES, Reply, Request
from rotator.model.usage import Size
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt, Call
from rotator.pipeline.context import Context
from rotator.pipeline.draft import Draft
from rotator.pipeline.issuers import Issuer, is_shared
from rotator.pipeline.order import Order
from rotator.pipeline.shortlist import Shortlist
from rotator.pipeline.sizes import rough_size
from rotator.pipeline.upstream_stream import UpstreamStream
from rotator.planning.planner import Plan, Planner
from rotator.pool.hedging import CallKind
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target
from rotator.transports.base import no_answer, unusable

MIN_RESPONSES_CAP = 16  # tokens; the Responses API rejects a lower output cap
MAX_PARSED = 2**20  # bytes; on a route with no dialect, such as images, a larger reply is only scanned for its usage

Answer = Reply | UpstreamStream


class Relay(Call[Answer]):
    """Sends each target the request as planned for it, and checks that the reply is an answer."""

    def __init__(
        self,
        context: Context,
        draft: Draft,
        request: Request,
        estimate: int,
        planner: Planner,
        order: Order,
        sequel: Sequel | None,
        shortlist: Shortlist | None,
    ) -> None:
        self.route, self.record, self.settings = request.route, context.record, context.settings
        self._context, self._draft, self._request, self._estimate = context, draft, request, estimate
        self._planner, self.order, self.sequel, self._shortlist = planner, order, sequel, shortlist
        body = request.body
        cap, level = requests.output_tokens(body), requests.reasoning_level(body)
        self.kind = CallKind.of(request.route, estimate, is_streamed=bool(body.get("stream")), cap=cap, reasoning=level)
        self._sent: dict[Lease, tuple[Planner, Plan]] = {}  # per attempt, as each may get its own output cap
        self._rewritten: Plan | None = None  # the plan with the rewrite that the latest error calls for
        self._keys_asked = 0

    async def set_plans(self, plans: list[Plan]) -> None:
        """Sets the plan for each target, and rebuilds the candidates from them."""
        self._plans = {plan.target: plan for plan in plans}
        self.candidates = await self.order.candidates(plans)

    def plan_of(self, lease: Lease) -> Plan:
        """Returns the plan that was sent with this lease, including any output cap that was added."""
        return self._sent[lease][1]

    def encode(self, lease: Lease) -> Request:
        # Plans are keyed by the candidate's target. `lease.target` may differ from it after a reload.
        planner, plan = self._planner, self._plans[lease.candidate.target]
        if cap := self._cap_for(lease, plan):
            planner = planner.with_cap(cap)
            plan = planner.plan_again(plan)
        self._sent[lease], self.record.dropped = (planner, plan), plan.dropped
        return plan.request

    def size(self, lease: Lease) -> Size:
        return lease.candidate.demand.size or rough_size(self.plan_of(lease).request, self._estimate)

    async def first_output(self, attempt: Attempt[Answer], reply: Reply) -> Answer:
        plan = self.plan_of(attempt.lease)
        inspector, issuer = INSPECTORS.get(plan.request.route), self._issuer(attempt, plan)
        answer: Answer
        if reply.source and inspector:
            answer = UpstreamStream(self._context, self._draft, attempt, reply, plan, issuer, self.sequel)
            await answer.open()
        else:
            answer = self._whole(reply, inspector, issuer, attempt)
        self._planner.answered(plan)
        return answer

    def sent(self) -> bytes:
        return self._request.json() + b" ".join(part.content[:1000] for part in self._request.form or [])

    def may_repeat(self, candidate: Candidate) -> bool:
        return candidate.target in self._plans and not has_side_effects(self._plans[candidate.target].request)

    def discard(self, answer: Answer, attempt: Attempt[Answer]) -> None:
        if isinstance(answer, UpstreamStream):
            answer.close()
        else:
            attempt.close()

    def failed(self, lease: Lease, error: ClassifiedError | None) -> bool:
        (planner, plan), self._rewritten = self._sent.pop(lease), None
        if error and error.room is not None:
            self._need_more_than(error.room, plan.target)
        if error and error.replied and not error.is_final and plan.request.route in INSPECTORS:
            readings = self._rewrites_for(error, plan, is_issuer_known=bool(lease.candidate.demand.required))
            self._rewritten = next(filter(None, (planner.rewrite(plan, one) for one in readings if one)), None)
            if self._rewritten and planner is not self._planner:
                self._rewritten = self._planner.plan_again(self._rewritten)  # the next attempt gets a cap of its own
        if error and self._shortlist and not self._rewritten:
            self._shortlist.note_failure(lease, error)
        return self._rewritten is not None

    async def add_targets(self, *, lacks_key: bool) -> bool:
        if not self._shortlist or not (plans := await self._shortlist.more_plans(self._planner, lacks_key=lacks_key)):
            return False
        await self.set_plans([*self._plans.values(), *plans])
        return True

    async def rewrite(self) -> None:
        assert self._rewritten
        await self.set_plans(list((self._plans | {self._rewritten.target: self._rewritten}).values()))

    def _cap_for(self, lease: Lease, plan: Plan) -> int | None:
        """Returns the output cap that keeps the call within its budget, or None if it needs no lower cap."""
        size = lease.candidate.demand.size
        if lease.max_output is None or size is None or not size.takes_cap:
            return None
        tariffs = self._context.services.pool.state.prices.tariffs_for(*lease.target, size)
        longest = min(size.output or inf, max(tariff.max_output or inf for tariff in tariffs))
        if lease.max_output >= longest:
            return None
        room = min(tariff.context or inf for tariff in tariffs) - size.prompt  # some servers refuse a cap beyond this
        cap = int(min(lease.max_output, room if room > 0 else inf))
        return max(cap, MIN_RESPONSES_CAP) if plan.request.route == RESPONSES else cap

    def _need_more_than(self, tokens: int, target: Target) -> None:
        """Raises a target's token estimate above `tokens`, which its error showed to be too few.

        A provider may count more than we can see, such as the longest possible answer.
        """
        self.candidates = [
            one._replace(demand=one.demand._replace(tokens=max(one.demand.tokens, tokens + 1)))
            if one.target == target
            else one
            for one in self.candidates
        ]

    def _rewrites_for(self, error: ClassifiedError, plan: Plan, *, is_issuer_known: bool) -> list[list[Rewrite]]:
        """Returns the alternative sets of rewrites that may fix the error, the likeliest first."""
        if plan.has_fallback and rewrites.lacks_route(plan.request.route, error.status, error.message):
            return [[AVOID_ROUTE]]
        if error.status not in (400, 404, 422) and not (error.status == 500 and error.kind is Kind.CALLER):
            return []
        if error.kind is Kind.FOREIGN:
            # If we do not know which key issued the relayed state, try other keys before removing the state.
            self._keys_asked += 1
            keys_left = self._keys_asked < min(len(plan.target.provider.keys), RETRIES[Kind.FOREIGN].keys)
            keep_asking = keys_left and not plan.translation and not is_issuer_known
            return [] if keep_asking or state.stored(plan.request.body) else [[STATELESS]]
        body, message = plan.request.body, error.message
        may_be_the_history = error.kind is Kind.CALLER and not (
            error.client_error is ClientError.POLICY or is_overflow(message)
        )
        return [
            rewrites.lacking(message),
            rewrites.unknown_fields(message, error.param, body),
            rewrites.cap_that_fits(message, body, self._estimate),
            rewrites.stated_cap(message, body),
            [STATELESS] if rewrites.refuses_state(message) else [],
            *(rewrites.HISTORY_REPAIRS if may_be_the_history else ()),
        ]

    def _issuer(self, attempt: Attempt[Any], plan: Plan) -> Issuer | None:
        """Returns an `Issuer` to record the state in this call's reply, or None if no record is needed.

        State from the Responses API is always recorded, since it is bound to the key's account. Other state is recorded
        only if it is relayed and could reach another provider. Translated state already names its issuer.
        """
        route = RESPONSES if plan.request.route == COMPACT else plan.request.route
        may_stray = route in BY_ROUTE and not plan.translation and is_shared(self._context, BY_ROUTE[route].name)
        return Issuer(self._context, attempt.key, route) if route == RESPONSES or may_stray else None

    def _whole(self, reply: Reply, inspector: Inspector | None, issuer: Issuer | None, attempt: Attempt[Any]) -> Reply:
        """Meters and checks a non-streamed reply, and returns it for the caller. Raises Failure if it is no answer."""
        secrets = attempt.key.secrets
        body = scrub(reply.body, secrets)
        answer, body = lenient.read(body) if inspector or len(body) < MAX_PARSED else (usage_of_large_reply(body), body)
        if answer.get("status") not in ("queued", "in_progress"):  # a background response has no final usage yet
            attempt.meter.note_reply(bill_in(answer), len(body))
        if not body or (b'error"' in body and is_error(answer)):
            raise unusable(body, reply.headers)
        if not inspector:
            if issuer:
                issuer.note_reply(body)
            stated_type = redact(reply.headers.get("Content-Type", ""), secrets)
            return Reply({"Content-Type": stated_type or "application/json"}, body)

        is_plain = is_ordinary_reply(answer, body, inspector)
        if not (is_plain or inspector.is_output(answer)):
            raise no_answer(inspector.unexplained(answer))
        if issuer:
            issuer.note_reply(body)
        is_as_wanted = is_plain and not self.plan_of(attempt.lease).translation
        rewritten = None if is_as_wanted else self._for_caller(answer, body, attempt)
        return Reply({"Content-Type": "application/json"}, body if rewritten is None else orjson.dumps(rewritten))

    def _for_caller(self, reply: Json, content: bytes, attempt: Attempt[Any]) -> Json | None:
        """Returns the reply translated or repaired, or None if it needs no change. It also sets `attempt.flaw`."""
        plan, wanted = self.plan_of(attempt.lease), self._draft.wanted
        new_translator = partial(self._draft.translator, plan, int(attempt.record.began), ReplyOptions())
        if plan.translation:
            translator = new_translator()
            try:
                translated = translator.whole(reply)
            except UntranslatableReplyError as error:
                raise errors.untranslatable(error) from None
            attempt.flaw = translator.flaw
            return translated
        if not wanted:
            return None
        attempt.flaw = flaw_of_whole(reply, content, wanted.dialect)
        return repair_whole(reply, wanted, new_translator)
