"""How the outcomes of calls, and the charges of requests, become cooldowns."""

import pytest

from rotator import Settings
from rotator.failures.attribution import ChargeKind
from rotator.failures.demand import Demand, Scope
from rotator.failures.rules import Certainty, Kind
from rotator.pool.health.evidence import Rank
from rotator.pool.health.target_health import TargetHealth
from rotator.routing.snapshot import Snapshot
from tests.rules.support import Replica, View, error, failed
from tests.world import provider

PROVIDER = Snapshot(Settings(providers={"p": provider("abc")})).providers["p"]
A, B, C = PROVIDER.keys
ANN, BOB = Demand(client="ann"), Demand(client="bob")
LIKELY = error(Kind.NO_ACCESS, summary="no access", certainty=Certainty.LIKELY)


class Target(TargetHealth):
    """The model `m`, on a proxy that has several clients unless it is told otherwise."""

    def __init__(self, clients=("ann", "bob")):
        self.state = Replica(clients={name: {"key": name} for name in clients})
        super().__init__("m", self.state)

    def cooldowns(self, key=A):
        """The kind, client, length and provisionality of each."""
        found = self.state.health.on_model(key, "m")
        return [(one.kind, one.scope.client, one.until - self.state.time, one.provisional) for one in found]

    def cooldown(self):
        [found] = self.state.health.on_model(A, "m")
        return found

    def answer(self, key, demand=ANN, started=None):
        started = started or self.state.time
        is_probe = self.on_sent(key, call := object(), demand, started)
        self.evidence.on_first_output(key.fingerprint, call, demand, started, self.state.time)
        return {"started": started, "is_probe": is_probe}

    def blame(self, kind, cause, key=A, demand=ANN):
        self.state.time += 1
        [call] = failed(View(demand=demand), [key.fingerprint], cause, at=self.state.time)
        self.charge(kind, call, key, B.fingerprint, self.state.time)

    def cut(self, key, demand=ANN):
        self.state.time += 1
        self.record_cut(PROVIDER, key, demand, self.state.time - 0.5, self.state.time)


@pytest.fixture
def target():
    return Target()


@pytest.mark.parametrize(
    ("cause", "is_answering", "expected"),
    [
        (error(Kind.BAD_KEY, wait=9), True, [(Kind.BAD_KEY, "", 300, False)]),
        (error(Kind.NO_CREDIT), True, [(Kind.NO_CREDIT, "", 300, False)]),
        (error(Kind.NO_CREDIT, wait=9), True, [(Kind.NO_CREDIT, "", 9, False)]),
        (error(Kind.NO_CREDIT, wait=0), True, [(Kind.NO_CREDIT, "", 1, False)]),
        (LIKELY, False, [(Kind.NO_ACCESS, "ann", 300, True)]),
        (LIKELY, True, []),
    ],
)
def test_an_error_that_blames_the_key_sets_it_aside_as_far_as_it_is_certain(target, cause, is_answering, expected):
    if is_answering:
        target.answer(A)
    target.record_rejection(A, ANN, cause, 1000)
    assert target.cooldowns() == expected


def test_a_proxy_with_one_client_keeps_nothing_by_client():
    target = Target(clients=())
    target.record_rejection(A, ANN, LIKELY, 1000)
    assert target.cooldowns() == [(Kind.NO_ACCESS, "", 300, True)] and target.cooldown().detail == "no access"


def test_a_limit_holds_for_its_client_tier_and_size_and_a_bad_key_for_every_tier(target):
    flex = ANN._replace(tier="flex")
    target.record_limit(PROVIDER, A, flex, error(Kind.RATE), 20, 900)
    assert (target.cooldown().scope, target.cooldown().until) == (Scope("ann", "flex", 900), 1020)
    target.record_rejection(B, flex, error(Kind.BAD_KEY), 1000)
    assert [cooldown.scope for cooldown in target.state.health.of(B)] == [Scope()]


def test_an_answer_from_another_key_makes_a_cooldown_certain_for_all(target):
    target.record_rejection(A, ANN, LIKELY, 1000)
    target.record_limit(PROVIDER, C, ANN, error(Kind.RATE), 20, 0)
    target.blame(ChargeKind.CONFIRMED, LIKELY)
    target.blame(ChargeKind.CONFIRMED, Kind.RATE, C)
    assert target.cooldowns() + target.cooldowns(C) == [(Kind.NO_ACCESS, "", 298, False), (Kind.RATE, "", 18, False)]


@pytest.mark.parametrize(
    ("cause", "answered_at", "expected"),
    [
        (LIKELY, 1000, [(Kind.NO_ACCESS, "", 300, False)]),
        (LIKELY, 1001, []),
        (error(Kind.BAD_KEY), 1000, []),
        (error(Kind.RATE, certainty=Certainty.LIKELY), 1000, []),
    ],
    ids=["the benefit of the doubt", "it has answered since", "it was lifted meanwhile", "a limit with no cooldown"],
)
def test_it_begins_one_only_for_a_key_that_had_the_benefit_of_the_doubt(target, cause, answered_at, expected):
    target.answer(A, started=answered_at)
    target.blame(ChargeKind.CONFIRMED, cause)
    assert target.cooldowns() == expected


