"""What a call needs of a limit, what it reserves there, and what keeps it back."""

from math import inf

import pytest

from rotator.limits.declared import Limit, Period, Unit, caller_limits, limits_of
from rotator.limits.errors import over_limit
from rotator.limits.estimate import CostEstimate, UnitCost, estimate_cost
from rotator.limits.needs import Balance, Need, need_of, output_within
from rotator.limits.window import Window
from rotator.limits.windows import CallSize, Shortfall, ShortfallReason, Windows
from rotator.model.caller import Caller
from rotator.model.price import FREE, Price, Rates, Tariff
from rotator.model.usage import Item, Size

MIDNIGHT = 1_924_992_000  # the 1st of a month, in UTC
NOW = MIDNIGHT + 100.5


def dollars(*per_million, **items):
    return Rates(*(rate / 10**6 for rate in per_million), {Item[name]: rate / 10**6 for name, rate in items.items()})


PRICE = Price(dollars(1, 10, 1, 1))


def of_client(**limits):
    return caller_limits(Caller("app", limits=limits))


def of_key(**limits):
    return limits_of("k", "m", limits, "UTC")


def claim(prompt=100, cap=None, price=PRICE, longest=50_000, takes_cap=True):
    return CallSize(1, prompt, estimate_cost(Size(prompt, cap, takes_cap=takes_cap), [Tariff(price, longest)]))


def test_each_kind_of_limit_is_a_budget_or_reserves_as_it_must():
    amounts = dict.fromkeys(["rpm", "tpm", "rpd", "tpd", "usd_per_day", "usd_per_month"], 5)
    kinds = [[(limit.reserves, limit.is_budget) for limit in of(**amounts)] for of in (of_key, of_client)]
    spends, reserves, budget = (False, False), (True, False), (True, True)
    assert kinds == [[spends] * 3 + [reserves, budget, budget], [spends, reserves, *[budget] * 4]]
    assert of_client(tpd=5) == [Limit("tpd|client:app|", "tpd", 5, Unit.TOKENS, "UTC", Period.DAY, True, True)]
    assert of_key(rpm=5) == [Limit("rpm|k|m", "rpm", 5, Unit.REQUESTS, "", Period.MINUTE)]


def test_spending_counts_for_a_full_minute_or_until_its_period_ends():
    limits = [*of_key(rpm=1, rpd=1, usd_per_month=1), *limits_of("k", "m", {"rpd": 1}, "America/Los_Angeles")]
    assert [limit.expiry(NOW) - MIDNIGHT for limit in limits] == [161, 86400, 31 * 86400, 8 * 3600]


def test_money_is_shown_in_dollars_with_at_least_cents():
    tokens, money = of_key(tpd=1, usd_per_day=1)
    shown = [tokens.shown(1500.2), *map(money.shown, (1_234_500_000, 2_000_000, 150))]
    assert shown == ["1500", "$1,234.50", "$2.00", "$0.00015"]


@pytest.mark.parametrize(
    ("size", "tariffs", "tokens", "output"),
    [
        (Size(100, None), [Tariff(PRICE)], (100, 400, 1), 16_384),
        (Size(100, None), [Tariff(PRICE, 70), Tariff(PRICE, 90)], (100, 400, 1), 90),
        (Size(100, 80, 3, max_prompt=900, rounds=2), [Tariff(PRICE, 70)], (100, 1800, 6), 70),
        (Size(100, 80, max_prompt=None), [Tariff(PRICE, 70), Tariff(PRICE)], (100, 2**20, 1), 80),
        (Size(100, 80, max_prompt=None), [Tariff(PRICE, 0, 500), Tariff(PRICE, 0, 300)], (100, 500, 1), 80),
        (Size(100, 0), [Tariff(PRICE, 0, 50)], (100, 100, 1), 0),
    ],
)
def test_a_call_may_use_a_token_a_byte_up_to_the_context_and_its_cap_or_the_models(size, tariffs, tokens, output):
    money = pytest.approx((100, tokens[1], 10 * tokens[2]))
    assert estimate_cost(size, tariffs) == (tokens, money, output, size.output is not None, False)


RICH = Price(
    dollars(1, 10, 1, 2, AUDIO_INPUT=5, AUDIO_OUTPUT=30, SEARCH=7),
    ((1000, dollars(3, 20, 1, 1)),),
    tiers={"flex": Price(dollars(0.5, 5, 0, 0)), "priority": Price(dollars(4, 40, 0, 0))},
    factors={"fast": 2},
)


