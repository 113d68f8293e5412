"""Plans how a request goes to each of its targets: relayed or translated, on which route, and with which changes."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import orjson

from rotator.config.settings import Settings
from rotator.dialects import edits, requests, rewrites
from rotator.dialects.apis import BY_ROUTE, COUNTING, INSPECTORS
from rotator.dialects.base import Dialect
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Prompt
from rotator.dialects.reading import UnfitError, undroppable
from rotator.dialects.rewrites import AVOID_ROUTE, STATELESS, Rewrite
from rotator.dialects.translation import Translation
from rotator.dialects.tuning import only_tunes
from rotator.errors import BadRequestError
from rotator.model.request import CHAT, COMPACT, COMPLETIONS, COUNT_CONTENT, RESPONSES, Request
from rotator.planning.overrides import LearnedOverrides, Override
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
    likely_unfit: bool = False  # the model's facts say that it lacks tools or context, so it is tried last
    rewrites: frozenset[Override] = frozenset()  # made in answer to errors of this very request


class PlanningInputs(NamedTuple):
    """Everything that planning needs besides the request itself."""

    settings: Settings
    model: str  # as the caller named it
    client: str
    facts: dict[Target, ModelFacts]
    overrides: LearnedOverrides
    issuer_of: Callable[[str], str | None]  # gives the provider that issued a piece of opaque state


def dialect_of(request: Request) -> Dialect | None:
    """Returns the dialect of a request's body, or None if its route has none."""
    return BY_ROUTE.get(RESPONSES if request.route == COMPACT else request.route) or COUNTING.get(request.route)


