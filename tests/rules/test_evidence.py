"""Which key is believed, which gives a second opinion, and which seems to hang."""

import pytest

from rotator import Settings
from rotator.failures.attempt_log import Trust
from rotator.failures.demand import Demand, Scope
from rotator.failures.rules import ClientError, Kind
from rotator.pool.health.evidence import CONTROL_KEYS, Evidence, Rank
from rotator.routing.snapshot import Snapshot
from tests.rules.support import error
from tests.world import provider

ANY, LARGE, TOOLS = Demand(), Demand(tokens=5000), Demand(features=frozenset({"tools"}))
UNSUITED = error(Kind.CALLER, client_error=ClientError.UNSUITED)


@pytest.fixture
def evidence():
    return Evidence()


def answer(evidence, key, started, demand=ANY, took=0.0):
    evidence.on_sent(key, call := object(), demand.client, started)
    evidence.on_first_output(key, call, demand, started, started + took)


def suspect(evidence, key):
    evidence.failures_to_change(key).record_failure(Scope(), 0, 0)


def trust(evidence, key, demand=ANY, cause=UNSUITED, started=50):
    return evidence.trust(key, demand, cause, started)


def test_a_key_is_believed_as_far_as_it_has_been_answering(evidence):
    assert trust(evidence, "a") is Trust.UNKNOWN
    answer(evidence, "a", 50)
    answer(evidence, "a", 10)
    assert [trust(evidence, "a", started=started) for started in (50, 49)] == [Trust.GOOD, Trust.PROVEN]
    suspect(evidence, "a")
    assert trust(evidence, "a", started=49) is Trust.DOUBTED
    evidence.forget("a")
    assert trust(evidence, "a") is Trust.GOOD
    evidence.keep_only("b")
    assert trust(evidence, "a") is Trust.UNKNOWN


def test_a_key_that_keeps_refusing_while_others_answer_is_doubted(evidence):
    answer(evidence, "a", 1)
    assert [evidence.on_unexplained_error("a", "ann", time) for time in (10, 12)] == [True, False]
    answer(evidence, "b", 11)
    assert trust(evidence, "a") is Trust.GOOD
    evidence.on_unexplained_error("a", "ann", 13)
    answer(evidence, "a", 9, took=5)  # it was sent before the errors
    assert trust(evidence, "a") is Trust.DOUBTED
    answer(evidence, "a", 10)
    assert trust(evidence, "a") is Trust.GOOD and evidence.on_unexplained_error("a", "ann", 20)


def test_errors_that_other_keys_share_or_that_no_answer_follows_raise_no_doubt(evidence):
    answer(evidence, "b", 10)
    for time in (10, 11, 12):
        evidence.on_unexplained_error("a", "ann", time)
    assert trust(evidence, "a") is Trust.UNKNOWN
    answer(evidence, "b", 13)
    evidence.on_request_at_fault("a", ANY, 14)
    assert [evidence.on_unexplained_error("a", "ann", 15) for _ in range(3)] == [True, False, False]
    assert trust(evidence, "a") is Trust.UNKNOWN


def test_a_key_is_untested_for_a_size_until_it_answers_one_or_several_keys_refuse_one(evidence):
    answer(evidence, "a", 1, Demand(tokens=300))
    answer(evidence, "a", 1)
    found = [trust(evidence, "a", Demand(tokens=tokens)) for tokens in (300, 301)]
    assert found == [Trust.GOOD, Trust.UNTESTED] and trust(evidence, "a", LARGE, error(Kind.CALLER)) is Trust.GOOD
    evidence.on_request_at_fault("a", Demand(tokens=300), 2)
    evidence.on_request_at_fault("a", TOOLS, 2)
    evidence.on_request_at_fault("a", LARGE, 2)
    assert [trust(evidence, "a", Demand(tokens=tokens)) for tokens in (4095, 4096)] == [Trust.UNTESTED, Trust.GOOD]
    answer(evidence, "b", 3, Demand(tokens=4096))
    assert trust(evidence, "a", LARGE) is Trust.UNTESTED


