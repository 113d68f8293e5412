"""The dashboard's charts, usage and requests, in Chromium."""

import csv
import time

from playwright.async_api import expect

from rotator.model.record import AttemptRecord, Record
from rotator.model.usage import Usage
from tests.browser import fits_a_phone, poll_now
from tests.harness import until
from tests.provider import OPENING, REVOKED, chunk, error, stream
from tests.store.support import health_becomes

MARKUP = "<img src=x onerror=alert(1)>"


def served(proxy, id="", days_ago=0, target="p/m", key="p-1", **fields):
    provider, model = target.split("/")
    used = {"cost": None} | {name: fields[name] for name in ("usage", "cost", "estimated") if name in fields}
    attempts = [AttemptRecord("chat/completions", provider, key, model, 0, "ok", 200, **used)]
    ended = time.time() - days_ago * 86400
    record = Record(id, "chat/completions", model=target, target=target, status=200, ended=ended, **fields | used)
    record.attempts = attempts
    attempts[0].ended, attempts[0].client = ended, record.identity or record.caller
    proxy.services.observers.call_ended(attempts[0])
    proxy.services.observers.request_ended(record)


async def test_a_request_says_why_it_failed_and_can_be_found_among_many(serve, provider, visit):
    quota = {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}
    too_hot = error(400, f"temperature must be at most 2 {MARKUP}", type="invalid_request_error", param="temperature")
    provider.script = {"a": REVOKED, "b": [None, too_hot, stream(OPENING, chunk("Hello"), 0.02, quota)]}
    proxy = await serve()
    for fields in ({}, {"temperature": 3}, {"stream": True}):
        await proxy.chat(**fields)
    for number in range(30):
        served(proxy, f"r{number}")
    page = await visit(proxy)
    rows = page.locator(".request")
    await expect(rows).to_have_count(25)

    await page.get_by_role("button", name="Older").press("Enter")
    await expect(rows.locator(".badge")).to_have_text(["200"] * 5 + ["Broke", "400", "200"])
    await page.get_by_label("Only failed, retried or delayed").check()
    causes = [
        "out of credit · You exceeded your current quota",
        f"at most 2 {MARKUP}",
        "1 failed attempt: key rejected",
    ]
    await expect(rows.locator(".why")).to_contain_text(causes)
    await page.get_by_label("Search requests").fill("Incorrect MOCK-A")
    await expect(rows).to_have_count(1)
    await rows.locator("summary").press("Enter")
    attempts = ["Key rejected (401)invalid_api_key Incorrect API key provided", "Answered (200)"]
    await expect(rows.locator("tbody tr")).to_contain_text(attempts)
    await expect(rows).to_contain_text("7 tokens in, 3 out · price unknown")
    await poll_now(page)
    await expect(page.locator("#requests-held")).to_be_visible()
    assert await fits_a_phone(page)


async def test_usage_marks_what_is_unknown_or_estimated_and_tells_an_outage_from_nothing(serve, redis, visit):
    proxy = await serve(REDIS_URL=redis.url)
    served(proxy, days_ago=3, target="p/dear", usage=Usage(123_456_789, 5), cost=9876.5)
    served(proxy, days_ago=2, target="p/guessed", usage=Usage(58, 7), cost=0.5, estimated=True)
    served(proxy, days_ago=2, target="p/unpriced", error="stream_interrupted")
    page = await visit(proxy)
    await expect(page.locator("#usage")).to_have_text("Nothing was used in this period.")

    await page.get_by_label("Period").select_option("7")
    figures = ["p/dear 1 0 123M 5 $9,876.50", "p/guessed 1 0 ≈58 ≈7 ≈$0.50", "p/unpriced 1 1 0 0 unknown"]
    by_model = page.get_by_label("Usage by model")
    await expect(by_model.locator("tbody tr")).to_have_text(figures, use_inner_text=True)
    await expect(by_model.get_by_text("123M").first).to_have_attribute("title", "123,456,789")
    await expect(page.locator("#usage-charts figcaption")).to_contain_text(["3 · 33.3% errors", "≈123M", "$9,877.00+"])
    assert await fits_a_phone(page)
    async with page.expect_download() as saving:
        await page.get_by_role("button", name="Download CSV").click()
    lines = (await (await saving.value).path()).read_text().splitlines()
    assert [row["cost"] for row in csv.DictReader(lines)] == ["9876.500000000", "0.500000000", ""]

    redis.stop()
    await until(lambda: proxy.services.store.degraded)
    await poll_now(page)
    await expect(page.locator("#usage-incomplete")).to_be_visible()
    await expect(page.locator("#requests")).to_contain_text("cannot be read until the store is back")
    redis.start()
    await health_becomes(proxy, "ok")
    served(proxy, days_ago=5, target="p/later")
    await poll_now(page)
    await expect(by_model).to_contain_text("p/later", timeout=10_000)
    await expect(page.locator("#usage-incomplete")).to_be_hidden()
