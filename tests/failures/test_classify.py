import json
from datetime import UTC, datetime

import pytest

from rotator.failures.classify import Failure, classify
from rotator.failures.rules import Certainty
from tests.failures.refusals import SAMPLES, anthropic, google, openai, quota, relayed
from tests.provider import reply

NOW = datetime(2031, 1, 1, 18, tzinfo=UTC).timestamp()  # 10:00 on the Pacific coast
HOUR = 3600


def verdict(status, body, headers=None, now=NOW, **options):
    return classify(
        Failure(status, (body if isinstance(body, str) else json.dumps(body)).encode(), headers), now, **options
    )


def test_every_refusal_is_understood():
    assert [(verdict(status, body).kind, status, body) for _, status, body in SAMPLES] == SAMPLES


@pytest.mark.parametrize("name", ["mock", "anthropic"], ids=["direct", "litellm"])
async def test_both_transports_give_the_same_verdict_for_one_request(serve, provider, name):
    proxy = await serve("a", ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEY_A="a", ROTATOR_MAX_WAIT=0)
    for number, (meaning, status, body) in enumerate(SAMPLES):
        provider.script = {"a": [reply(body, status)]}
        provider.calls.clear()
        await proxy.chat(f"{name}/m{number}", stream=number % 2 == 0)
        attempts = (await proxy.get("/admin/requests?limit=1")).json["requests"][0]["attempts"]
        assert (attempts[0]["outcome"], len(provider.calls)) == (meaning, len(attempts)), body
        proxy.client.operations.switch(f"{name}-a", "reset")


@pytest.mark.parametrize(
    ("headers", "body", "wait"),
    [
        ({"Retry-After": "7"}, "", 7),
        ({"Retry-After": "0.5"}, "", 0.5),
        ({"Retry-After": "9", "retry-after-ms": "8500"}, "", 8.5),
        ({"Retry-After": "Wed, 01 Jan 2031 18:01:00 GMT"}, "", 60),
        ({"Retry-After": "Wed, 01 Jan 2031 17:01:00 GMT", "Date": "Wed, 01 Jan 2031 17:00:30 GMT"}, "", 30),
        ({"Retry-After": "soon"}, "", None),
        ({"Retry-After": "-5"}, "", None),
        ({"Retry-After": "9" * 400}, "", 32 * 24 * HOUR),
        ({}, openai("Please try again in 18.642s. Visit us."), 18.642),
        ({}, openai("Please try again in 20ms."), 0.02),
        ({}, openai("Try again in 1h9m38.016s."), 4178.016),
        ({}, openai("Please retry after 9 seconds."), 9),
        ({}, openai("Please retry in 16.5s."), 16.5),
        ({}, openai("Exceeded token rate limit. Please retry after 86400 seconds."), 60),
        ({}, quota("Minute", delay="52s"), 52),
        ({"x-ratelimit-reset": "4"}, "", 4),
        ({"x-ratelimit-reset-tokens-minute": "11.5", "x-ratelimit-remaining-tokens-minute": "0"}, "", 11.5),
        ({"x-ratelimit-reset-requests": "6m0s", "x-ratelimit-remaining-requests": "90"}, "", None),
        ({"anthropic-ratelimit-tokens-reset": "2031-01-01T18:00:17Z"}, "", 17),
        ({}, relayed(429, "Limited", headers={"X-RateLimit-Reset": str(int(NOW + 40) * 1000)}), 40),
        ({}, relayed(403, "Key limit exceeded", resets_at="2031-01-02T00:00:00Z"), 6 * HOUR),
        ({}, anthropic("x", "You will regain access on 2031-01-02 at 00:00 UTC."), 6 * HOUR),
    ],
)
def test_every_spelling_of_a_wait(headers, body, wait):
    assert verdict(429, body, headers).wait == pytest.approx(wait)


