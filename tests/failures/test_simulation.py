"""A few seconds of tests/simulation.py and tests/baseline.py. `make simulate` is the long run."""

import pytest

from rotator.failures import attribution, policy
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import KEY_FAULTS
from rotator.pool.health.cooldowns import Cause
from rotator.pool.health.evidence import Evidence
from rotator.pool.health.target_health import TargetHealth
from tests import baseline
from tests.simulation import simulate

SEEDS = [*range(16), 563]  # the last has two broken keys in a row, ahead of a fallback


@pytest.mark.parametrize("seed", SEEDS)
def test_no_request_fails_needlessly_no_client_harms_another_and_waste_is_bounded(seed):
    outcome = simulate(seed)
    assert outcome.plain > 80 and outcome.faults == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_proxy_answers_as_many_requests_as_a_plain_gateway(seed):
    ours, _, faults = baseline.compare(baseline.draw_scenario(seed))
    assert ours.requests > 20 and faults == []


def believe_words_about_keys(patch):
    patch.setattr(ClassifiedError, "blames_the_key", property(lambda error: error.kind in KEY_FAULTS))
    patch.setattr(TargetHealth, "_cause", lambda self, demand, error: Cause(error.kind, ""))
    patch.setattr(Evidence, "is_answering", lambda *_: False)


def ask_no_second_key(patch):
    patch.setattr(policy, "_is_request_at_fault", lambda *_: True)


def charge_no_key(patch):
    patch.setattr(attribution, "_where_answered", lambda *_: [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switch_off", "fault"),
    [(believe_words_about_keys, "needlessly"), (ask_no_second_key, "needlessly"), (charge_no_key, "were wasted")],
)
def test_the_oracle_notices_when_an_evidence_rule_is_switched_off(monkeypatch, switch_off, fault):
    """The search ends at the first seed that shows the fault, and 11 is the likeliest to."""
    switch_off(monkeypatch)
    assert any(fault in found for seed in [11, *SEEDS] for found in simulate(seed).faults)