def test_a_key_is_untested_for_a_feature_that_only_another_has_answered(evidence):
    answer(evidence, "a", 1)
    assert trust(evidence, "a", TOOLS._replace(tokens=256)) is Trust.GOOD
    answer(evidence, "b", 1, TOOLS)
    answer(evidence, "b", 1, Demand(features=frozenset({"media"})))
    assert [trust(evidence, key, TOOLS._replace(tokens=256)) for key in "ab"] == [Trust.UNTESTED, Trust.GOOD]
    for number in range(CONTROL_KEYS - 1):
        answer(evidence, str(number), 2)
    assert trust(evidence, "a", TOOLS) is Trust.UNTESTED
    answer(evidence, "one more", 2)
    assert trust(evidence, "a", TOOLS) is Trust.GOOD


def test_the_second_opinion_is_of_the_key_that_has_done_best_and_a_paid_one_comes_late(evidence):
    section = provider("abcde", keys={"e": {"priority": 1}})
    made = Snapshot(Settings(providers={"p": section})).providers["p"]
    _, b, c, d, e = (key.fingerprint for key in made.keys)

    def opinions(**options):
        asked = []
        while key := evidence.control_key(made, LARGE, asked, **options):
            asked.append(key)
        return "".join(made.by_fingerprint[key].name for key in asked)

    assert (opinions(), opinions(max_priority=0)) == ("abcde", "abcd")
    for key, demand in (b, LARGE), (c, ANY), (d, ANY), (c, ANY), (e, LARGE):
        answer(evidence, key, 1, demand)
    assert opinions() == "bcdae"
    evidence.on_unexplained_error(c, "default", 2)
    evidence.on_unexplained_error(d, "ann", 2)
    assert opinions() == "bdcae"
    evidence.on_unexplained_error(c, "default", 2)
    suspect(evidence, b)
    assert opinions() == "daecb"


def test_a_key_only_fails_after_two_errors_and_half_a_minute_without_an_answer(evidence):
    answer(evidence, "a", 10, Demand(client="ann"), took=2)
    evidence.on_unexplained_error("a", "ann", 20)
    assert not evidence.only_fails("a", 50)
    evidence.on_unexplained_error("a", "bob", 20)
    assert [evidence.only_fails("a", time) for time in (39, 40)] == [False, True]
    since = [evidence.answered_client_since(*asked) for asked in (("ann", 11), ("ann", 12), ("bob", -9))]
    assert since == [True, False, False]


def test_the_usual_time_rises_at_once_and_sinks_slowly(evidence):
    assert [evidence.is_overdue(1, now) for now in (31, 31.1)] == [False, True]
    assert [evidence.has_hung("a", 0, now) for now in (0.39, 0.4)] == [False, True]
    for took in (1, 10, 2):
        answer(evidence, "b", 5, took=took)
    assert [evidence.is_overdue(1, now) for now in (39.7, 39.9)] == [False, True]
    assert [evidence.has_hung("a", 1, now) for now in (20.5, 20.7)] == [False, True]
    assert not evidence.has_hung("b", 1, 99)


def test_a_suspect_key_carries_one_call_at_a_time_and_is_the_last_resort_if_that_hangs(evidence):
    suspect(evidence, "a")
    assert evidence.rank("a", ANY, 1) is Rank.FIRST
    evidence.on_sent("a", 1, "ann", 1)
    assert [evidence.rank("a", ANY, now) for now in (2, 40)] == [Rank.SECOND, Rank.LAST]
    evidence.forget("a")
    assert evidence.clients_with_own_rank("a") == {"ann"} and evidence.rank("a", ANY, 2) is Rank.FIRST
    evidence.on_ended("a", 1)
    assert not evidence.clients_with_own_rank("a")


def test_two_hung_calls_make_a_key_the_last_resort_for_their_client_and_those_of_two_clients_for_all(evidence):
    def ranks(now):
        return [evidence.rank("a", Demand(client=client), now) for client in ("ann", "cy")]

    for number, (client, started) in enumerate([("ann", 1), ("ann", 2), ("bob", 3)]):
        evidence.on_sent("a", number, client, started)
    assert ranks(31.5) == [Rank.SECOND, Rank.SECOND]
    assert ranks(32.5) == [Rank.LAST, Rank.SECOND]
    assert ranks(33.5) == [Rank.LAST, Rank.LAST]
    answer(evidence, "a", 3)
    assert ranks(40) == [Rank.SECOND, Rank.SECOND]
    answer(evidence, "a", 4)
    assert ranks(40) == [Rank.FIRST, Rank.FIRST]
