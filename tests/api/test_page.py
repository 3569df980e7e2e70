import os
import re
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from support.browser import CHROMIUM, page_at
from support.server import Server, user

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


def test_a_chat_by_keyboard_shows_up_as_a_model_and_a_waterfall(tmp_path):
    with Server(tmp_path) as server:
        model = server.scripted(MARKUP, " **done**")
        with page_at(server.url) as page:
            expect(page.get_by_text("None is loaded.")).to_be_visible()
            expect(page.get_by_label("Model", exact=False).last).to_have_value(f"{model}:latest")
            for key in ("Tab", "Tab", "Tab", *"<b>", "Enter"):
                page.keyboard.press(key)
            expect(page.locator("#conversation .assistant")).to_have_text(f"{MARKUP} **done**")
            expect(page.locator("#conversation .user")).to_have_text("<b>")
            expect(page.locator("#models h3")).to_have_text(f"{model}:latest")
            expect(page.locator("summary")).to_contain_text("3 out")
            assert page.locator("#conversation img, #conversation b").count() == 0
            for key in ("Tab", "Tab", "Tab", "Enter"):
                page.keyboard.press(key)
            for phase in ("load", "repack", "prefill", "decode"):
                expect(page.locator("details").get_by_text(phase, exact=True)).to_be_visible()

            def brightness(scheme):
                page.emulate_media(color_scheme=scheme)
                colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
                return int(colour[4:].split(",")[0])

            assert brightness("dark") < 50 < 200 < brightness("light")


def test_the_page_of_a_server_with_a_key_takes_it_as_a_password(tmp_path):
    with Server(tmp_path, WHERRY_API_KEY="sesame") as server:
        server.scripted("ahoy")
        with page_at(server.url, http_credentials={"username": "", "password": "sesame"}) as page:
            expect(page.locator("#model option")).to_have_count(1)
            page.get_by_label("Message").fill("Hello")
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#conversation .assistant")).to_have_text("ahoy")


def test_a_running_request_has_its_pages_on_the_board_until_it_is_stopped(tmp_path):
    with Server(tmp_path) as server:
        server.scripted("a ", loops=True, keys={"context_length": 1 << 20})
        with page_at(server.url, viewport={"width": 380, "height": 800}) as page:
            expect(page.locator("#model option")).to_have_count(1)
            page.get_by_label("Message").fill("Go on")
            page.get_by_role("button", name="Send").click()
            expect(page.locator("summary")).to_contain_text("under way")
            (trace,) = server.http.get("/api/traces").json()["traces"]
            expect(page.locator("#models .legend")).to_contain_text(trace["id"][:8])
            expect(page.locator("#models .until")).to_contain_text("5 min after its requests end")
            expect(page.locator("#figure-gap b")).to_contain_text("ms")
            for _ in range(25):
                server.refusal("/api/chat", 404, model="absent", messages=[user("?")])
            expect(page.locator("details")).to_have_count(21)
            # A poll may move all rows, so they are measured at one moment.
            rows = page.locator("details").evaluate_all(
                "rows => rows.map(row => [row.className, row.getBoundingClientRect().y])"
            )
            (top,) = (y for kind, y in rows if kind == "running")
            assert top == min(y for _, y in rows)
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_text("the client left")).to_be_visible()
            server.process.terminate()
            expect(page.get_by_role("status")).to_contain_text("does not answer")


def look(page, name):
    """With SCREENSHOTS set to a folder, the page is saved there at a desk's width and a phone's."""
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("scrollTo(0, 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


@pytest.mark.slow
def test_from_an_empty_server_to_shared_models_failures_and_a_hang(tmp_path, minilm_gguf):
    with Server(tmp_path) as server, page_at(server.url) as page:
        expect(page.locator("#welcome")).to_contain_text("wherry pull")
        expect(page.locator("#welcome")).to_be_visible()
        look(page, "empty")
        server.create(minilm_gguf, "embedder")
        expect(page.locator("#model-note")).to_contain_text("No stored model can chat")
        expect(page.locator("#welcome")).to_be_hidden()
        base = server.scripted("a ", "b ", "c", name="base", keys={"context_length": 256})
        long = server.create(base, "crew/" + "a-very-long-name-" * 4 + "x", system="Hi")
        expect(page.locator("#model option")).to_have_count(2)
        server.generate(base, "word " * 300, truncate=True, keep_alive="10m")
        server.generate(long, keep_alive=-1)
        server.refusal("/api/chat", 404, model="absent", messages=[user("?")])
        expect(page.locator("#models article")).to_have_count(1)
        expect(page.locator("#models .until")).to_contain_text(
            ["unloads in 10 min", "stays loaded"]
        )
        expect(page.locator("#models .fullness")).to_contain_text("Requests hold 0%")
        pages = server.loaded()["base"]["pages"]
        free = page.locator(".board i[style*=free]").count() / page.locator(".board i").count()
        assert 1 - free == pytest.approx(pages["cached"] / pages["total"], abs=0.01)
        rows = page.locator("summary")
        expect(rows.filter(has_text="absent")).to_contain_text(re.compile("404: .*not found"))
        expect(rows.filter(has_text="base")).to_contain_text("tokens of the prompt were cut")
        page.locator("#model").select_option(f"{long}:latest")
        for text in ("Hello", "word\n" * 300):
            expect(page.get_by_role("button", name="Send")).to_be_visible()
            page.get_by_label("Message").fill(text)
            page.get_by_role("button", name="Send").click()
        expect(page.locator("#conversation .error")).to_be_in_viewport(ratio=0.9)
        expect(page.get_by_label("Message")).to_have_value("word\n" * 300)
        assert page.locator("#conversation").bounding_box()["height"] >= 300
        rows.filter(has_text="base").click()
        look(page, "busy")

        process = psutil.Process(server.process.pid)
        process.suspend()
        try:
            expect(page.get_by_role("status")).to_contain_text("it has hung")
            look(page, "hung")
        finally:
            process.resume()
        server.generate(base, "more words " * 15)
        expect(page.get_by_role("status")).to_have_text("Live")
        # The line starts afresh, since nothing is known of the time between.
        expect(page.locator("#figure-prompt path")).to_have_attribute("d", re.compile("M.*M"))


def test_a_key_that_is_missing_wrong_or_changed_is_asked_for(tmp_path):
    def sign_in(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    with Server(tmp_path, WHERRY_API_KEY="sesame") as server:
        server.scripted("ahoy")
        with page_at(server.url, http_credentials={"username": "", "password": "rye"}) as page:
            expect(page.get_by_role("status")).to_contain_text("wants its API key")
            sign_in("barley")
            expect(page.get_by_role("status")).to_contain_text("does not accept")
            look(page, "key")
            sign_in("sesame")
            expect(page.locator("#model option")).to_have_count(1)
            server.__exit__()
            with Server(tmp_path, url=server.url, WHERRY_API_KEY="oats"):
                expect(page.get_by_role("status")).to_contain_text("does not accept")
                sign_in("oats")
                expect(page.get_by_role("status")).to_have_text("Live")
