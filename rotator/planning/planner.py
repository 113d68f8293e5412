"""How a request goes to each of its targets: relayed or translated, on which route, and with which changes."""

import asyncio
from dataclasses import dataclass, field, replace

import orjson

from rotator.dialects import edits, requests, rewrites, state
from rotator.dialects.apis import BY_ROUTE, COUNTING, SIGNALS
from rotator.dialects.base import Dialect
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Prompt
from rotator.dialects.reading import UnfitError, undroppable
from rotator.dialects.rewrites import AVOID_ROUTE, STATELESS, Amendment
from rotator.dialects.translation import Translation
from rotator.dialects.tuning import only_tunes
from rotator.errors import BadRequestError
from rotator.model.request import CHAT, COMPLETIONS, COUNT_CONTENT, Request
from rotator.pipeline.context import Context
from rotator.pipeline.issuers import Issuers, is_shared
from rotator.planning.overrides import Lesson
from rotator.planning.wires import wires_for
from rotator.providers.facts import ModelFacts
from rotator.providers.profiles import LITELLM_FIELDS
from rotator.providers.rules import ALL_MEDIA
from rotator.routing.provider import Target
from rotator.transports.registry import serves


@dataclass(slots=True)
class Plan:
    """A request as one target will get it."""

    target: Target
    request: Request
    translation: Translation | None = None
    dropped: list[str] = field(default_factory=list)
    extra_usage: bool = False  # its stream will end with a usage chunk that the caller did not ask for
    has_fallback: bool = False  # the provider has another route that could be tried
    doubtful: bool = False  # by the table of models it cannot take the request, so it is asked last