class Planner:
    """Plans one request for each target.

    If the target speaks the caller's dialect, the request is only fitted. Otherwise it is translated, into the first of
    the provider's dialects that loses none of its content.
    """

    def __init__(self, request: Request, tokens: int, inputs: PlanningInputs) -> None:
        self._request, self._tokens, self._inputs, self._facts = request, tokens, inputs, inputs.facts
        self._client = dialect_of(request)
        self._prompt: Prompt | None = None
        self._has_rewritten = False

    async def plan(self, targets: list[Target], *, has_others: bool = False) -> list[Plan]:
        """Returns a plan for each target that can take the request. If none can, raises the first target's error.

        `has_others` means that the request has more targets than these, so none of them is its only one.
        """
        if self._request.size > requests.LARGE:  # it may have so many parts that other requests would stall
            return await asyncio.to_thread(self._plan_all, targets, has_others)
        return self._plan_all(targets, has_others)

    async def prompt(self) -> Prompt | None:
        """Returns the request in the neutral form, unless it can only be relayed."""
        if self._client and self._request.route in BY_ROUTE:
            with contextlib.suppress(BadRequestError):
                is_large = self._request.size > requests.LARGE
                return await asyncio.to_thread(self._read, self._client) if is_large else self._read(self._client)
        return None

    def _plan_all(self, targets: list[Target], has_others: bool) -> list[Plan]:
        if len(targets) == 1 and not has_others:
            return [self._plan_for(targets[0], set(), alone=True)]
        plans, first_error = [], None
        for target in targets:
            try:
                plans.append(self._plan_for(target, set(), alone=False))
            except BadRequestError as error:
                first_error = first_error or error
        if first_error and not plans:
            raise first_error
        return [plan for plan in plans if not plan.likely_unfit] + [plan for plan in plans if plan.likely_unfit]

    def rewrite(self, plan: Plan, changes: list[Rewrite]) -> Plan | None:
        """Returns a new plan with the changes applied, or None if they change nothing or the target cannot take it."""
        self._has_rewritten = True
        rewritten = plan.rewrites | {(plan.request.route, change) for change in changes}
        try:
            changed = self._plan_for(plan.target, set(rewritten), alone=True)
        except BadRequestError:
            return None
        return None if changed.request == plan.request else replace(changed, rewrites=rewritten)

    def with_cap(self, tokens: int) -> "Planner":
        """Returns the planner for the same request, as if its caller had capped its output."""
        body = requests.with_cap(self._request.route, self._request.body, tokens)
        return Planner(replace(self._request, body=body), self._tokens, self._inputs)

    def plan_again(self, plan: Plan) -> Plan:
        """Plans this request for the target of another planner's plan, with the same rewrites."""
        self._has_rewritten = True
        return replace(self._plan_for(plan.target, set(plan.rewrites), alone=True), rewrites=plan.rewrites)

    def answered(self, plan: Plan) -> None:
        """Remembers the plan's rewrites, since they have worked."""
        if plan.rewrites and (lasting := [(route, change) for route, change in plan.rewrites if change.lasting]):
            self._inputs.overrides.learn(plan.target, self._inputs.client, lasting)

    def _plan_for(self, target: Target, rewritten: set[Override], *, alone: bool) -> Plan:
        """Returns the plan for one target. Raises BadRequestError if the target cannot take the request."""
        overrides = rewritten | self._inputs.overrides.recall(target, self._inputs.client)
        if self._client and self._request.route in BY_ROUTE:
            plan = self._on_best_wire(self._client, target, overrides)
            self._check_abilities(plan, alone=alone)
        elif not serves(target.provider, self._request.route):
            raise self._unserved()
        else:
            plan = self._untranslatable(target)
        if plan.request.route in INSPECTORS:
            self._edit(plan, overrides)
        return plan

    def _untranslatable(self, target: Target) -> Plan:
        """Returns the plan for a route that is never translated, such as token counting or legacy completions."""
        body = dict(self._request.body)
        if self._client:  # it counts or compacts a request, which is fitted in the same way
            body = self._client.fit(body, self._fitting(target, []))
        if self._request.route == COUNT_CONTENT and (inner := as_dict(body.get("generateContentRequest"))):
            body["generateContentRequest"] = inner | {"model": f"models/{target.model}"}
        return Plan(target, replace(self._request, body=body))

    def _on_best_wire(self, client: Dialect, target: Target, overrides: set[Override]) -> Plan:
        """Returns a plan in the first of the provider's dialects that can carry the request."""
        wires = wires_for(target.provider, self._facts[target], client, self._request.body)
        if overrides:
            wires = sorted(wires, key=lambda wire: (wire.route, AVOID_ROUTE) in overrides)
        first_error = None
        for wire in wires:
            fitting = self._fitting(target, _on_route(overrides, wire.route) if overrides else [])
            try:
                translation = None
                if wire is not client:
                    translation = Translation(client, self._request.body, self._read(client), wire, fitting)
                body = translation.body if translation else wire.fit(self._request.body, fitting)
            except UnfitError as error:
                first_error = first_error or error
            else:
                request = Request(wire.route, body, self._request.headers, self._request.size)
                return Plan(target, request, translation, fitting.dropped, has_fallback=len(wires) > 1)
        raise first_error or self._unserved()

    def _fitting(self, target: Target, learned: list[Rewrite]) -> Fitting:
        provider, caching = target.provider, self._inputs.settings.prompt_caching
        facts, stateless = self._facts[target], STATELESS in learned
        if learned:
            facts = rewrites.corrected(facts, learned)
        drops = provider.field_edits(target.model).drop if provider.has_field_edits else frozenset()
        issuer_of = self._inputs.issuer_of
        rules, tokens = provider.rules, self._tokens
        return Fitting(provider.name, target.model, rules, facts, caching, issuer_of, stateless, drops, tokens)

    def _read(self, client: Dialect) -> Prompt:
        if self._prompt is None:
            request = self._request
            # The long strings of a large request may have been encoded ahead by now.
            was_encoded = self._has_rewritten and request.size > requests.LARGE
            self._prompt = client.read_request(orjson.loads(request.json()) if was_encoded else request.body)
        return self._prompt

    def _check_abilities(self, plan: Plan, *, alone: bool) -> None:
        """Sets `likely_unfit`, and raises UnfitError if the request has media that the target does not take.

        A model's facts may be out of date, so a request that is relayed to its only target is never refused here.
        """
        assert self._client
        facts = self._facts[plan.target]
        lacks_tools = facts.tools is False and bool(plan.request.body.get("tools"))
        plan.likely_unfit = lacks_tools or 0 < facts.context < self._tokens
        if (alone and not plan.translation) or not (lacking := _media_lacking(plan, facts)):
            return
        try:
            prompt = self._read(self._client)
        except BadRequestError:
            return  # it can only be relayed, and the provider will judge it
        for part in prompt.media():
            if part.kind in lacking:
                raise UnfitError(part.where, f"{plan.target} takes no {part.kind}")

    def _edit(self, plan: Plan, overrides: set[Override]) -> None:
        """Applies the profile's field edits, then those learned from upstream errors, then the user's."""
        provider, route, body = plan.target.provider, plan.request.route, plan.request.body
        if body.get("stream") and route in (CHAT, COMPLETIONS):
            options = as_dict(body.get("stream_options"))
            wants_usage = provider.profile.stream_usage or provider.wire == "litellm" or plan.translation
            if wants_usage and not options.get("include_usage"):
                body["stream_options"], plan.extra_usage = options | {"include_usage": True}, True
        if known := provider.rules.edits.get(route):
            plan.dropped += edits.apply(known, body)
        if overrides and (learned := _on_route(overrides, route)):
            plan.dropped += edits.apply(rewrites.as_edits(learned, body), body)
        if provider.has_field_edits:
            plan.dropped += edits.apply(provider.field_edits(plan.target.model), body)
        if provider.wire == "litellm" and route in LITELLM_FIELDS:
            for name in sorted(body.keys() - LITELLM_FIELDS[route] - {"model"}):
                if not (only_tunes(name, body[name]) or name == "store" or name in edits.DESTINATION_FIELDS):
                    raise undroppable(name, provider.name)
                plan.dropped.append(name)
        if plan.extra_usage and "stream_options" in plan.dropped:
            plan.dropped.remove("stream_options")  # we added it, so the caller has lost nothing

    def _unserved(self) -> BadRequestError:
        return BadRequestError(f"'{self._inputs.model}' cannot serve /v1/{self._request.route}.", param="model")


def _on_route(overrides: set[Override], route: str) -> list[Rewrite]:
    return [rewrite for where, rewrite in overrides if where == route]


def _media_lacking(plan: Plan, facts: ModelFacts) -> set[str]:
    """Returns the kinds of media that the request may hold, and that its model or its route does not take."""
    lacking = {kind for kind, taken in (("image", facts.images), ("audio", facts.audio)) if taken is False}
    if plan.request.route != CHAT:
        return lacking
    has_parts = any(isinstance(turn.get("content"), list) for turn in dicts_in(plan.request.body.get("messages")))
    return lacking | (ALL_MEDIA - plan.target.provider.rules.chat.media) if has_parts else set()
