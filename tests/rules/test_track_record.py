"""A learned limit stands only while it predicts refusals."""

import pytest

from rotator.pool.ratelimit.evidence import LimitStatus, Senders, dense_refusals
from rotator.pool.ratelimit.track_record import TrackRecord
from tests.rules.support import sample


def record_of(within="", beyond="", misfits=()):
    """In each text, x is a refused call and a dot is one that was taken."""
    record = TrackRecord()
    for fates, is_paced in (within, True), (beyond, False):
        for fate in fates:
            record.on_sent(sample(0, refused=fate == "x"), is_paced=is_paced)
    for time in misfits:
        record.on_misfit(time)
    return record


@pytest.mark.parametrize(
    ("within", "beyond", "is_proven"),
    [
        ("", "", False),
        ("", "x" * 8, False),
        ("", "x" * 9, True),
        ("", "." * 9 + "x" * 9, True),
        ("", "x" + "." * 20, False),
        ("." * 20, "x" + "x." * 3, False),
        ("." * 30, "x" + "x." * 3, True),
        ("x.." * 20, "x.." * 20, False),
        ("x" * 40, "x" + "x..." * 9, False),
        ("x........." * 6, "x." * 30, True),
        ("x" * 60 + "." * 60, "x" + "x." * 3, True),
    ],
)
def test_proof_is_more_refusals_beyond_the_rules_than_chance_explains(within, beyond, is_proven):
    assert record_of(within, beyond).is_proven == is_proven


@pytest.mark.parametrize(
    ("fields", "is_proven"),
    [({"is_early_test": True, "is_test": True}, True), ({"is_test": True}, False), ({"tokens": 49}, False)],
)
def test_only_the_first_tests_of_a_rule_count_and_only_those_about_as_large_as_a_refused_call(fields, is_proven):
    record = record_of("." * 30)
    for tokens in (100, 50, 25, 13):
        size = {"tokens": tokens if "tokens" not in fields else tokens**2}
        record.on_sent(sample(0, refused=True, **fields | size), is_paced="tokens" not in fields)
    assert record.is_proven == is_proven


def test_a_call_that_is_withdrawn_no_longer_counts():
    record = record_of(beyond="x" * 8)
    record.on_sent(call := sample(0, refused=True), is_paced=False)
    record.withdraw(call)
    assert not record.is_proven


@pytest.mark.parametrize(
    ("within", "beyond", "misfits", "has_failed"),
    [
        ("x...", "xx.", [401, 402, 403], True),
        ("x....", "xx.", [401, 402, 403], False),
        ("x...", "xx.", [402, 403], False),
        ("x...", "xx.", [400, 402, 403], False),
        ("x.", "x" * 9, [401, 402, 403], False),
    ],
    ids=["no difference", "fewer within", "two misfits", "an old misfit", "proven"],
)
def test_rules_fail_after_refusals_that_nothing_explains_unless_they_spare_some(within, beyond, misfits, has_failed):
    assert record_of(within, beyond, misfits).has_failed(1000) == has_failed


def test_suspensions_double_until_there_has_been_none_for_a_while():
    record, now, lengths = TrackRecord(), 0, []
    for pause in (0, 0, 0, 0, 599, 600, 0):
        now += pause
        record.suspend(until := record.next_suspension(now), now)
        assert record.suspended_at == now and record.is_suspended(until - 1) and not record.is_suspended(until)
        lengths.append(until - now)
        now = until
    assert lengths == [60, 120, 240, 480, 600, 60, 120]


def test_proof_ends_a_suspension_and_no_other_begins_before_it_was_due_to_end():
    record = record_of("x" * 9, "x" * 20, [1, 2, 3])
    record.suspend(100, 40)
    assert not record.has_strays(41)
    for _ in range(9):
        record.on_refused(50)
        assert record.is_suspended(50)
        record.on_sent(sample(0, refused=True), is_paced=False)
    record.on_refused(50)
    assert not record.is_suspended(50)
    for _ in range(5):
        record.on_misfit(60)
        record.on_sent(sample(0), is_paced=False)
    assert [record.has_failed(now) for now in (99, 100)] == [False, True]


def test_pacing_that_only_a_difference_has_resumed_may_fail_again_at_once():
    record = record_of("." * 40)
    record.suspend(100, 40)
    for fate in "xx.x.x.":
        record.on_sent(sample(0, refused=fate == "x"), is_paced=False)
    record.on_refused(50)
    for _ in range(20):
        record.on_misfit(51)
        record.on_sent(sample(0, refused=True), is_paced=True)
    assert not record.is_suspended(52) and record.has_failed(52)


@pytest.mark.parametrize(
    ("fates", "count"),
    [
        ("x.x.x", 3),
        ("x..x", 0),
        ("x" + "." * 9 + "xx", 3),
        ("x" + "." * 10 + "xx", 0),
        ("xbxx", 0),
        ("bxxx", 3),
        ("xbBx", 3),
        ("x.rr", 0),
        ("x.xr", 3),
        ("xrr", 3),
    ],
)
def test_pacing_begins_on_dense_refusals_that_are_not_one_clients_or_one_requests_doing(fates, count):
    """x is refused, r is a refused repeat, and b and B are another client's calls, taken and refused."""
    calls = [
        sample(time, refused=fate in "xrB", repeat=fate == "r", sender=("bob" if fate in "bB" else "ann", ""))
        for time, fate in enumerate(fates + "...")
    ]
    assert len(dense_refusals(calls, calls[-4])) == count


@pytest.mark.parametrize(
    ("several", "tier", "is_believed"), [(False, "", True), (True, "", False), (False, "flex", False)]
)
def test_a_client_or_tier_that_was_never_answered_may_be_the_cause_of_its_own_refusals(several, tier, is_believed):
    senders = Senders(lambda: several)
    assert senders.is_believed(("ann", tier)) == is_believed
    senders.on_answered(sample(0, sender=("ann", tier)))
    assert senders.is_believed(("ann", tier))


@pytest.mark.parametrize(
    ("fates", "gap", "expected"),
    [
        ("5555", 1, "----"),
        ("5.55.55", 1, "---++"),
        ("5.5.5", 299, "--+"),
        ("5.5.5", 300, "---"),
        ("45.5.554", 1, "+---++"),
        ("5.5.554", 1, "--++-"),
    ],
)
def test_503_is_the_limiters_status_once_it_has_come_in_three_runs_and_more_often_than_429(fates, gap, expected):
    status, found = LimitStatus(), ""
    for number, fate in enumerate(fates):
        call = sample(number * gap, took=0)
        if fate == ".":
            status.on_answered(call)
        else:
            found += "-+"[status.is_limit(call, is_503=fate == "5", is_pacing=False)]
    assert found == expected
