"""The dashboard's forms, in headless Chromium at a phone's width."""

from pathlib import Path

from playwright.async_api import expect

from tests.browser import PHONE, fits_a_phone, row
from tests.provider import REVOKED

SECRET = "sk-added-0123456789abcdef"


async def type_and_go_on(page, *texts):
    for text in texts:
        await page.keyboard.type(text)
        await page.keyboard.press("Tab")


async def dialog_fits(page):
    box = await page.locator("dialog[open]").bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= PHONE["width"]


async def test_a_key_is_added_checked_and_removed_by_keyboard(serve_file, provider, visit):
    proxy = await serve_file("MOCK_API_KEY_OLD=old\n")
    before = Path("keys.env").read_text()
    page = await visit(proxy, expected_failures=["400"], viewport=PHONE)
    dialog, outcome = page.locator("#add-keys"), page.locator("#outcome")

    await page.get_by_role("button", name="Add keys").press("Enter")
    await type_and_go_on(page, "“curly”", "mock", "")
    await page.keyboard.press("Enter")
    await expect(dialog.get_by_role("alert")).to_contain_text("line 1: nothing that looks like a key")
    assert await dialog_fits(page)
    await dialog.get_by_label("Keys").fill(SECRET)
    await dialog.get_by_role("button", name="Add").press("Enter")
    await expect(outcome).to_contain_text("Added mock-")
    (label,) = (await proxy.keys()).keys() - {"mock-old"}
    await expect(row(page, label)).to_contain_text("keys.env line 4")
    assert SECRET not in await page.content() and await dialog.get_by_label("Keys").input_value() == ""

    provider.script = {SECRET: REVOKED}
    await page.get_by_role("button", name=f"Check {label}").press("Enter")
    await expect(outcome).to_contain_text(f"{label} is rejected")
    assert await fits_a_phone(page)

    await page.get_by_role("button", name=f"Remove {label}").press("Enter")
    await page.keyboard.press("Escape")
    assert SECRET in Path("keys.env").read_text()
    await page.keyboard.press("Enter")  # the focus has come back to the button
    await page.locator("#confirm-yes").press("Enter")
    await expect(row(page, label)).to_have_count(0)
    assert Path("keys.env").read_text() == before


async def test_a_client_is_made_changed_and_revoked_by_keyboard(serve, visit):
    proxy = await serve()
    page = await visit(proxy, viewport=PHONE)
    await expect(page.locator("#keyless")).to_be_visible()

    await page.get_by_role("button", name="New client").press("Enter")
    await type_and_go_on(page, "intern", "mock/*", "", "", "", "5")
    assert await dialog_fits(page)
    await page.keyboard.press("Enter")
    issued = page.locator("#issued")
    await expect(issued).to_contain_text("The key for intern")
    key = await issued.get_by_label("Client key").input_value()
    assert await dialog_fits(page) and (await proxy.chat(key=key)).status == 200
    await issued.get_by_role("button", name="Done").press("Enter")
    await expect(issued.get_by_label("Client key")).to_have_value("")
    await expect(row(page, "intern")).to_contain_text("4 of 5 requests/day left")

    await page.get_by_role("button", name="Change intern").press("Enter")
    await page.get_by_label("Requests a day").fill("1")
    await page.keyboard.press("Enter")
    await expect(page.locator("#outcome")).to_contain_text("Changed intern")
    assert (await proxy.chat(key=key)).status == 429 and await fits_a_phone(page)

    await page.get_by_role("button", name="Revoke intern").press("Enter")
    await page.locator("#confirm-yes").press("Enter")
    await expect(row(page, "intern")).to_have_count(0)
    assert (await proxy.chat(key=key)).status == 401


async def test_keys_are_found_and_paged_and_a_double_click_counts_once(serve, provider, visit):
    provider.script = {"k50": REVOKED}
    proxy = await serve(" ".join(f"k{number}" for number in range(10, 70)))
    await proxy.post("/admin/keys/mock-k50/check")
    page = await visit(proxy, viewport=PHONE)
    labels = page.locator("#keys h3")

    await expect(labels.first).to_have_text("mock-k50")
    await page.get_by_role("navigation", name="Pages of keys").get_by_role("button", name="Next").press("Enter")
    await expect(page.locator("#key-pages")).to_contain_text("26 to 50 of 60")
    await page.get_by_label("State", exact=True).select_option("attention")
    await expect(labels).to_have_text(["mock-k50"])
    await page.get_by_label("State", exact=True).select_option("")
    await page.get_by_label("Search keys").fill("K69")
    await expect(labels).to_have_text(["mock-k69"])

    await page.get_by_role("button", name="Pause mock-k69").dblclick(delay=200)
    await expect(row(page, "mock-k69").locator(".badge")).to_have_text("Paused")
    assert not [url for url in page.urls if url.endswith("/resume")]
