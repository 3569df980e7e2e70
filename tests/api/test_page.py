import pytest
from playwright.sync_api import expect

from support.browser import CHROMIUM, page_at
from support.server import Server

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
            for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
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
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
            page.get_by_role("button", name="Stop").click()
            expect(page.locator("summary")).to_contain_text("the client left")
            server.process.terminate()
            expect(page.get_by_role("status")).to_contain_text("does not answer")
