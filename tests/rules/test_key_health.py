"""The state machine of a key, in one process and across several."""

from math import inf

import pytest

from rotator.failures.demand import Demand, Scope
from rotator.failures.rules import Kind
from rotator.pool.health import cooldowns
from rotator.pool.health.cooldowns import DAY, HOUR, Cause
from rotator.pool.health.key_health import MAX_COOLDOWNS_OF_ONE_OWNER, Event, KeyState, state_of
from rotator.pool.hold import Hold, LastResort
from rotator.store.changes import Entry, decode_entries
from tests.rules.support import Replica, key

A, B, C = key("a", "team"), key("b", "team"), key("c")
ANY, ANN, BOB = Demand(), Demand(client="ann"), Demand(client="bob")
REJECTED, LIMITED = Cause(Kind.BAD_KEY, "rejected"), Cause(Kind.RATE, "limited", 500)


@pytest.fixture
def one():
    return Replica()


def held(replica, key, demand=ANY, model="m"):
    """The seconds for which each cooldown holds the call."""
    return [hold.until - replica.time for hold in replica.health.holds(key, model, demand, replica.time)]


def only(replica, key=A):
    [cooldown] = replica.health.of(key)
    return cooldown


@pytest.mark.parametrize(
    ("kind", "group", "other_model", "first", "longest", "probe", "trial"),
    [
        (Kind.RATE, True, False, 0, 0, 0, 0),
        (Kind.QUOTA, True, False, 0, 0, 0, HOUR),
        (Kind.NO_CREDIT, True, True, 300, 1200, 5, 30 * DAY),
        (Kind.BAD_KEY, False, True, 300, 1200, 5, 30 * DAY),
        (Kind.NO_ACCESS, False, False, 300, 1200, 5, DAY),
        (Kind.NO_MODEL, False, False, 30, 30, 5, 0),
        (Kind.FAILING, False, False, 10, 300, 1, DAY),
        (Kind.HANGING, False, False, 30, 300, 30, 300),
    ],
)
def test_each_kind_has_its_reach_and_its_times(one, kind, group, other_model, first, longest, probe, trial):
    one.health.cool(A, "m", Cause(kind, "why"))
    began = only(one)
    assert (began.until - 1000, began.probe_at - 1000, began.forgotten_at - began.until) == (first, probe, trial)
    assert (bool(one.health.on_model(B, "m")), bool(one.health.on_model(A, "n"))) == (group, other_model)
    assert not one.health.on_model(C, "m")
    for _ in range(8):
        one.time = only(one).until
        one.health.cool(A, "m", Cause(kind, "why"))
    assert only(one).until - one.time == longest


def test_a_cooldown_doubles_while_the_key_goes_on_failing_and_starts_again_once_it_is_forgotten(one):
    lengths = []
    for pause in (0, 0, 0, DAY):
        one.time += pause
        one.health.cool(A, "m", Cause(Kind.FAILING, ""))
        lengths += held(one, A)
        one.time += lengths[-1]
    assert lengths == [10, 20, 40, 10]


def test_the_states_follow_each_other_in_time(one):
    one.health.cool(A, "m", REJECTED)
    one.health.cool(C, "m", LIMITED)
    states = [state_of(only(one), time) for time in (999, 1000, 1300, 1300 + 30 * DAY)]
    assert states == [KeyState.READY, KeyState.SET_ASIDE, KeyState.ON_TRIAL, KeyState.READY]
    assert [state_of(only(one, C), time) for time in (1499, 1500)] == [KeyState.COOLING, KeyState.READY]


@pytest.mark.parametrize(
    ("cause", "last_resort"),
    [
        (LIMITED, LastResort.NOTHING),
        (LIMITED._replace(provisional=True), LastResort.PROBE),
        (LIMITED._replace(kind=Kind.HANGING), LastResort.IGNORE),
    ],
)
def test_a_hold_describes_its_cooldown(one, cause, last_resort):
    one.health.cool(C, "m", cause._replace(scope=Scope("ann")))
    probe_at = 1500 if cause.kind is Kind.HANGING else 1120
    expected = Hold(1500, cause.kind, "c", "limited", probe_at, last_resort, Scope("ann"), is_cooldown=True)
    assert one.health.holds(C, "m", ANN, 1000) == [expected]
    assert one.health.holds(C, "m", ANN, 1500) == []


