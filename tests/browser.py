"""The dashboard in headless Chromium."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"width": 360, "height": 740}

expect.set_options(timeout=20_000)


class Browser:
    """Whatever a test does, its pages must stay on their origin and log no error: `problems` stays empty."""

    async def start(self, stack, home):
        # The headless shell opens a page with a quarter of the full browser's work.
        if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
        playwright = await stack.enter_async_context(async_playwright())
        self._chromium = await playwright.chromium.launch(executable_path=chromium, args=FLAGS, env={"HOME": str(home)})
        stack.push_async_callback(self._chromium.close)
        self.problems = []
        return self

    async def visit(self, proxy, prefix="/", expected_failures=(), **options):
        page = await self._chromium.new_page(**options)
        page.urls = []

        def on_request(request):
            page.urls.append(request.url)
            if not request.url.removeprefix("blob:").startswith(proxy.root + prefix):
                self.problems.append(request.url)

        def on_console(message):
            if message.type in ("error", "warning") and not any(text in message.text for text in expected_failures):
                self.problems.append(message.text)

        async def strip_prefix(route):
            await route.continue_(url=route.request.url.replace(prefix, "/", 1))

        page.on("request", on_request)
        page.on("console", on_console)
        page.on("pageerror", lambda error: self.problems.append(error))
        if prefix != "/":
            await page.route(f"{proxy.root}{prefix}**", strip_prefix)
        await page.goto(proxy.root + prefix)
        return page


async def poll_now(page):
    """Coming back to the tab polls at once, which saves waiting for the timer."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def fits_a_phone(page):
    await page.set_viewport_size(PHONE)
    return await page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


def row(page, name):
    """Of a key or a client."""
    return page.locator(".rows > li", has=page.get_by_role("heading", name=name, exact=True))


def figure(page, name):
    return page.locator("#summary > div", has_text=name).locator(".figure")
