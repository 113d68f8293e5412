"""The dashboard in headless Chromium, against the real proxy and the scripted provider."""

import asyncio
import json
import re

from playwright.async_api import expect

from tests.browser import figure, fits_a_phone, poll_now, row
from tests.harness import until
from tests.provider import REVOKED, after, completion, error, limited, reply

MARKUP = "<img/src=x/onerror=alert(1)><b>bold</b>"
THEIR_MARKUP = "<b>Halt</b>"  # a reason loses the words that its request holds
CANARY = "canary-0123456789abcdef"
OVERVIEW = "**/admin/overview?*"
PROMPT = "a prompt that nobody else may read"


async def test_only_the_admin_key_signs_in(serve, visit):
    clients = json.dumps({"app": {"key": "client-secret"}})
    many = " ".join(f"k{number}" for number in range(201))
    proxy = await serve(many, PROXY_API_KEY="proxy-secret", ROTATOR_ADMIN_KEY="admin-secret", ROTATOR_CLIENTS=clients)
    page = await visit(proxy, expected_failures=["401"])
    field, refusal = page.get_by_label("Admin key"), page.locator("#sign-in-error")
    await expect(field).to_be_focused()
    await expect(refusal).to_be_hidden()

    async def sign_in(key):
        await field.fill(key)
        await field.press("Enter")

    await sign_in("“quoted”")
    await expect(refusal).to_contain_text("a character that no key has")
    await sign_in("x" * 9000)
    await expect(refusal).to_contain_text("longer than any key")
    for wrong in ("wrong-secret", "client-secret", "proxy-secret"):
        async with page.expect_response(OVERVIEW) as answer:
            await sign_in(wrong)
        assert (await answer.value).status == 401
        await page.wait_for_function("() => sessionStorage.length === 0")
        await expect(refusal).to_contain_text("That is a client key" if "client" in wrong else "Send ROTATOR_ADMIN_KEY")
        await expect(page.locator("#dashboard")).to_be_hidden()

    async with page.expect_request(OVERVIEW) as sent:
        await sign_in("admin-secret")
    headers = (await sent.value).headers
    assert headers["x-api-key"] == "admin-secret" and "authorization" not in headers
    await expect(page.locator("#key-count")).to_have_text("201 keys")
    await page.reload()
    await expect(page.locator("#dashboard")).to_be_visible()
    assert not [url for url in page.urls if "secret" in url]

    await page.get_by_role("button", name="Sign out").click()
    await expect(field).to_be_visible()
    assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert "mock-k1" not in await page.content()


async def test_with_the_proxy_key_the_page_says_that_it_is_read_only(serve, visit):
    proxy = await serve(PROXY_API_KEY="proxy-secret")
    page = await visit(proxy, expected_failures=["401"])
    await page.get_by_label("Admin key").fill("proxy-secret")
    await page.keyboard.press("Enter")
    await expect(page.locator("#read-only")).to_contain_text("ROTATOR_ADMIN_KEY")
    for name in ("Pause mock-a", "Add keys", "New client"):
        button = page.get_by_role("button", name=name)
        await expect(button).to_be_disabled()
        await button.press("Enter")
        await expect(page.locator("#outcome")).to_contain_text("ROTATOR_ADMIN_KEY")
        await page.get_by_role("button", name="Dismiss").click()
    await expect(page.locator("dialog[open]")).to_have_count(0)