def test_the_later_deadline_wins_and_the_probes_keep_their_schedule(one):
    one.health.cool(A, "m", LIMITED)
    first, one.time = only(one), 1010
    one.health.cool(A, "m", Cause(Kind.RATE, "shorter", 490))
    assert only(one) == first
    one.health.cool(A, "m", Cause(Kind.RATE, "longer", 600))
    assert only(one) == first._replace(until=1610, forgotten_at=1610, detail="longer")
    one.time = 1120
    one.health.on_sent(A, "m", ANY, 1120)
    one.health.cool(A, "m", LIMITED)
    assert only(one).probe_at == 1360


def test_a_short_cooldown_that_is_lengthened_gets_a_probe(one):
    one.health.cool(A, "m", LIMITED._replace(seconds=20))
    one.time += 10
    one.health.cool(A, "m", LIMITED)
    assert only(one).probe_at == 1120


def test_a_certain_error_makes_a_provisional_cooldown_certain_and_never_the_reverse(one):
    one.health.cool(A, "m", LIMITED._replace(provisional=True))
    one.health.cool(A, "m", LIMITED._replace(seconds=1))
    assert (only(one).provisional, only(one).until) == (False, 1500)
    one.health.cool(A, "m", LIMITED._replace(seconds=900, provisional=True))
    assert (only(one).provisional, only(one).until) == (False, 1900)


def test_one_clients_cooldown_holds_all_once_a_second_client_has_one_of_its_kind(one):
    one.health.cool(A, "m", LIMITED._replace(scope=Scope("ann")))
    one.health.cool(A, "m", Cause(Kind.QUOTA, "", 7, Scope("cy")))
    assert (held(one, A, ANN), held(one, A, BOB)) == ([500], [])
    one.health.cool(A, "m", LIMITED._replace(seconds=900, scope=Scope("bob")))
    assert (held(one, A), sorted(held(one, A, BOB))) == ([500], [500, 900])


def test_a_cooldown_that_is_over_widens_no_other(one):
    one.health.cool(A, "m", LIMITED._replace(scope=Scope("ann")))
    one.time += 500
    one.health.cool(A, "m", LIMITED._replace(scope=Scope("bob")))
    assert {cooldown.scope.client for cooldown in one.health.of(A)} == {"ann", "bob"}


def test_widening_makes_a_running_cooldown_certain_for_more_calls(one):
    cause = LIMITED._replace(scope=Scope("ann"), provisional=True)
    assert not one.health.widen(A, "m", cause, Scope())
    one.health.cool(A, "m", cause)
    one.time += 100
    assert one.health.widen(A, "m", cause, cause.scope) and not only(one).provisional
    assert one.health.widen(A, "m", cause._replace(detail="other"), Scope())
    assert (only(one).scope, only(one).until, only(one).detail) == (Scope(), 1500, "limited")
    one.time = 1500
    assert not one.health.widen(A, "m", LIMITED, Scope())


def test_probes_come_at_doubling_gaps_up_to_a_limit(one):
    one.health.cool(A, "m", Cause(Kind.QUOTA, "", DAY))
    gaps = []
    for _ in range(8):
        gaps.append(only(one).probe_at - one.time)
        one.time = only(one).probe_at
        assert one.health.on_sent(A, "m", ANY, one.time)
    assert gaps == [120, 240, 480, 960, 1920, 3840, 6000, 6000]
    assert not one.health.on_sent(A, "m", ANY, 1000 + DAY) and not one.health.on_sent(C, "m", ANY, one.time)


def test_a_key_that_hangs_is_never_due_for_a_probe(one):
    one.health.cool(A, "m", Cause(Kind.HANGING, ""))
    one.health.on_sent(A, "m", ANY, 1001)
    assert only(one).probe_at == only(one).until


