"""Reports what each alias stands for now, in order, and why any model is skipped."""

from collections import Counter

from rotator.catalog.choices import ModelChoice
from rotator.failures.rules import Kind
from rotator.operations.paging import in_turns
from rotator.pipeline.errors import KEY_WORDS
from rotator.pipeline.services import Services
from rotator.pool.status import Row
from rotator.routing.aliases import Alias
from rotator.routing.provider import Target

MAX_LIMITS_READ = 25_000


async def alias_report(services: Services) -> list[Row]:
    """Returns a row for each alias. It asks providers for their lists, and calls no model."""
    snapshot = services.pool.snapshot
    await services.catalog.fetch_lists(snapshot.remote)
    await services.store.flush()
    choices = {
        alias.name: _distinct(await services.catalog.choices(snapshot, alias.written, {}))
        for alias in snapshot.aliases.by_name.values()
    }
    targets = {choice.target for some in choices.values() for choice in some if not choice.skip_reason}
    held = {target: await _why_held(services, target) for target in targets}
    return [
        {
            "name": alias.name,
            "built_in": alias.name not in snapshot.settings.aliases,
            "targets": snapshot.settings.aliases.get(alias.name),
            "models": [
                *(_model_row(services, choice, held) for choice in choices[alias.name]),
                *_without_keys(services, alias),
            ],
        }
        for alias in snapshot.aliases.by_name.values()
    ]


def _distinct(choices: list[ModelChoice]) -> list[ModelChoice]:
    """Returns each model once, with those that the alias never uses last."""
    by_target: dict[Target, ModelChoice] = {}
    for choice in sorted(choices, key=lambda choice: bool(choice.skip_reason)):
        by_target.setdefault(choice.target, choice)
    return list(by_target.values())


def _model_row(services: Services, choice: ModelChoice, held: dict[Target, tuple[str | None, float | None]]) -> Row:
    reason, until = (choice.skip_reason, None) if choice.skip_reason else held[choice.target]
    return {
        "model": str(choice.target),
        "state": "excluded" if choice.skip_reason else "held" if reason else "ready",
        "reason": reason,
        "until": until,
        "failing": not choice.skip_reason and services.pool.peek(*choice.target).health.breaker.is_failing,
        "cost": choice.cost.value,
        "known_family": choice.family is not None,
        "context_window": choice.facts.context or None,
    }


def _without_keys(services: Services, alias: Alias) -> list[Row]:
    """Returns an `excluded` row for each of the alias's entries whose provider has no key."""
    aliases = services.pool.snapshot.aliases
    entries = [one for one in alias.written if "/" in one and not (aliases.target_of(one) or aliases.listed_for([one]))]
    unknown = dict.fromkeys(("until", "failing", "cost", "known_family", "context_window"))
    return [{"model": entry, "state": "excluded", "reason": "its provider has no key", **unknown} for entry in entries]


async def _why_held(services: Services, target: Target) -> tuple[str | None, float | None]:
    """Returns why no key can serve the model now, and when one can if that is known. Both are None if one is free."""
    upstream, keys, holds = services.pool.peek(*target), target.provider.keys, []
    declared = {limit: None for key in keys[:MAX_LIMITS_READ] for limit in upstream.rotation.declared.of(key)}
    await services.store.read(list(declared))
    async for key in in_turns(keys):
        if not (hold := upstream.hold(key, services.clock.now())) or hold.kind is Kind.BUSY:
            return None, None
        holds.append(hold)
    counted = Counter(KEY_WORDS[hold.kind] for hold in holds)
    reason = ", ".join(f"{count} {'key' if count == 1 else 'keys'} {words}" for words, count in counted.items())
    return reason, min((hold.until for hold in holds if not hold.is_lasting), default=None)
