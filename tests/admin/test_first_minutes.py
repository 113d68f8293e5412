"""From an empty page to an answer, in headless Chromium: by keyboard, at a phone's width."""

import asyncio
import re
from pathlib import Path

from playwright.async_api import expect

from rotator.config.load import user_folder
from tests.admin.test_forms import dialog_fits, type_and_go_on
from tests.browser import PHONE, figure, fits_a_phone, poll_now, row
from tests.harness import TEXT
from tests.provider import REVOKED, chunk, stream

GROQS, CEREBRASS = "gsk_" + "aB3" * 12, "csk-" + "cD4" * 12
MARKUP = "<img src=x onerror=alert(1)> **bold**"


def accepting(*keys):
    async def step(call):
        return None if call.key in keys else await REVOKED(call)

    return step


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).press("Enter")


async def test_a_server_is_added_asked_and_given_an_alias(serve, provider, visit, capsys):
    proxy = await serve("", MOCK_API_BASE="", ROTATOR_STATE_DIR="")
    page = await visit(proxy, viewport=PHONE)
    await press(page, "Add your server")
    await type_and_go_on(page, provider.root)
    await page.keyboard.type("box")
    assert await dialog_fits(page)
    await page.keyboard.press("Enter")
    await expect(page.locator("#checks")).to_contain_text("The server is up")
    await expect(page.locator("#begin")).to_be_hidden()
    await expect(page.locator("#base-url")).to_have_text(proxy.url)
    await expect(row(page, "auto")).to_contain_text("Now box/m")

    go_on = asyncio.Event()
    provider.script = {
        "*": [stream(chunk({"content": MARKUP}), go_on, chunk({"content": "!"}, "stop"), "data: [DONE]\n\n")]
    }
    await press(page, "Send")
    await expect(page.locator("#answer")).to_have_text(MARKUP)
    go_on.set()
    await expect(page.locator("#answer-facts")).to_contain_text(
        re.compile(r"box/m · key box\S* · 1 attempt · \d+ tokens · ")
    )
    assert await page.locator("#answer *").count() == 0

    await press(page, "New alias")
    await type_and_go_on(page, "fast")
    for target in ("box/m", "box/n"):
        await page.keyboard.type(target)
        await page.keyboard.press("Enter")
    await press(page, "Up box/n")
    await expect(page.get_by_role("button", name="Up box/n")).to_be_focused()
    assert await dialog_fits(page)
    await press(page, "Save")
    await expect(row(page, "fast")).to_contain_text("Now box/n")
    assert 'fast = ["box/n", "box/m"]' in (user_folder() / "rotator.toml").read_text()
    await expect(page.locator("#left")).to_contain_text("box/m")
    assert await fits_a_phone(page)

    for sdk in ("openai", "anthropic", "google-genai"):
        await page.get_by_label("Snippet for").select_option(f"Python: {sdk}")
        await asyncio.to_thread(exec, await page.locator("#snippet").inner_text(), {})
        assert TEXT in capsys.readouterr().out


async def test_a_pile_of_keys_is_sorted_by_form_and_checked(serve_file, provider, visit, monkeypatch):
    for name in ("GROQ", "CEREBRAS"):
        monkeypatch.setenv(f"{name}_API_BASE", provider.url)
    working = [f"{GROQS}{number}" for number in range(59)]
    provider.script = {"*": accepting(*working, CEREBRASS, "m")}
    proxy = await serve_file("MOCK_API_KEY=m\n")
    page = await visit(proxy, viewport=PHONE)
    await press(page, "Add keys")
    await page.keyboard.insert_text(GROQS)
    await expect(page.locator("#add-keys").get_by_label("Provider")).to_have_value("groq")
    await expect(page.locator("#keys-hint")).to_contain_text(f"are sent to {provider.root.removeprefix('http://')}")
    await page.keyboard.insert_text("\n" + "\n".join([*working, CEREBRASS]))
    await expect(page.locator("#keys-hint")).to_contain_text("keys of groq, cerebras")
    await press(page, "Add")
    await expect(page.locator("#checks")).to_contain_text("Checked 61 keys. rejected: 1 · works: 60")
    await expect(figure(page, "Need attention")).to_have_text("1")
    assert Path("keys.env").read_text().count("CEREBRAS_API_KEY") == 1

    provider.script = {"*": accepting(GROQS, *working, CEREBRASS, "m")}
    await press(page, "Check all")
    await expect(page.locator("#checks")).to_have_text("Checked 62 keys. works: 62")
    await expect(figure(page, "Need attention")).to_have_text("0")
    assert await fits_a_phone(page)

    await press(page, "Add keys")
    await page.keyboard.insert_text("a-key-of-no-known-form")
    await page.locator("#add-keys").get_by_label("Provider").fill(" ")
    await press(page, "Add")
    await expect(page.get_by_text("Skipped 1 line whose provider could not be told.")).to_be_visible()


async def test_by_touch_figures_are_exact_and_an_absent_store_is_marked(serve, redis, visit):
    proxy = await serve(REDIS_URL=redis.url, ROTATOR_PROVIDERS='{"mock": {"price": {"input": 100, "output": 100}}}')
    key = (await proxy.post("/admin/clients", {"name": "intern", "usd_per_day": 0.005})).json["key"]
    assert (await proxy.chat(key=key, max_tokens=5)).status == 200
    page = await visit(proxy, viewport=PHONE, has_touch=True, is_mobile=True)
    await expect(row(page, "intern")).to_contain_text("$0.004 of $0.005 a day left · renews")
    summary = page.locator("#requests summary")
    await expect(summary.get_by_text("intern")).to_be_visible()
    for _ in ("open", "close"):
        await summary.tap()
    await proxy.chat()
    await poll_now(page)
    await expect(summary).to_have_count(2)

    redis.stop()
    await poll_now(page)
    await expect(page.locator("#clients-stale")).to_be_visible()
    await expect(page.locator("#connection")).to_have_text("Degraded")


async def test_on_a_space_a_client_becomes_a_secret_to_paste(serve, visit, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    proxy = await serve()
    page = await visit(proxy, viewport=PHONE)
    await expect(page.locator("#forgets")).to_be_visible()
    await press(page, "New client")
    await page.keyboard.type("intern")
    await page.keyboard.press("Enter")
    await expect(page.locator("#secret-list code")).to_contain_text(
        ["ROTATOR_CLIENTS__INTERN", '{"key":', "rotator-ck-"]
    )
    assert await dialog_fits(page) and (await proxy.get("/admin/clients")).json["total"] == 0
    await press(page, "Done")
    await expect(page.locator("#secret-list")).to_be_empty()