@pytest.mark.parametrize(
    ("body", "wait"),
    [
        (quota("Day", delay="31s"), 14 * HOUR),
        (quota("Day", delay="21600s"), 14 * HOUR),
        (openai("Limit on tokens per day (TPD). Try again in 38s."), 38),
        (openai("Tokens per day limit exceeded. Try again in 38s."), 6 * HOUR),
        (openai("Limited to 1000 API calls / month."), (30 * 24 + 6) * HOUR),
    ],
)
def test_a_quota_rests_until_its_reset_unless_it_refills_steadily(body, wait):
    assert verdict(429, body).wait == wait


def test_a_day_that_changes_the_clocks_is_an_hour_shorter():
    spring = datetime(2031, 3, 9, 8, tzinfo=UTC).timestamp()
    assert verdict(429, quota("Day"), now=spring).wait == 23 * HOUR


def test_a_phrase_that_is_only_quoted_from_the_request_blames_no_key():
    echoed = openai("Invalid value: 'credit balance is too low'")
    assert verdict(400, echoed).kind == "no_credit"
    assert verdict(400, echoed, sent=lambda: b'{"role":"Credit balance is too low"}').kind == "caller_error"


def test_keys_and_account_ids_are_redacted():
    said = "Key s3cret-value of org-a1b2c3d4e5f6g7h8i9 failed at /v1?key=other-value (sk-ab***cdef)"
    message = verdict(400, openai(said), secrets=("s3cret-value",)).message
    assert message == "Key [redacted] of [redacted] failed at /v1?key=[redacted] ([redacted])"


@pytest.mark.parametrize("typed", ["\u212aey limit exceeded", "KEY  LIMIT\nexceeded", "\uff2bey limit exceeded"])
def test_no_spelling_lets_a_callers_words_rest_a_key_or_set_a_wait(typed):
    sent = json.dumps({"role": f"{typed}, try again in 30 days"}, ensure_ascii=False).encode()
    for said in (typed, "Key limit exceeded"):
        judged = verdict(400, openai(f"Bad: {said}, try again in 30 days"), sent=lambda: sent)
        assert (judged.kind, judged.wait) == ("caller_error", None)


def test_words_that_a_huge_request_could_hide_are_only_a_guess():
    judged = verdict(400, openai("Bad: key limit exceeded"), sent=lambda: b"x" * 10**6)
    assert judged.certainty is Certainty.GUESS


@pytest.mark.parametrize(
    ("body", "headers", "kind", "wait"),
    [
        (openai("Limit: 20 requests per minute and 1000 per day"), {"Retry-After": "2"}, "rate_limit", 2),
        (openai("Quota exceeded. See /error-code#token-limit", "insufficient_quota"), {}, "rate_limit", None),
        (openai("余额不足或无可用资源包,请充值。", "1113"), {}, "no_credit", None),
        ({"error": "you have reached your weekly usage limit"}, {}, "daily_quota", 6 * HOUR),
    ],
)
def test_a_429_is_read_for_the_window_that_it_means(body, headers, kind, wait):
    judged = verdict(429, body, headers)
    assert (judged.kind, judged.wait) == (kind, wait)


@pytest.mark.parametrize(
    ("body", "unit", "room"),
    [
        (openai("Limit on tokens per day (TPD): Limit 100000, Used 60000, Requested 50000."), "tokens", 40_000),
        (openai("Limit on requests per day (RPD): Limit 200, Used 200, Requested 1."), "requests", None),
        (google("No", "RESOURCE_EXHAUSTED", {"quotaId": "InputTokensPerModelPerMinute"}), "tokens", None),
        (openai("Slow down"), None, None),
    ],
)
def test_a_limit_says_what_it_counts_and_what_is_left(body, unit, room):
    judged = verdict(429, body)
    assert (judged.unit, judged.room) == (unit, room)


def test_lists_in_the_fields_that_are_passed_on_are_kept_without_the_key():
    secret = "sk-0123456789abcdef0123"
    error = {"code": "content_filter", "innererror": {"blocklists": [{"id": secret, "filtered": True}]}}
    extra = verdict(400, {"error": error}, secrets=(secret,)).extra
    assert extra == {"innererror": {"blocklists": [{"id": "[redacted]", "filtered": True}]}}
