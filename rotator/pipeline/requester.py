"""Makes the calls for one answer: the first, and any that continue or repeat it."""

import asyncio
from dataclasses import replace

import orjson

from rotator.dialects import requests
from rotator.dialects.sequel import Sequel, sequel_request
from rotator.errors import RotatorError
from rotator.model.record import REPEAT
from rotator.model.request import RESPONSES, Reply, Request, to_json
from rotator.pipeline.attempt import Attempt
from rotator.pipeline.context import Context
from rotator.pipeline.draft import Draft
from rotator.pipeline.issuers import Issuers
from rotator.pipeline.order import Order
from rotator.pipeline.relay import Answer, Relay
from rotator.pipeline.retry import retry
from rotator.pipeline.shortlist import Shortlist
from rotator.planning.planner import Plan, Planner, PlanningInputs
from rotator.routing.provider import Target


class Requester:
    """Builds the `Relay` for each call that one request needs, and sends it through the retry loop."""

    def __init__(
        self,
        context: Context,
        draft: Draft,
        targets: list[Target],
        shortlist: Shortlist | None,
        inputs: PlanningInputs,
        issuers: Issuers,
    ) -> None:
        self._context, self._draft, self._inputs, self._issuers = context, draft, inputs, issuers
        self._targets, self._shortlist = shortlist.targets if shortlist else targets, shortlist

    async def first_call(self, planner: Planner, plans: list[Plan]) -> Relay:
        """Returns the call for the request as it came, and records its demand for the sharing of limits."""
        draft = self._draft
        call = await self._call(draft.request, draft.estimate, planner, plans, None)
        call.candidates[0].upstream.expect(call.candidates[0].demand)
        return call

    async def further_call(self, purpose: str, first: Target, sequel: Sequel | None) -> Relay:
        """Returns a call for the rest of the answer or, with no sequel, for all of it. `first` is tried first."""
        is_large = self._draft.request.size > requests.LARGE
        request = await asyncio.to_thread(self._request_for, sequel) if is_large else self._request_for(sequel)
        estimate = requests.prompt_tokens(request)
        planner = Planner(request, estimate, self._inputs)
        plans = await planner.plan(sorted(self._targets, key=lambda target: str(target) != str(first)))
        call = await self._call(request, estimate, planner, plans, sequel)
        call.purpose = purpose
        return call

    async def send(self, call: Relay, cut_by: frozenset[str] = frozenset()) -> tuple[Answer, Attempt[Answer]]:
        """Runs the retry loop until a key gives output, and returns that answer with its attempt.

        `cut_by` holds the keys that have already broken off this answer.
        """
        won = await retry(self._context.services, call, self._context.settings.max_wait, cut_by)
        assert won, "only a batch is ever withdrawn"
        self.adopt(call, won[1])
        return won

    def adopt(self, call: Relay, attempt: Attempt[Answer]) -> None:
        """Records the attempt as the one that answers the request, and pins the conversation to its key and model."""
        context = self._context
        context.attempt, context.record.target = attempt, str(attempt.target)
        context.record.dropped = call.plan_of(attempt.lease).dropped
        call.order.keep_conversation(attempt.lease)
        if self._shortlist:
            self._shortlist.keep_conversation(attempt.target)
        if call.sequel and call.route == RESPONSES:
            self._issuers.disown(call.sequel.sent.events[0])

    async def without_flaw(self, call: Relay, reply: Reply, attempt: Attempt[Answer]) -> Reply:
        """Repeats the call while its reply is flawed and repeats are left, and returns the latest reply.

        It closes the attempt. If a repeat fails, the flawed reply is returned instead of the error.
        """
        while (flaw := attempt.flaw) and self._draft.rejects(flaw, call.plan_of(attempt.lease)):
            self._draft.note_rejected(flaw)
            attempt.reject(flaw.value)
            call.purpose = REPEAT
            try:
                answer, attempt = await self.send(call)
            except RotatorError:
                break
            assert isinstance(answer, Reply)
            reply = answer
        attempt.close()
        self._context.is_flawed = attempt.flaw is not None
        return reply

    def _request_for(self, sequel: Sequel | None) -> Request:
        request, wanted = self._draft.request, self._draft.wanted
        body = orjson.loads(request.json())  # parse again, as `encode_ahead` may have replaced long strings
        if sequel and wanted and wanted.prompt:
            body = sequel_request(request.route, body, wanted.prompt, sequel)
        return replace(request, body=body, size=len(to_json(body)))

    async def _call(
        self, request: Request, estimate: int, planner: Planner, plans: list[Plan], sequel: Sequel | None
    ) -> Relay:
        order = Order(self._context, request, self._issuers, estimate)
        call = Relay(self._context, self._draft, request, estimate, planner, order, sequel, self._shortlist)
        await call.set_plans(plans)
        return call
