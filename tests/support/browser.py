"""The system's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ("background-networking", "component-update", "sync", "quic", "gpu")


@contextmanager
def page_at(url, **settings):
    """It fails if the page has an error, or asks anything of another server."""
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in _QUIET]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page, faults = browser.new_page(**settings), []
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda message: "Security" in message.text and faults.append(message.text)
        )
        page.on("request", lambda asked: asked.url.startswith(url) or faults.append(asked.url))
        page.goto(f"{url}/ui")
        yield page
        browser.close()
    assert not faults