def test_a_key_on_trial_carries_one_call_at_a_time(one):
    one.health.cool(A, "m", REJECTED._replace(scope=Scope("ann")))
    one.time += 300
    one.health.on_sent(A, "m", BOB, 1300)
    assert not held(one, A, ANN)
    one.health.on_sent(A, "m", ANN, 1300)
    assert one.health.holds(A, "m", ANN, 1300) == [Hold(1302, Kind.BUSY, "a", last_resort=LastResort.IGNORE)]
    assert not one.health.holds(A, "m", ANN, 1302)
    one.health.end_trial(A, "m", BOB)
    assert held(one, A, ANN)
    one.health.end_trial(A, "m", ANN)
    assert not held(one, A, ANN)


@pytest.mark.parametrize(("provisional", "kind"), [(True, Kind.BUSY), (False, Kind.NO_ACCESS)])
def test_only_the_probe_of_a_provisional_cooldown_is_worth_waiting_for(one, provisional, kind):
    one.health.cool(A, "m", Cause(Kind.NO_ACCESS, "", provisional=provisional))
    one.health.on_sent(A, "m", ANY, 1005)
    [hold] = one.health.holds(A, "m", ANY, 1005)
    assert (hold.kind, hold.last_resort is LastResort.PROBE) == (kind, provisional)
    one.health.end_trial(A, "m", ANY)
    assert held(one, A) == [300]


@pytest.mark.parametrize(
    ("event", "sent_at", "is_lifted"),
    [
        (Event.ANSWERED, 999, False),
        (Event.PROBE_ANSWERED, 999, False),
        (Event.ANSWERED, 1100, False),
        (Event.PROBE_ANSWERED, 1100, True),
        (Event.ANSWERED, 1300, True),
    ],
)
def test_an_answer_ends_a_cooldown_only_as_a_probe_or_on_trial(one, event, sent_at, is_lifted):
    one.health.cool(A, "m", REJECTED)
    assert len(one.health.lift([only(one)], event, sent_at)) == is_lifted
    assert one.health.has_record_of(A) != is_lifted


def test_a_probe_that_is_answered_frees_the_keys_of_the_same_incident(one):
    keys = [key(name) for name in "cdef"]
    for cooling, kind, time in zip(keys, [Kind.NO_ACCESS] * 3 + [Kind.FAILING], (1000, 1010, 1011, 1011), strict=True):
        one.time = time
        one.health.cool(cooling, "m", Cause(kind, ""))
    one.health.lift_alike(only(one, keys[0]), keys[1:])
    assert [bool(held(one, cooling)) for cooling in keys] == [True, False, True, True]


def test_replicas_agree_on_the_later_deadline_and_hear_of_its_end():
    one, two, three = Replica(), Replica(), Replica()
    changed = []
    three.health.on_change = changed.append
    one.health.cool(A, "m", LIMITED._replace(scope=Scope("ann", "flex", 512, frozenset({"tools", "media"}))))
    two.health.cool(A, "m", LIMITED._replace(seconds=9, scope=only(one).scope))
    texts = [entry.encode() for replica in (one, two) for entry in replica.journal.take().entries.values()]
    for replica in (one, two, three):
        replica.receive(decode_entries(texts))
    assert only(one) == only(two) == only(three) and only(two).until == 1500
    two.health.lift([only(two)], Event.PROBE_ANSWERED, 1000)
    two.tell(one, three)
    three.receive(decode_entries(texts))
    assert not list(one.health.of(A)) and not list(three.health.of(A))
    assert changed == ["team", "team"]


def test_cooldowns_of_different_scopes_have_different_names():
    scopes = [Scope(), Scope("ann"), Scope(tier="flex"), Scope(tokens=9), Scope(features=frozenset("ba"))]
    names = [cooldowns.name_of("k", "m", Kind.RATE, scope) for scope in scopes]
    assert len(set(names)) == 5 and names[-1] == "k|rate_limit|||0|a,b|m"


def test_a_cooldown_in_a_later_format_is_passed_over(one):
    one.health.cool(A, "m", LIMITED)
    [entry], other = one.entries(), Replica()
    other.receive([entry._replace(fields=entry.fields | {"format": 2})])
    assert entry.name.startswith("health|") and not held(other, A)