@pytest.mark.parametrize(
    ("price", "fields", "money"),
    [
        (RICH, {}, (100, 800, 10)),
        (RICH, {"items": {Item.AUDIO_INPUT, Item.AUDIO_OUTPUT, Item.SEARCH}}, (100, 2140, 30)),
        (RICH, {"max_prompt": 1001}, (100, 3003, 20)),
        (RICH, {"options": ("flex",)}, (50, 800, 10)),
        (RICH, {"options": ("priority", "fast")}, (800, 3200, 80)),
        (Price(dollars(1, 10, 1, 1, SEARCHING_CALL=35), per_call=5e-6), {"items": {Item.SEARCH}}, (105, 440, 10)),
        (Price(None, per_unit=0.02), {"units": 3}, (60_000, 60_000, 0)),
        (PRICE, {"units": 3}, (100, 400, 10)),
        (Price(None, per_unit=0.02), {}, (inf, inf, 0)),
        (None, {"units": 3}, (inf, inf, 0)),
    ],
)
def test_money_is_at_the_dearest_rates_that_may_apply(price, fields, money):
    assert estimate_cost(Size(100, 1, **fields), [Tariff(FREE), Tariff(price)]).money == pytest.approx(money)


@pytest.mark.parametrize(
    ("limit", "call", "balance", "output"),
    [
        (of_client(usd_per_day=10**7), claim(), (600_300, 600_300), 20_000),
        (of_client(usd_per_day=10**7), claim(), (600_000, 300_000), 7490),
        (of_client(usd_per_day=10**7), claim(), (600_000, 0), 4096),
        (of_client(usd_per_day=10**7), claim(), (5100, 5100), 500),
        (of_client(usd_per_day=10**7), claim(), (0, 0), 1),
        (of_client(usd_per_day=10**7), claim(), (10**7, 10**7), 50_000),
        (of_client(usd_per_day=10), claim(cap=9000), (10, 10), 9000),
        (of_client(usd_per_day=10), claim(price=FREE), (0, 0), 50_000),
        (of_client(usd_per_day=10), claim(price=None), (0, 0), 50_000),
        (of_client(tpd=9100), claim(cap=9000), (600, 600), 9000),
        (of_client(tpd=9099), claim(cap=9000), (600, 600), 500),
        (of_client(tpm=600), claim(cap=9000), (600, 600), 9000),
        (of_client(tpm=600), claim(), (600, 600), 0),
    ],
)
def test_a_call_keeps_its_cap_or_gets_a_share_of_what_is_free(limit, call, balance, output):
    assert output_within(limit[0], call.estimate, Balance(*balance)) == output


@pytest.mark.parametrize(
    ("limit", "call", "need"),
    [
        (of_client(usd_per_day=1), claim(), (100, 50_100, 50_400, 41_060)),
        (of_client(usd_per_day=1), claim(takes_cap=False), (100, 110, 50_400, 41_060)),
        (of_client(usd_per_day=1), claim(cap=5000, takes_cap=False), (100, 50_100, 50_400, 41_060)),
        (of_client(usd_per_day=1), claim(price=None), (inf,) * 4),
        (of_key(tpd=9000), claim(), (100, 101, 5100, 4196)),
        (of_key(tpd=9000), claim(cap=5000), (100, 5100, 5100, 4196)),
        (of_client(tpm=9000), claim(cap=5000), (100, 100, 5100, 4196)),
    ],
)
def test_a_call_needs_room_for_what_it_is_held_to_and_reserves_the_most_that_it_could_use(limit, call, need):
    assert need_of(limit[0], call.estimate, 5000) == need


def test_a_need_is_rounded_up_and_counts_every_answer():
    estimate = CostEstimate(UnitCost(10, 40, 3), UnitCost(0.001, 1.0001, 0), 100, True, True)
    assert need_of(of_key(usd_per_day=1)[0], estimate, 100) == (1, 1, 1, 1)
    assert [need_of(of_key(tpd=amount)[0], estimate, 100).least for amount in (310, 309)] == [310, 13]


def test_a_window_frees_as_its_buckets_expire_in_whatever_order_they_came():
    window = Window()
    for expiry, amount in (30, 4), (10, 1), (20, 2), (30, -1), (40, -9), (10, 1):
        window.add(expiry, amount)
    assert [window.free_at(7, need, 5) for need in (0, 2, 3, 4, 5, 7)] == [5, 10, 20, 20, 30, 30]
    window.raise_to(20, 1)
    window.raise_to(25, 1)
    assert [window.used(now) for now in (9, 10, 20, 25, 30)] == [8, 6, 4, 3, 0]


