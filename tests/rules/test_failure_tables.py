"""The tables in docs/failures.md are the code's."""

import re
from math import inf
from pathlib import Path

from rotator import Settings
from rotator.failures.policy import RETRIES
from rotator.pool.health.cooldowns import cooldown_rules
from rotator.pool.health.key_health import TRANSITIONS

MANUAL = (Path(__file__).parents[2] / "docs/failures.md").read_text()


def table(name):
    lines = re.search(rf"<!-- {name} -->\n((?:\|.*\n)+)", MANUAL)[1].splitlines()[2:]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def words(member):
    return member.name.lower().replace("_", " ")


def duration(seconds):
    units = {"d": 86400, "h": 3600, "min": 60, "s": 1}
    return next((f"{seconds / size:g} {unit}" for unit, size in units.items() if size <= seconds < inf), "")


def test_retries():
    assert [[kind, *rest] for kind, _, *rest in table("retries")] == [
        [kind, "all" if keys == inf else str(keys), words(same_key), f"{repeats or ''}{', billed' * billed}"]
        for kind, (keys, same_key, repeats, billed) in RETRIES.items()
    ]


def test_states():
    written = {(state, event): after for state, events, after in table("states") for event in events.split(", ")}
    assert written == {(state, words(event)): row[event] for state, row in TRANSITIONS.items() for event in row}


def test_cooldowns():
    assert table("cooldowns") == [
        [
            kind,
            "the group" if rule.whole_group else "the key",
            "all" if rule.all_models else "that one",
            " to ".join(map(duration, sorted({rule.initial, rule.maximum}))) or "as stated",
            duration(rule.first_probe),
            duration(rule.on_trial_for),
        ]
        for kind, rule in cooldown_rules(Settings().set_aside).items()
    ]