def test_a_cooldown_is_dropped_when_it_is_forgotten_and_a_made_up_model_is_never_stored(one):
    one.health.cool(A, "m", Cause(Kind.QUOTA, "", 10))
    one.health.cool(C, "made-up", Cause(Kind.NO_MODEL, ""))
    assert [entry.expires for entry in one.entries()] == [1010 + HOUR] and len(one.journal.take().entries) == 1
    one.time += 10 + HOUR
    one.sweep()
    assert not one.health.has_record_of(A) and not one.health.has_record_of(C)


def test_made_up_models_cannot_push_out_a_cooldown_that_matters(one):
    one.health.cool(C, "over", Cause(Kind.QUOTA, "", 0))
    one.health.cool(C, "m", REJECTED._replace(seconds=5))
    one.health.cool(C, "m", LIMITED._replace(seconds=5))
    for number in range(MAX_COOLDOWNS_OF_ONE_OWNER):
        one.health.cool(C, str(number), Cause(Kind.NO_MODEL, "", 1000 - number))
    models = {cooldown.model for cooldown in one.health.of(C)}
    assert len(models) == MAX_COOLDOWNS_OF_ONE_OWNER and held(one, C) == [5, 5]
    assert not models & {"over", "511", "510"}


def test_a_pause_holds_the_key_on_every_replica_until_it_is_resumed():
    one, two, changed = Replica(), Replica(), []
    two.health.on_change = changed.append
    one.health.cool(A, "m", REJECTED)
    one.health.switch(A, paused=True, reset=False)
    one.tell(two)
    assert two.health.holds(A, "m", ANY, 1000) == [Hold(inf, Kind.PAUSED, "a")] and not two.health.is_paused(B)
    assert changed == ["a", "a", "team"]
    assert [entry.expires for entry in one.entries() if entry.name == "switch|a|"] == [1000 + 366 * DAY]
    two.health.switch(A, paused=False, reset=False)
    two.tell(one)
    assert held(one, A) == [300]


def test_a_reset_ends_the_earlier_cooldowns_of_the_key_and_its_group_once():
    one, two, resets = Replica(), Replica(1010), []
    two.health.on_reset = lambda *names: resets.append(names)
    for cooling, cause in (A, REJECTED), (B, LIMITED), (C, LIMITED):
        one.health.cool(cooling, "m", cause)
    one.time += 5
    two.health.cool(A, "later", LIMITED)
    one.tell(two)
    one.health.switch(A, paused=False, reset=True)
    one.tell(two)
    one.time += 100
    one.health.switch(A, paused=False, reset=False)
    one.tell(two)
    assert (only(two).model, held(two, C), resets) == ("later", [490], [("a", "team")])
    late = Replica()
    late.health.cool(A, "m", REJECTED)
    late.receive(entry for entry in one.entries() if entry.name.startswith("switch"))
    assert not held(late, A)


def test_the_cooldowns_and_faults_that_earlier_releases_stored_still_hold(one):
    old = {"kind": "no_credit", "detail": "spent", "since": 900, "model": "", "client": "ann", "doubt": True}
    one.receive(
        [
            Entry("cooldown|team|ann's", 1200, 1200, old),
            Entry("cooldown|c|m", 1060, 1070, {"kind": "rate_limit", "detail": "limited"}),
            Entry("fault|d|", 990, 2000, {"kind": "bad_key", "detail": "rejected"}),
            Entry("fault|e|", 990, 2000, {}),
        ]
    )
    assert only(one)[:4] == ("team", "", Kind.NO_CREDIT, Scope("ann"))
    assert only(one)[4:] == (900, 900, 1200, 905, 1200 + 30 * DAY, "spent", True)
    assert only(one, C) == ("c", "m", Kind.RATE, Scope(), *[1060] * 5, "limited", False)
    assert state_of(only(one, key("d")), 1000) is KeyState.ON_TRIAL and not one.health.has_record_of(key("e"))
    stored = [(entry.name.partition("|")[0], entry.version, entry.expires) for entry in one.entries()]
    assert stored[:2] == [("health", 1200, 1200 + 30 * DAY), ("health", 1060, 1070)]