async def test_keys_show_their_state_and_can_be_switched(serve, provider, visit):
    allowance = {"remaining": "40", "limit": "50", "reset": "600s"}
    headers = {f"x-ratelimit-{name}-requests": value for name, value in allowance.items()}
    provider.script = {"a": [limited(600)], "b": REVOKED, "c": reply(completion({"content": "hi"}), headers=headers)}
    proxy = await serve("a b c", MOCK_RPD=100)
    assert (await proxy.chat()).status == 200
    assert provider.keys() == ["a", "b", "c"]
    page = await visit(proxy)
    a, b, c = (row(page, f"mock-{name}") for name in "abc")

    await expect(page.locator(".key .badge")).to_have_text(["Set aside", "Cooling", "Ready"])
    await expect(figure(page, "Keys ready")).to_have_text("1")
    await expect(a).to_contain_text(re.compile(r"Rate limited · next try in \d+m \d\ds"))
    await expect(b).to_contain_text(re.compile("Key rejected.*Incorrect API key provided"))
    await expect(c.locator(".quota")).to_contain_text(
        ["99 of 100 requests/day left · renews", "40 of 50 requests left · estimate"]
    )
    await expect(page.get_by_role("button", name="Sign out")).to_be_hidden()

    request = page.locator(".request")
    await expect(request.locator("summary")).to_contain_text("2 failed attempts: rate limited, key rejected")
    await request.locator("summary").click()
    await expect(request.locator("tbody tr")).to_contain_text(
        [re.compile(text) for text in (r"mock-a.*Rate limited \(429\)", "mock-b.*Key rejected", "mock-c.*Answered")]
    )

    # By keyboard, and the second Enter lands only if the refresh left the focus alone.
    await page.get_by_role("button", name="Pause mock-c").press("Enter")
    await expect(c.locator(".badge")).to_have_text("Paused")
    assert (await proxy.chat()).status == 429
    await page.keyboard.press("Enter")
    await expect(c.locator(".badge")).to_have_text("Ready")
    assert (await proxy.chat()).headers["x-rotator-key"] == "mock-c"

    # A click that spans a poll still counts.
    await page.get_by_role("button", name="Reset mock-a").hover()
    await page.mouse.down()
    async with page.expect_request_finished():
        await poll_now(page)
    await page.mouse.up()
    await expect(a.locator(".badge")).to_have_text("Ready")
    assert {(await proxy.chat()).headers["x-rotator-key"] for _ in range(2)} == {"mock-a", "mock-c"}

    # The opened row has outlasted those refreshes, and the list moves on once it is closed.
    await expect(request.locator("table")).to_be_visible()
    await expect(page.locator("#requests-held")).to_be_visible()
    await request.locator("summary").click()
    await poll_now(page)
    await expect(request.locator(".badge")).to_have_text(["200", "200", "200", "429", "200"])
    await page.get_by_label("Only failed").check()
    await expect(request.locator(".why")).to_contain_text(["No key was free in time", "2 failed attempts"])

    # With no answers coming, only the page's own clock can move the countdown.
    await page.route(OVERVIEW, lambda route: route.fulfill(body="a gateway's own page"))
    await poll_now(page)
    await expect(page.locator("#trouble")).to_contain_text("The proxy is unreachable")
    await expect(b.get_by_role("timer")).not_to_have_text(await b.get_by_role("timer").inner_text())


