"""What replicas tell each other: the calls of a paced account, and what is concluded from them.

The replica that draws a refusal learns from it, and the others adopt its conclusion. Were each to learn for itself,
they would come to differ, and spoil each other's evidence. The facts are passed on, and never stored.
"""

import secrets
from dataclasses import fields
from math import inf
from typing import Any, NamedTuple

from rotator.pool.ratelimit.history import CallSample
from rotator.pool.ratelimit.pace import Terms
from rotator.pool.ratelimit.rules import BucketRule, ConcurrencyRule, Rule, WindowRule
from rotator.replication.journal import Fact, Journal

VERSION = 1
_SHAPES: dict[str, type[Rule]] = {shape.__name__: shape for shape in (ConcurrencyRule, BucketRule, WindowRule)}
_NEVER = 1e12  # JSON has no infinity


class Lesson(NamedTuple):
    """What is learned from the refusals that `said` one thing had run out."""

    said: str | None
    rule: Rule | None
    terms: Terms


class Conclusion(NamedTuple):
    """Which groups are paced as one account, and how."""

    at: float
    suspects: list[str]
    proven: list[str]
    apart: bool  # its one group has been found to share with no other
    lessons: list[Lesson]


class Publisher:
    """Tells other replicas about one target."""

    def __init__(self, journal: Journal, replica: str, provider: str, model: str) -> None:
        self._journal, self.replica = journal, replica
        self._common = {"version": VERSION, "expires": 0, "replica": replica, "provider": provider, "model": model}

    def tell_call(self, call: CallSample) -> None:
        call.shared = True
        self._journal.share(
            {
                **self._common,
                "name": f"pace|{call.group}|{self.replica}.{id(call):x}.{call.sent}",
                "rank": stage(call),
                "sent": call.sent,
                "heard": call.heard if call.heard < inf else None,
                "ended": call.ended if call.ended < inf else None,
                "requests": call.requests,
                "tokens": call.tokens,
                "refused": call.refused,
                "wait": call.wait,
                "until_reset": call.until_reset,
                "unit": call.unit,
                "by_size": call.by_size,
                "in_turn": call.in_turn,
            }
        )

    def tell_conclusion(self, account: str, conclusion: Conclusion) -> None:
        lessons = [
            {"said": said, "rule": rule and _rule_fields(rule), "terms": [min(value, _NEVER) for value in terms]}
            for said, rule, terms in conclusion.lessons
        ]
        name = {"name": f"pace|{account}|{self.replica}", "rank": conclusion.at}
        self._journal.share({**self._common, **name, **conclusion._asdict(), "lessons": lessons})


def new_replica() -> str:
    return secrets.token_hex(6)


def stage(call: CallSample) -> int:
    """How much is known of a call. News of an earlier stage is stale."""
    return 2 if call.ended < inf else 1 if call.heard < inf else 0


def read_call(fact: Fact) -> CallSample:
    """Like `read_conclusion`, it raises KeyError, TypeError or ValueError if the fact is malformed."""
    return CallSample(
        group=fact["name"].split("|")[1],
        sent=float(fact["sent"]),
        requests=int(fact["requests"]),
        tokens=int(fact["tokens"]),
        replica=str(fact["replica"]),
        heard=float(fact["heard"] or inf),
        ended=float(fact["ended"] or inf),
        refused=bool(fact["refused"]),
        wait=float(fact["wait"]),
        until_reset=bool(fact["until_reset"]),
        unit=_unit(fact["unit"]),
        by_size=bool(fact["by_size"]),
        in_turn=bool(fact["in_turn"]),
    )


def read_conclusion(fact: Fact) -> Conclusion:
    lessons = [
        Lesson(_unit(told["said"]), told["rule"] and _rule(**told["rule"]), Terms(*map(float, told["terms"])))
        for told in fact["lessons"]
    ]
    return Conclusion(float(fact["at"]), list(fact["suspects"]), list(fact["proven"]), bool(fact["apart"]), lessons)


def _unit(name: Any) -> str | None:
    return name if name in ("requests", "tokens") else None


def _rule_fields(rule: Rule) -> dict[str, Any]:
    given = {field.name: getattr(rule, field.name) for field in fields(rule) if field.init}
    return {"shape": type(rule).__name__, **given}


def _rule(shape: str, **given: Any) -> Rule:
    return _SHAPES[shape](**given)
