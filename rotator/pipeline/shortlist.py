"""Picks the models for one request to an alias that has globs, which may stand for hundreds.

A request is planned for the first few that can serve it and have a key free. Each one that fails is replaced by the
next. So a spent model costs no call and no translation, and a long alias costs about what a short one does.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from rotator.catalog.choices import NOT_FOR_CHAT, ModelChoice
from rotator.dialects import requests
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.form import Prompt
from rotator.errors import BadRequestError, ModelNotFoundError
from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import Demand
from rotator.failures.rules import CALLER_FAULTS, LIMITS, Kind
from rotator.model.request import Request
from rotator.pipeline.context import Context
from rotator.pipeline.order import reserved_output
from rotator.planning.needs import Needs
from rotator.planning.planner import Plan, Planner
from rotator.pool.lease import Lease
from rotator.providers.facts import ModelFacts
from rotator.routing.provider import Provider, Target

AT_ONCE = 3  # untried models to keep planned for a request, for failover and for hedges
MAX_MODELS = 32  # no more are added once a request has been planned for this many
# A request skips the rest of a provider's models once MAX_FAILED of them have failed (limits do not count), or
# MAX_MISSING were not found. The second is higher because providers list many models that a key cannot use.
MAX_FAILED, MAX_MISSING = 3, 8
MAX_REFUSALS = 3  # no more models are added once this many have rejected the request as the caller's error


class Shortlist:
    """Supplies an alias's models in order: those with a free key, then each provider's one that frees soonest."""

    def __init__(self, context: Context, request: Request, tokens: int, choices: list[ModelChoice]) -> None:
        self._context, self._request, self._tokens, self._choices = context, request, tokens, choices
        self._size = tokens + requests.output_tokens(request.body)
        self.facts: dict[Target, ModelFacts] = {}  # for the models that have been considered
        self.targets: list[Target] = []  # the models that have a plan
        self._ahead: Iterator[ModelChoice] = iter(())
        self._held: dict[Provider, tuple[float, Target]] = {}
        self._failed: set[Target] = set()
        self._faults: Counter[tuple[Provider, int]] = Counter()  # by provider and MAX_FAILED or MAX_MISSING
        self._refusals = self._to_replace = 0
        self._unfit: BadRequestError | None = None
        self._conversation = self._usual = ""

    def all_choices(self) -> list[Target]:
        """Returns the alias's models, whatever the request needs."""
        return [choice.target for choice in self._choices if not choice.skip_reason]

    async def first_plans(self, planner: Planner) -> list[Plan]:
        """Returns plans for the first few models. Raises the caller's error if no model can serve the request."""
        prompt, body = await planner.prompt(), self._request.body
        needs = Needs.of(prompt, has_tools=bool(body.get("tools")), tokens=self._tokens, cap=self._size - self._tokens)
        self._ahead = self._capable(self._with_pinned_first(prompt), needs)
        if plans := await self._next_plans(planner, AT_ONCE):
            return plans
        raise self._unfit or self._no_model_error(needs)

    async def more_plans(self, planner: Planner, *, lacks_key: bool) -> list[Plan]:
        """Returns plans in place of the models that have failed, or for more models if none has a key free."""
        count, self._to_replace = AT_ONCE if lacks_key else self._to_replace, 0
        return await self._next_plans(planner, count) if count and self._refusals < MAX_REFUSALS else []

    def note_failure(self, lease: Lease, error: ClassifiedError) -> None:
        """Records that a model failed, so that `more_plans` replaces it."""
        target, upstream, demand = lease.candidate
        if error.kind is Kind.OVER_TOKEN_LIMIT:
            upstream.ceilings.record(lease.key.group, demand.client, self._size, error.room, lease.started)
        if target in self._failed:
            return
        self._failed.add(target)
        self._to_replace += 1
        if error.kind in (Kind.NO_MODEL, Kind.NO_ACCESS):
            self._faults[target.provider, MAX_MISSING] += 1
        elif error.kind not in LIMITS:
            self._faults[target.provider, MAX_FAILED] += 1
            self._refusals += error.kind in CALLER_FAULTS

    def keep_conversation(self, target: Target) -> None:
        """Pins the conversation to the model that has served it, on every replica, unless it would go there anyway."""
        state, mark = self._context.services.pool.state, _pin_name(target)
        if self._conversation and mark != state.pins.get(self._conversation, self._usual):
            state.move(self._conversation, mark)

    def _with_pinned_first(self, prompt: Prompt | None) -> list[ModelChoice]:
        """Returns the choices with the conversation's pinned model first or, if it is paid, first among the paid."""
        context, is_chat = self._context, self._request.route in INSPECTORS
        choices = [
            one for one in self._choices if not one.skip_reason or (one.skip_reason == NOT_FOR_CHAT and not is_chat)
        ]
        if not (choices and is_chat):
            return choices
        name = requests.conversation(self._request, context.caller.identity, shortest=0)
        self._conversation, self._usual = f"{name}|{context.record.model}|model", _pin_name(choices[0].target)
        pin = context.services.pool.state.pins.get(self._conversation)
        is_follow_up = prompt is None or any(turn.role == "assistant" for turn in prompt.turns)
        if pin and is_follow_up and (pinned := next((one for one in choices if _pin_name(one.target) == pin), None)):
            place = next(at for at, one in enumerate(choices) if one.cost.is_paid or not pinned.cost.is_paid)
            choices.insert(place, pinned)
        return choices

    def _capable(self, choices: list[ModelChoice], needs: Needs) -> Iterator[ModelChoice]:
        """Yields the models that meet the needs. If none does, yields the closest, for their providers to decide."""
        is_any = False
        for choice in choices:
            if needs.are_met_by(choice.facts):
                is_any = True
                yield choice
        if not is_any:
            nearly = [choice for choice in choices if not needs.lacking(choice.facts)]
            roomy = [choice for choice in nearly if not 0 < choice.facts.context < needs.context]
            yield from roomy or sorted(nearly, key=lambda choice: -choice.facts.context)[:1]

    async def _next_plans(self, planner: Planner, count: int) -> list[Plan]:
        while len(self.targets) < MAX_MODELS and (targets := list(islice(self._free(), count)) or self._take_held()):
            try:
                plans = await planner.plan(targets, has_others=True)
            except BadRequestError as error:
                self._unfit = self._unfit or error
                self._faults.update((target.provider, MAX_FAILED) for target in targets)
            else:
                self.targets += [plan.target for plan in plans]
                return plans
        return []

    def _free(self) -> Iterator[Target]:
        """Yields the next models that have a key free now. For each provider, it remembers which other frees first."""
        pool, client = self._context.services.pool, self._context.caller.identity
        now = pool.state.now()
        for choice in self._ahead:
            target, provider = choice.target, choice.target.provider
            if target in self.facts or any(self._faults[provider, most] >= most for most in (MAX_FAILED, MAX_MISSING)):
                continue
            self.facts[target] = choice.facts
            demand = Demand(1, self._tokens + reserved_output(provider, self._request), client)
            if (free_at := pool.upstream(*target).free_at(demand, self._size, now)) <= now:
                yield target
            elif provider not in self._held or free_at < self._held[provider][0]:
                self._held[provider] = free_at, target

    def _take_held(self) -> list[Target]:
        held, self._held = self._held, {}
        return [target for _, target in held.values()]

    def _no_model_error(self, needs: Needs) -> BadRequestError:
        name = self._context.record.model
        if any(not choice.skip_reason for choice in self._choices):
            message = f"No model of '{name}' takes {' together with '.join(needs.abilities)}. Add a key that has one."
            return BadRequestError(message, param="model", code="unsupported_content")
        reasons = Counter(choice.skip_reason for choice in self._choices)
        counted = "; ".join(f"{reason}: {count}" for reason, count in reasons.items())
        why = f"Every model that it matches is passed over ({counted})." if reasons else "No provider lists one."
        return ModelNotFoundError(f"'{name}' stands for no model. {why} `rotator models` has more.", param="model")


def _pin_name(target: Target) -> str:
    """Returns a name for the target that has no `|`, which separates the parts of a pin."""
    return str(target).replace("|", " ")