class Planner:
    """Plans one request for each target. If the target speaks the caller's dialect, the request is only fitted.
    Otherwise it is translated, into the first of the provider's dialects that loses none of its content."""

    def __init__(self, context: Context, request: Request, tokens: int) -> None:
        self._context, self._request, self._tokens = context, request, tokens
        self._client = BY_ROUTE.get(request.route) or COUNTING.get(request.route)
        self._facts: dict[Target, ModelFacts] = {}
        self._prompt: Prompt | None = None
        self._amended: dict[Target, set[Lesson]] = {}  # in answer to refusals of this very request
        self.issuers = Issuers(context)

    async def plan(self, targets: list[Target]) -> list[Plan]:
        """For the targets that can take the request. With none, the error names what the first could not take."""
        context, request = self._context, self._request
        if self._client and is_shared(context, self._client.name) and (referred := state.sealed(request.body)):
            await self.issuers.fetch(referred)
        if request.route in SIGNALS or request.route in COUNTING:
            for target in targets:
                self._facts[target] = await context.services.catalog.facts(target)
        if request.size > requests.LARGE:  # it may have so many parts that other requests would stall
            return await asyncio.to_thread(self._plan_all, targets)
        return self._plan_all(targets)

    def _plan_all(self, targets: list[Target]) -> list[Plan]:
        if len(targets) == 1:
            return [self._plan_for(targets[0], set(), alone=True)]
        plans, refusal = [], None
        for target in targets:
            try:
                plans.append(self._plan_for(target, set(), alone=False))
            except BadRequestError as error:
                refusal = refusal or error
        if refusal and not plans:
            raise refusal
        return [plan for plan in plans if not plan.doubtful] + [plan for plan in plans if plan.doubtful]

    def amend(self, plan: Plan, cures: set[Lesson]) -> Plan | None:
        """A new plan for the same target, unless the cures change nothing."""
        amended = self._amended.setdefault(plan.target, set())
        try:
            changed = self._plan_for(plan.target, amended | cures, alone=True)
        except BadRequestError:
            return None
        if changed.request == plan.request:
            return None
        amended |= cures
        return changed

    def answered(self, target: Target) -> None:
        """What was amended for the target has worked, so it is remembered."""
        amended = self._amended.get(target)
        if amended and (lessons := [(route, change) for route, change in amended if change.lasting]):
            self._context.services.catalog.lessons.learn(target, self._context.caller.identity, lessons)

    def _plan_for(self, target: Target, amended: set[Lesson], *, alone: bool) -> Plan:
        """Raises BadRequestError if the target cannot take the request."""
        lessons = amended | self._context.services.catalog.lessons.recall(target, self._context.caller.identity)
        if self._client and self._request.route in BY_ROUTE:
            plan = self._on_best_wire(self._client, target, lessons)
            self._check_abilities(plan, alone=alone)
        elif not serves(target.provider, self._request.route):
            raise self._unserved()
        else:
            plan = self._untranslatable(target)
        if plan.request.route in SIGNALS:
            self._edit(plan, lessons)
        return plan

    def _untranslatable(self, target: Target) -> Plan:
        body = dict(self._request.body)
        if self._client:  # the count of a request that would be fitted in the same way
            body = self._client.fit(body, self._fitting(target, []))
        if self._request.route == COUNT_CONTENT and (inner := as_dict(body.get("generateContentRequest"))):
            body["generateContentRequest"] = inner | {"model": f"models/{target.model}"}
        return Plan(target, replace(self._request, body=body))

    def _on_best_wire(self, client: Dialect, target: Target, lessons: set[Lesson]) -> Plan:
        wires = wires_for(target.provider, self._facts[target], client, self._request.body)
        if lessons:
            wires = sorted(wires, key=lambda wire: (wire.route, AVOID_ROUTE) in lessons)
        refusal = None
        for wire in wires:
            fitting = self._fitting(target, _on_route(lessons, wire.route) if lessons else [])
            try:
                translation = None
                if wire is not client:
                    translation = Translation(client, self._request.body, self._read(client), wire, fitting)
                body = translation.body if translation else wire.fit(self._request.body, fitting)
            except UnfitError as error:
                refusal = refusal or error
            else:
                request = Request(wire.route, body, self._request.headers, self._request.size)
                return Plan(target, request, translation, fitting.dropped, has_fallback=len(wires) > 1)
        raise refusal or self._unserved()

    def _fitting(self, target: Target, learned: list[Amendment]) -> Fitting:
        provider, caching = target.provider, self._context.settings.prompt_caching
        facts, stateless = self._facts[target], STATELESS in learned
        if learned:
            facts = rewrites.corrected(facts, learned)
        drops = provider.field_edits(target.model).drop if provider.has_field_edits else frozenset()
        issuer_of = self.issuers.provider_of
        return Fitting(provider.name, target.model, provider.rules, facts, caching, issuer_of, stateless, drops)

    def _read(self, client: Dialect) -> Prompt:
        if self._prompt is None:
            request = self._request
            # The long strings of a large request may have been encoded ahead by now.
            was_encoded = self._amended and request.size > requests.LARGE
            self._prompt = client.read_request(orjson.loads(request.json()) if was_encoded else request.body)
        return self._prompt

    def _check_abilities(self, plan: Plan, *, alone: bool) -> None:
        """The table may be out of date, so a request that is relayed to its only target is left to the provider."""
        assert self._client
        facts = self._facts[plan.target]
        lacks_tools = facts.tools is False and bool(plan.request.body.get("tools"))
        plan.doubtful = lacks_tools or 0 < facts.context < self._tokens
        if (alone and not plan.translation) or not (lacking := _media_lacking(plan, facts)):
            return
        try:
            prompt = self._read(self._client)
        except BadRequestError:
            return  # it can only be relayed, and the provider will judge it
        for part in prompt.media():
            if part.kind in lacking:
                raise UnfitError(part.where, f"{plan.target} takes no {part.kind}")

    def _edit(self, plan: Plan, lessons: set[Lesson]) -> None:
        """Apply the profile's changes, then those learned from refusals, then the user's."""
        provider, route, body = plan.target.provider, plan.request.route, plan.request.body
        if body.get("stream") and route in (CHAT, COMPLETIONS):
            options = as_dict(body.get("stream_options"))
            wants_usage = provider.profile.stream_usage or provider.wire == "litellm" or plan.translation
            if wants_usage and not options.get("include_usage"):
                body["stream_options"], plan.extra_usage = options | {"include_usage": True}, True
        if known := provider.rules.edits.get(route):
            plan.dropped += edits.apply(known, body)
        if lessons and (learned := _on_route(lessons, route)):
            plan.dropped += edits.apply(rewrites.as_edits(learned, body), body)
        if provider.has_field_edits:
            plan.dropped += edits.apply(provider.field_edits(plan.target.model), body)
        if provider.wire == "litellm" and route in LITELLM_FIELDS:
            for name in sorted(body.keys() - LITELLM_FIELDS[route] - {"model"}):
                if not (only_tunes(name, body[name]) or name == "store" or name in edits.DESTINATION_FIELDS):
                    raise undroppable(name, provider.name)
                plan.dropped.append(name)
        if plan.extra_usage and "stream_options" in plan.dropped:
            plan.dropped.remove("stream_options")  # it was ours

    def _unserved(self) -> BadRequestError:
        return BadRequestError(f"'{self._context.record.model}' cannot serve /v1/{self._request.route}.", param="model")


def _on_route(lessons: set[Lesson], route: str) -> list[Amendment]:
    return [amendment for where, amendment in lessons if where == route]


def _media_lacking(plan: Plan, facts: ModelFacts) -> set[str]:
    """The kinds of media that the request may hold, and that its model or its route does not take."""
    lacking = {kind for kind, taken in (("image", facts.images), ("audio", facts.audio)) if taken is False}
    if plan.request.route != CHAT:
        return lacking
    has_parts = any(isinstance(turn.get("content"), list) for turn in dicts_in(plan.request.body.get("messages")))
    return lacking | (ALL_MEDIA - plan.target.provider.rules.chat.media) if has_parts else set()