async def test_traffic_shows_as_text_and_without_secrets(serve, provider, visit):
    proxy = await serve("", MOCK_API_KEY=CANARY, OPENAI_API_KEY="a", OPENAI_API_BASE=provider.url, OPENAI_CONCURRENCY=1)
    messages, long_name = [{"role": "user", "content": PROMPT}], f"mock/{MARKUP}{'x' * 100}"
    usage = {"prompt_tokens": 2_000_000, "completion_tokens": 500, "total_tokens": 2_000_500}
    held = asyncio.Event()
    provider.script = {
        CANARY: [None, error(429, f"{THEIR_MARKUP} Slow down, {CANARY}", {"retry-after": "600"})],
        "a": [reply(completion({"content": PROMPT}, usage=usage)), None, after(held)],
    }
    models = ["openai/gpt-4o-mini", long_name, long_name]
    assert [(await proxy.chat(model, messages=messages)).status for model in models] == [200, 200, 429]
    for _ in range(3):
        assert (await proxy.embed(PROMPT, "openai/text-embedding-3-small")).status == 200
    calls = asyncio.gather(*(proxy.chat("openai/gpt-4o-mini") for _ in range(3)))
    await until(lambda: proxy.client.operations.waiting == 2)
    page = await visit(proxy)

    for name, value in {"Waiting callers": 2, "Calls in flight": 1, "calls saved": 2, "Cache hits": 2}.items():
        await expect(figure(page, name)).to_have_text(str(value))
    await expect(page.locator("figcaption")).to_contain_text(["Requests6 in", "Errors1 · 16.7%", "Latencyp50"])
    marks = page.locator(".bars, .line")
    assert await marks.evaluate_all("paths => paths.map(path => path.getAttribute('d')[0])") == ["M"] * 4

    by_model, by_client = page.get_by_label("Usage by model"), page.get_by_label("Usage by client")
    priced = by_model.locator("tr", has_text="gpt-4o-mini").locator("td")
    await expect(priced).to_have_text(["1", "0", "2M", "500", "$0.30"])
    await expect(by_model.locator("tr", has_text=MARKUP).locator("td")).to_have_text(["2", "1", "7", "3", "unknown"])
    await expect(by_client.locator("tr", has_text="default").locator("td")).to_have_text(
        ["6", "1", "2M", "503", "$0.30+"]
    )
    held.set()
    await calls
    async with page.expect_response("**/admin/usage?days=7*"):
        await page.get_by_label("Period").select_option("7")
    await expect(priced.first).to_have_text("4")

    await expect(page.locator(".held > p")).to_contain_text(MARKUP)
    await expect(page.locator(".held")).to_contain_text(f"{THEIR_MARKUP} Slow down, [redacted]")
    await page.locator(".request summary", has_text="429").filter(has_text=MARKUP).click()
    await expect(page.locator(".request[open] table")).to_contain_text(MARKUP)
    assert await page.locator("main img, main b").count() == 0
    source = await page.content()
    assert CANARY not in source and PROMPT not in source
    assert await fits_a_phone(page)


async def test_with_no_keys_behind_a_prefix_in_the_dark_and_offline(serve, redis, visit):
    proxy = await serve("", MOCK_API_BASE="", REDIS_URL=redis.url)
    page = await visit(proxy, prefix="/behind/a/gateway/", expected_failures=["ERR_INTERNET_DISCONNECTED"])
    begin = page.locator("#begin")
    await expect(begin).to_be_visible()
    for text in ("GEMINI_API_KEY=...", "keys.env"):
        await expect(begin).to_contain_text(text)
    await page.get_by_label("Snippet for").select_option("curl: embeddings, with no provider key")
    await expect(page.locator("#snippet")).to_contain_text(f"curl {page.url}v1/embeddings")
    await expect(page.locator("#store")).to_contain_text("Redis")
    await expect(page.locator("#degraded")).to_be_hidden()
    assert await fits_a_phone(page)

    async def brightness(colour):
        value = await page.evaluate("name => getComputedStyle(document.body)[name]", colour)
        return sum(map(int, re.findall(r"\d+", value))) / 3

    assert await brightness("color") < 64 < 192 < await brightness("backgroundColor")
    await page.emulate_media(color_scheme="dark")
    assert await brightness("backgroundColor") < 64 < 192 < await brightness("color")

    await page.route(OVERVIEW, lambda route: route.abort("internetdisconnected"), times=1)
    await poll_now(page)
    await expect(page.locator("#trouble")).to_contain_text("The proxy is unreachable. These figures are from")
    redis.stop()
    await expect(page.locator("#degraded")).to_be_visible()  # by the page's own next poll
    await expect(page.locator("#usage")).to_contain_text("cannot be read until the store is back")
    await expect(page.locator("#connection")).to_have_text("Degraded")
    await expect(page.locator("#trouble")).to_be_hidden()