@pytest.mark.parametrize(
    ("cause", "kind", "seconds", "detail"),
    [
        (error(Kind.DOWN), Kind.FAILING, 10, "It fails with 500 where other keys answer."),
        (error(Kind.TIMEOUT, replied=False), Kind.FAILING, 10, "It fails (timeout) where other keys answer."),
        (error(Kind.NO_CREDIT, wait=7, summary="spent", certainty=Certainty.GUESS), Kind.NO_CREDIT, 7, "spent"),
    ],
)
def test_a_key_that_twice_fails_what_another_answers_is_set_aside_for_such_calls(target, cause, kind, seconds, detail):
    target.blame(ChargeKind.KEY_FAILED, cause)
    assert not target.cooldowns()
    target.blame(ChargeKind.KEY_FAILED, cause)
    assert target.cooldowns() == [(kind, "ann", seconds, True)] and target.cooldown().detail == detail


def test_a_key_is_not_set_aside_for_being_as_unlucky_as_the_others_or_after_it_has_recovered(target):
    target.blame(ChargeKind.KEY_FAILED, Kind.DOWN, B)
    for _ in range(2):
        target.blame(ChargeKind.KEY_FAILED, Kind.DOWN)
        target.blame(ChargeKind.KEY_FAILED, Kind.DOWN, C, BOB)
        target.record_answer(C, BOB)
        target.record_answer(C, BOB)
    assert not target.cooldowns() and not target.cooldowns(C)


def test_a_key_that_only_fails_is_put_on_trial_but_not_held(target):
    for _ in range(2):
        assert not target.cooldowns()
        target.evidence.on_unexplained_error(A.fingerprint, "ann", 1000)
        target.blame(ChargeKind.UNPROVEN, LIKELY)
    assert target.cooldowns() == [(Kind.NO_ACCESS, "", 0, False)] and target.cooldown().detail == "no access"
    target.blame(ChargeKind.REQUEST_FAILED, Kind.CALLER)
    assert target.evidence.on_unexplained_error(A.fingerprint, "ann", 1010)
    assert target.on_sent(A, "call", ANN, 1010) is False and target.state.health.holds(A, "m", ANN, 1010)
    assert target.evidence.rank(A.fingerprint, ANN, 1041) is Rank.SECOND
    target.on_ended(A, "call", ANN)
    assert not target.state.health.holds(A, "m", ANN, 1010) and not target.evidence.clients_with_own_rank(A.fingerprint)


def test_failed_requests_open_the_breaker_a_lease_claims_its_probe_and_an_answer_closes_it(target):
    target.blame(ChargeKind.TARGET_FAILED, error(Kind.TIMEOUT, replied=False))
    target.blame(ChargeKind.TARGET_FAILED, Kind.DOWN)
    assert target.breaker.is_open(ANN, 1003) and not target.breaker.is_open(ANN, 1004)
    assert not target.breaker.is_open(BOB, 1003)
    target.on_sent(A, "call", ANN, 1004)
    assert target.breaker.is_open(ANN, 1005)
    target.record_answer(A, ANN)
    assert not target.breaker.is_tripped


def test_a_hang_makes_the_key_a_last_resort_for_calls_like_it(target):
    target.record_hang(A, ANN, 990, 1000)
    assert target.cooldowns() == [(Kind.HANGING, "ann", 30, False)] and "last resort" in target.cooldown().detail
    assert target.evidence.failures(A.fingerprint).above(0.3) == [Scope("ann")]


def test_cut_streams_set_a_key_aside_only_if_another_key_is_answering(target):
    for _ in range(3):
        assert not target.breaker.is_tripped
        target.cut(A)
    assert not target.cooldowns() and target.breaker.is_open(ANN, 1004) and not target.breaker.is_open(ANN, 1005)
    target.answer(B)
    target.answer(A)
    target.cut(A)
    assert target.cooldowns() == [(Kind.FAILING, "ann", 10, True)] and "cuts streams" in target.cooldown().detail


def test_a_probes_first_output_lifts_a_rejection_everywhere_but_a_failing_key_must_finish(target):
    for key in A, B:
        target.record_rejection(key, ANN, LIKELY, 1000)
        for _ in range(2):
            target.blame(ChargeKind.KEY_FAILED, Kind.DOWN, key if key is A else C)
    target.lift_cooldowns(PROVIDER, A, BOB, target.state.time, is_probe=True, is_whole=False)
    target.lift_cooldowns(PROVIDER, A, ANN, target.state.time, is_probe=False, is_whole=False)
    assert len(target.cooldowns()) == 2
    probe = target.answer(A)
    target.lift_cooldowns(PROVIDER, A, ANN, **probe, is_whole=False)
    assert [kind for kind, *_ in target.cooldowns()] == [Kind.FAILING] and not target.cooldowns(B)
    target.lift_cooldowns(PROVIDER, A, ANN, **probe, is_whole=True)
    assert not target.cooldowns() and target.cooldowns(C)


def test_an_answer_on_trial_frees_only_its_own_key(target):
    for key in A, B:
        target.record_rejection(key, ANN, LIKELY, 1000)
    target.state.time += 300
    target.lift_cooldowns(PROVIDER, A, ANN, **target.answer(A), is_whole=False)
    assert not target.cooldowns() and target.cooldowns(B)
