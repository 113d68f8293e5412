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
    """How one kind of error cools a key. Times are in seconds."""

    whole_group: bool  # or else only the key
    all_models: bool
    initial: float  # its length if the provider states none; it doubles while the failures go on
    maximum: float
    first_probe: float  # after it begins; the gaps then double
    on_trial_for: float  # afterwards, unless a call is answered sooner


def cooldown_rules(set_aside: float) -> dict[Kind, CooldownRule]:
    """Returns the rule for each kind, given the setting of that name. A limit's length is never left to its rule."""
    return {
        Kind.RATE: CooldownRule(True, False, 0, 0, first_probe=120, on_trial_for=0),
        Kind.QUOTA: CooldownRule(True, False, 0, 0, first_probe=120, on_trial_for=HOUR),
        Kind.NO_CREDIT: CooldownRule(True, True, set_aside, 4 * set_aside, first_probe=5, on_trial_for=30 * DAY),
        Kind.BAD_KEY: CooldownRule(False, True, set_aside, 4 * set_aside, first_probe=5, on_trial_for=30 * DAY),
        Kind.NO_ACCESS: CooldownRule(False, False, set_aside, 4 * set_aside, first_probe=5, on_trial_for=DAY),
        Kind.NO_MODEL: CooldownRule(False, False, 30, min(30, set_aside), first_probe=5, on_trial_for=0),
        Kind.FAILING: CooldownRule(False, False, 10, set_aside, first_probe=1, on_trial_for=DAY),
        Kind.HANGING: CooldownRule(False, False, 30, 300, first_probe=inf, on_trial_for=300),
        Kind.UNREACHABLE: CooldownRule(False, True, 0, 0, first_probe=inf, on_trial_for=DAY),  # only a check notes it
    }


class Cause(NamedTuple):
    """Why a key is to cool."""

    kind: Kind
    detail: str  # to store and show
    seconds: float | None = None  # None leaves the length to the kind's rule
    scope: Scope = EVERY_CALL
    provisional: bool = False  # one request may have caused the error, and no other key has answered that request


class Cooldown(NamedTuple):
    """A time for which some calls do not go to a key or its quota group."""

    owner: str  # a key's fingerprint, or a group
    model: str
    kind: Kind
    scope: Scope
    failing_since: float  # the first of the failures that no answer has interrupted
    since: float
    until: float
    probe_at: float
    forgotten_at: float
    detail: str
    provisional: bool

    @property
    def name(self) -> str:
        return name_of(self.owner, self.model, self.kind, self.scope)


class Switch(NamedTuple):
    """An operator's last word on a key."""

    paused: bool
    reset_at: float
    group: str


def subject_of(key: Key, model: str, rule: CooldownRule) -> tuple[str, str]:
    """Returns the owner and the model that a cooldown with this rule applies to."""
    return key.group if rule.whole_group else key.fingerprint, ALL_MODELS if rule.all_models else model


def variants_of(model: str) -> str:
    """Returns the name under which all models of one variant cool together, such as `*:free`."""
    return f"*:{model.rpartition(':')[2]}" if ":" in model else model


def name_of(owner: str, model: str, kind: Kind, scope: Scope) -> str:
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
    """Returns today's entry for a `cooldown` or a `fault` that 0.1 or 0.2 stored. Raises KeyError for a past fault.

    The old version is a cooldown's deadline or a fault's time, so every process derives the same entry.
    """
    (_, owner, model), fields, until = entry.name.split("|", 2), entry.fields, entry.version
    kind, since, scope = Kind(fields["kind"]), fields.get("since", until), Scope(fields.get("client", ""))
    probe_at, forgotten_at = min(since + rules[kind].first_probe, until), until + rules[kind].on_trial_for
    times = (since, since, until, probe_at, forgotten_at)
    cooldown = Cooldown(
        owner, fields.get("model", model), kind, scope, *times, fields["detail"], bool(fields.get("doubt"))
    )
    return Entry(f"health|{cooldown.name}", until, max(entry.expires, forgotten_at), encode(cooldown))