def test_what_the_store_last_said_holds_until_some_of_it_expires():
    window = Window()
    assert (window.used(0.5), window.all_reserved(0.5), window.confirmed, window.forfeit) == (0, 0, 0, 0)
    window.add(30, 4)
    window.shared, window.shared_until, window.elsewhere, window.elsewhere_until = 6, 20, 3, 10
    assert [window.free_at(7, need, 5) for need in (1, 2, 4)] == [5, 20, 30]
    assert [(window.used(now), window.all_reserved(now)) for now in (9, 10, 20)] == [(6, 3), (6, 0), (4, 0)]


def spend(windows, limits, used, call=None):
    for debit in windows.debit(limits, call or claim(cap=1), NOW):
        windows.confirm(debit)
        windows.settle(debit, used, NOW)


def why(windows, limits, call):
    found = windows.shortfall(limits, call, NOW)
    return found and (found.why, found.until - NOW)


def test_a_limit_that_does_not_reserve_spends_its_estimate_and_is_then_corrected():
    windows, limits = Windows(), of_key(rpm=5, tpm=100)
    requests, tokens = windows.debit(limits, CallSize(2, 60), NOW)
    assert [why(windows, limits, CallSize(*size)) for size in ((3, 40), (4, 1), (1, 101))] == [
        None,
        (ShortfallReason.SPENT, 60.5),
        (ShortfallReason.TOO_LARGE, inf),
    ]
    assert why(windows, limits, CallSize(1, 100)) == (ShortfallReason.SPENT, 60.5)
    windows.confirm(tokens)
    assert [windows.settle(tokens, 200, NOW), windows.settle(tokens, 200, NOW), windows.settle(requests, 0, NOW)] == [
        140,
        0,
        -2,
    ]
    assert [(windows.left(limit, NOW), windows.get(limit.window).shared) for limit in limits] == [(5, 0), (0, 140)]
    assert why(windows, limits, CallSize(1, 0)) is None and windows.max_output(limits, claim(), NOW) is None
    windows.settle(tokens, 300, tokens.expiry)
    assert windows.get(tokens.limit.window).total == 200


def test_a_reservation_is_kept_apart_from_what_is_spent_until_it_is_settled():
    windows, [limit] = Windows(), of_client(usd_per_day=200_000)
    first, second = (windows.debit([limit], claim(cap=5000), NOW)[0] for _ in range(2))
    window = windows.get(limit.window)
    assert (first.amount, first.forfeit, windows.balance(limit, NOW)) == (50_400, 41_060, (200_000, 99_200))
    for debit in first, second:
        windows.confirm(debit)
    assert (window.confirmed, window.forfeit, windows.reserving) == (100_800, 82_120, {limit})
    assert [windows.settle(first, 7, NOW), windows.settle(first, 0, NOW)] == [7, 0]
    assert (window.confirmed, window.forfeit, windows.reserving) == (50_400, 41_060, {limit})
    assert windows.balance(limit, NOW) == (199_993, 149_593)
    windows.sweep(NOW + 86400)
    assert windows.reserving == {limit}
    windows.settle(second, 9, NOW + 86400)  # a call that ends after midnight counts on the new day
    assert (windows.balance(limit, NOW + 86400), windows.reserving) == ((199_991, 199_991), set())
    windows.sweep(NOW + 86400)
    assert windows.by_name
    windows.sweep(NOW + 2 * 86400)
    assert not windows.by_name


def test_a_call_whose_most_does_not_fit_waits_until_it_is_alone_and_then_takes_all_that_is_left():
    windows, limits, call = Windows(), of_client(usd_per_day=1000), claim(cap=10)  # at least 200, and at most 500
    spend(windows, limits, 100)
    [other] = windows.debit(limits, claim(75, cap=10), NOW)
    assert why(windows, limits, call) is None and why(windows, limits, claim(cap=11)) == (ShortfallReason.WAITING, 0.25)
    windows.settle(other, 700, NOW)
    assert why(windows, limits, call) is None and why(windows, limits, claim(cap=11)) == (
        ShortfallReason.SPENT,
        86299.5,
    )
    [last] = windows.debit(limits, call, NOW)
    assert (last.amount, windows.balance(limits[0], NOW)) == (200, (200, 0))
    assert (
        why(windows, limits, claim(1, cap=1))[0] is ShortfallReason.WAITING
        and why(windows, limits, claim(price=FREE)) is None
    )


