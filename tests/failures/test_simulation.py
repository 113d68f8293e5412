"""A few seconds of tests/simulation.py. `make simulate` is the long run."""

import pytest

from rotator.failures import blame
from rotator.failures.rules import KEY_FAULTS
from rotator.pipeline.inquiry import Inquiry
from rotator.pool import lease
from rotator.pool.health import Health
from tests.simulation import simulate

SEEDS = [*range(16), 563]  # the last has two broken keys in a row, ahead of a fallback


@pytest.mark.parametrize("seed", SEEDS)
def test_no_request_fails_needlessly_no_client_harms_another_and_waste_is_bounded(seed):
    outcome = simulate(seed)
    assert outcome.plain > 80 and outcome.faults == []


def believe_words_about_keys(patch):
    patch.setattr(lease, "blames_the_key", lambda verdict: verdict.kind in KEY_FAULTS)
    patch.setattr(lease.Lease, "_rest_on_words", lambda self, cause, certain: self.rest(cause))
    patch.setattr(Health, "answering", lambda *_: False)


def ask_no_second_key(patch):
    patch.setattr(blame, "request_at_fault", lambda *_: True)


def convict_no_key(patch):
    patch.setattr(Inquiry, "answered", lambda *_: None)


@pytest.mark.parametrize(
    ("switch_off", "fault"),
    [(believe_words_about_keys, "needlessly"), (ask_no_second_key, "needlessly"), (convict_no_key, "were wasted")],
)
def test_the_oracle_notices_when_an_evidence_rule_is_switched_off(monkeypatch, switch_off, fault):
    switch_off(monkeypatch)
    assert any(fault in found for seed in SEEDS for found in simulate(seed).faults)
