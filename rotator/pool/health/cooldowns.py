"""Defines a cooldown, the rules for each kind, and how cooldowns are stored."""

from math import inf
from typing import Any, NamedTuple

from rotator.failures.demand import EVERY_CALL, Scope
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.store.changes import Entry

FORMAT = 1
HOUR, DAY = 3600, 86400
ALL_MODELS = ""
MAX_PROBE_GAP_SECONDS = 6000


class CooldownRule(NamedTuple):
    """The reach and timing of the cooldown for one kind of error. Times are in seconds."""

    whole_group: bool  # it applies to the key's whole quota group, not only to the key
    all_models: bool
    initial: float  # the length if the provider states none; it doubles while the failures continue
    maximum: float
    first_probe: float  # the delay before the first probe; later gaps double
    on_trial_for: float  # how long the key is on trial after the cooldown, unless a call is answered sooner


def cooldown_rules(set_aside: float) -> dict[Kind, CooldownRule]:
    """Returns the rule for each kind of error. `set_aside` is the setting of that name, in seconds.

    Rate limits and quotas have no default length, because their `Cause` always gives one.
    """
    return {
        Kind.RATE: CooldownRule(True, False, 0, 0, first_probe=120, on_trial_for=0),
        Kind.QUOTA: CooldownRule(True, False, 0, 0, first_probe=120, on_trial_for=HOUR),
        Kind.NO_CREDIT: CooldownRule(True, True, set_aside, 4 * set_aside, first_probe=5, on_trial_for=30 * DAY),
        Kind.BAD_KEY: CooldownRule(False, True, set_aside, 4 * set_aside, first_probe=5, on_trial_for=30 * DAY),
        Kind.NO_ACCESS: CooldownRule(False, False, set_aside, 4 * set_aside, first_probe=5, on_trial_for=DAY),
        Kind.NO_MODEL: CooldownRule(False, False, 30, min(30, set_aside), first_probe=5, on_trial_for=0),
        Kind.FAILING: CooldownRule(False, False, 10, set_aside, first_probe=1, on_trial_for=DAY),
        Kind.HANGING: CooldownRule(False, False, 30, 300, first_probe=inf, on_trial_for=300),
        # Only an operator's key check records this kind.
        Kind.UNREACHABLE: CooldownRule(False, True, 0, 0, first_probe=inf, on_trial_for=DAY),
    }


class Cause(NamedTuple):
    """The reason for a new cooldown, with its length and scope."""

    kind: Kind
    detail: str  # text that is stored and shown to operators
    seconds: float | None = None  # None means the default length for the kind
    scope: Scope = EVERY_CALL
    provisional: bool = False  # the request may have caused the error, and no other key has answered it


class Cooldown(NamedTuple):
    """A period during which the calls in `scope` do not go to a key or its quota group."""

    owner: str  # a key's fingerprint, or a group
    model: str
    kind: Kind
    scope: Scope
    failing_since: float  # when the current run of failures began
    since: float
    until: float
    probe_at: float
    forgotten_at: float  # when the trial that follows the cooldown ends
    detail: str
    provisional: bool

    @property
    def name(self) -> str:
        return name_of(self.owner, self.model, self.kind, self.scope)


class Switch(NamedTuple):
    """An operator's latest setting for a key: whether it is paused, and when it was last reset."""

    paused: bool
    reset_at: float
    group: str


def subject_of(key: Key, model: str, rule: CooldownRule) -> tuple[str, str]:
    """Returns the owner and the model that a cooldown with this rule applies to."""
    return key.group if rule.whole_group else key.fingerprint, ALL_MODELS if rule.all_models else model


def variants_of(model: str) -> str:
    """Returns the wildcard for all models with this one's variant suffix, such as `*:free`, so they cool together.

    A model with no suffix is returned unchanged.
    """
    return f"*:{model.rpartition(':')[2]}" if ":" in model else model


def name_of(owner: str, model: str, kind: Kind, scope: Scope) -> str:
    """Returns the name that a cooldown is stored under."""
    features = ",".join(sorted(scope.features))
    return f"{owner}|{kind}|{scope.client}|{scope.tier}|{scope.tokens}|{features}|{model}"


def encode(cooldown: Cooldown) -> dict[str, Any]:
    scope = [*cooldown.scope[:-1], sorted(cooldown.scope.features)]
    return cooldown._asdict() | {"format": FORMAT, "scope": scope}


def decode(fields: dict[str, Any]) -> Cooldown:
    if fields["format"] != FORMAT:
        raise ValueError("The cooldown is from a later release.")
    client, tier, tokens, features = fields["scope"]
    cooldown = Cooldown(*(fields[name] for name in Cooldown._fields))
    return cooldown._replace(kind=Kind(cooldown.kind), scope=Scope(client, tier, tokens, frozenset(features)))


def upgraded(entry: Entry, rules: dict[Kind, CooldownRule]) -> Entry:
    """Converts a `cooldown` or `fault` entry stored by 0.1 or 0.2 to the current format.

    The old entry's version is a cooldown's deadline or a fault's time, so every process derives the same new entry.
    Raises KeyError for a fault that is over.
    """
    (_, owner, model), fields, until = entry.name.split("|", 2), entry.fields, entry.version
    kind, since, scope = Kind(fields["kind"]), fields.get("since", until), Scope(fields.get("client", ""))
    probe_at, forgotten_at = min(since + rules[kind].first_probe, until), until + rules[kind].on_trial_for
    times = (since, since, until, probe_at, forgotten_at)
    cooldown = Cooldown(
        owner, fields.get("model", model), kind, scope, *times, fields["detail"], bool(fields.get("doubt"))
    )
    return Entry(f"health|{cooldown.name}", until, max(entry.expires, forgotten_at), encode(cooldown))