def test_the_tightest_budget_sets_the_cap_that_every_limit_reserves_for():
    windows, limits = Windows(), [*of_client(tpd=10**6, usd_per_day=5100, rpd=1), *of_key(tpd=300, tpm=900)]
    assert windows.max_output(limits, claim(), NOW) == 500 and windows.max_output(limits, CallSize(1, 1), NOW) is None
    assert [debit.amount for debit in windows.debit(limits, claim(), NOW)] == [900, 5100, 1, 300, 100]
    assert [Windows().max_output(some, claim(price=FREE), NOW) for some in (limits, limits[1:])] == [50_000, None]


def test_the_gravest_reason_and_then_the_longest_wait_is_given():
    windows, limits = Windows(), of_client(tpm=1000, usd_per_month=1000, usd_per_day=1000)
    spend(windows, limits, 1000)
    assert windows.shortfall(limits, claim(cap=1), NOW) == (
        ShortfallReason.SPENT,
        MIDNIGHT + 31 * 86400,
        limits[1],
        (100, 110, 410, 110),
    )
    assert why(windows, limits, claim(1001, price=None)) == (ShortfallReason.UNPRICED, inf)


def test_without_its_store_a_process_spends_its_share_of_a_budget_and_none_of_one_that_it_never_read():
    windows, budget, other = Windows(), of_client(usd_per_day=1000), of_key(tpd=1000)
    spend(windows, budget + other, 100)
    windows.unread.add("rpd|client:app|")
    assert why(windows, of_client(rpd=5), claim()) == (ShortfallReason.WAITING, 0.25)
    windows.get(budget[0].window).elsewhere, windows.get(budget[0].window).elsewhere_until = 800, inf
    windows.divide_among(3)
    for _ in range(2):
        spend(windows, budget + other, 95)
        windows.divide_among(2)
    assert [windows.balance(limit, NOW) for limit in budget + other] == [(110, 110), (710, 710)]
    assert [why(windows, budget, claim(cap=cap)) for cap in (1, 2)] == [None, (ShortfallReason.UNKNOWN, inf)]
    assert why(windows, of_client(rpd=5), claim()) == (ShortfallReason.UNKNOWN, inf)
    assert windows.balance(budget[0], NOW + 86400) == (333, 333)
    windows.divide_among(0)
    assert windows.balance(budget[0], NOW + 86400) == (1000, 1000)


@pytest.mark.parametrize(
    ("reason", "limit", "least", "status", "code", "retry_after", "message"),
    [
        (
            ShortfallReason.SPENT,
            {"rpd": 5},
            9,
            429,
            "client_limit_exceeded",
            20,
            "The client key 'app' has reached its rpd limit of 5. Try again in 20 s.",
        ),
        (
            ShortfallReason.SPENT,
            {"tpd": 5},
            9,
            429,
            "client_limit_exceeded",
            20,
            "The client key 'app' has reached its tpd limit of 5. Try again in 20 s. A lower max_tokens reserves less.",
        ),
        (
            ShortfallReason.WAITING,
            {"tpd": 5},
            1,
            429,
            "client_limit_exceeded",
            1,
            "Other calls of the client key 'app' have reserved what is left of its tpd limit of 5.",
        ),
        (
            ShortfallReason.TOO_LARGE,
            {"tpd": 5},
            1,
            413,
            "request_too_large",
            None,
            "This request, of about 1 tokens, is larger than the client key's tpd limit of 5.",
        ),
        (
            ShortfallReason.TOO_LARGE,
            {"usd_per_day": 5},
            1,
            413,
            "request_too_large",
            None,
            "This request, which may cost $0.000001, is larger",
        ),
        (
            ShortfallReason.UNPRICED,
            {"usd_per_day": 5},
            inf,
            400,
            "unknown_price",
            None,
            'price = { input, output } under [providers.p.models."m"].',
        ),
        (ShortfallReason.UNKNOWN, {"usd_per_day": 5}, 1, 503, "store_unavailable", 5, "The state store is unreachable"),
    ],
)
def test_a_refusal_names_its_limit_and_its_remedy(reason, limit, least, status, code, retry_after, message):
    error = over_limit("app", Shortfall(reason, 30, of_client(**limit)[0], Need(1, least, 9, 9)), ("p", "m"), 10)
    assert (error.status, error.code, error.retry_after) == (status, code, retry_after) and message in error.message
    assert error.message.endswith("reserves less.") == ("max_tokens" in message)
