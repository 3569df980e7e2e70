import base64
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest
from PIL import Image
from playwright.sync_api import expect

import wherry
from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.placement import LoadOptions, place
from wherry.errors import RequestError
from wherry.models.vision.tower import BILINEAR, Layout
from wherry.runner.decoding import checked_size, views
from wherry.runner.model_files import ModelFiles
from wherry.runner.model_spec import ModelSpec
from wherry.runner.tower_runner import TowerRunner

from support.browser import CHROMIUM, page_at
from support.clients import anthropic_client, openai_client
from support.server import Server, user, wait_until
from support.stepping import engine_config
from support.towers import GREEDY, picture, saved, seeing_checkpoint

FIRST, SECOND = saved(picture(90, 61)), saved(picture(90, 61, 1))
SALT = {"cache_salt": "own"}


def encoded(data):
    return base64.b64encode(data).decode()


def created(server, folder, name="seeing"):
    (folder / "Modelfile").write_text("FROM .\nPARAMETER temperature 0\nPARAMETER num_predict 4")
    done = server.cli("create", name, cwd=folder)
    assert not done.returncode and b"warning" not in done.stderr, done.stderr
    return name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    seeing_checkpoint(folder := tmp_path_factory.mktemp("seeing"), "qwen3-vl")
    return folder


@pytest.fixture(scope="module")
def model(server, folder):
    return created(server, folder)


def ask(server, model, text, *pictures, **body):
    """Gives the reply, and the names of its phases."""
    messages = [user(text) | {"images": list(map(encoded, pictures))}]
    body |= {"model": model, "messages": messages, "stream": False, "logprobs": True}
    # The other clients send this key, and a key has a cache of its own.
    response = server.http.post("/api/chat", json=body, headers={"x-api-key": "unused"})
    assert response.status_code == 200, response.text
    trace = server.http.get(f"/api/traces/{response.headers['X-Request-Id']}").json()
    return response.json(), [phase["name"] for phase in trace["phases"]]


def test_every_dialect_gives_the_same_prompt(server, model):
    wanted, _ = ask(server, model, "a[img]b[img]c", FIRST, SECOND, **SALT)
    count = wanted["prompt_eval_count"]
    urls = [f"data:image/png;base64,{encoded(data)}" for data in (FIRST, SECOND)]

    def parts(kind, first, second):
        a, b, c = ({"type": kind, "text": text} for text in "abc")
        return [user([a, first, b, second, c])]

    # A prompt that is cached up to its last token is the same one, pictures and all.
    theirs = ollama.Client(server.url).generate(model, "a[img-1]b[img-0]c", images=[SECOND, FIRST])
    assert (theirs.prompt_eval_count, theirs.response) == (count, wanted["message"]["content"])
    client = openai_client(server.url)
    chat = parts("text", *({"type": "image_url", "image_url": {"url": url}} for url in urls))
    usage = client.chat.completions.create(model=model, messages=chat, extra_body=SALT).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (count, count - 1)
    items = parts("input_text", *({"type": "input_image", "image_url": url} for url in urls))
    usage = client.responses.create(model=model, input=items, extra_body=SALT).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (count, count - 1)
    sources = (
        {"type": "base64", "media_type": "image/png", "data": encoded(d)} for d in (FIRST, SECOND)
    )
    blocks = parts("text", *({"type": "image", "source": source} for source in sources))
    messages = anthropic_client(server.url).messages
    usage = messages.create(model=model, messages=blocks, max_tokens=1, extra_body=SALT).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count - 1)
    assert messages.count_tokens(model=model, messages=blocks).input_tokens == count


def test_a_tools_picture_is_seen_and_its_address_is_not_fetched(server, model):
    def count(source):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "image", "source": source}],
        }
        messages = [user("Look."), {"role": "assistant", "content": [call]}, user([result])]
        return server.ok("/v1/messages", model=model, messages=messages, max_tokens=1)

    small, large = (count({"data": encoded(saved(picture(n, n)))}) for n in (24, 64))
    tokens = [sum(reply["usage"].values()) for reply in (small, large)]
    assert tokens[1] - tokens[0] == 8 * 8 - 3 * 3 and "warnings" not in large
    assert "cannot read (image)" in count({"url": f"{server.url}/a.png"})["warnings"][0]


def test_the_cache_knows_a_picture_by_its_content(server, model):
    one, other = (saved(picture(64, 64, seed)) for seed in (10, 11))
    first, phases = ask(server, model, "Who?", one)
    assert "tower" in phases and server.loaded()[model]["tower_layers"] >= 4
    again, phases = ask(server, model, "Why?", one)
    assert "tower" not in phases and again["prompt_eval_cached_count"] >= 64
    moved, phases = ask(server, model, "After this: [img]", one)
    assert "tower" not in phases and moved["prompt_eval_cached_count"] < 10
    second, phases = ask(server, model, "Who?", other)
    assert "tower" in phases and second["prompt_eval_cached_count"] < 10
    assert second["logprobs"] != first["logprobs"]


def test_a_picture_comes_back_from_the_disk_without_its_tower(tmp_path, folder):
    with Server(tmp_path, WHERRY_DISK_CACHE="1GB") as server:
        model, text = created(server, folder), f"[img]{tmp_path.name} is a question of some length."
        first, _ = ask(server, model, text, FIRST, keep_alive=0)
        wait_until(lambda: not server.loaded())
        again, phases = ask(server, model, text, FIRST)
        assert "tower" not in phases and again["logprobs"] == first["logprobs"]
        assert "tower" in ask(server, model, text, SECOND)[1]


def test_a_saved_conversation_keeps_its_picture(server, model):
    earlier = [
        user("Look.") | {"images": [encoded(FIRST)]},
        {"role": "assistant", "content": "Oh."},
    ]
    saved_model = server.create(model, messages=earlier)
    wanted = server.chat(model, [*earlier, user("So?")], logprobs=True)["logprobs"]
    assert server.chat(saved_model, [user("So?")], logprobs=True)["logprobs"] == wanted
    assert "MESSAGE" not in server.ok("/api/show", model=saved_model)["modelfile"]


def test_a_cut_takes_a_picture_whole_or_leaves_it(server, model):
    pictures = [saved(picture(64, 64, seed)) for seed in range(3)]
    whole = ask(server, model, "?", *pictures)[0]["prompt_eval_count"]
    reply, _ = ask(server, model, "?", *pictures, truncate=True, options={"num_ctx": whole - 5})
    assert reply["prompt_eval_count"] in range(2 * 66, 2 * 66 + 20) and reply["warnings"]


@pytest.mark.parametrize(
    ("images", "clue"),
    [
        ([encoded(FIRST[:200])], "broken"),
        ([encoded(saved(picture(300, 200), "JPEG")[:1500])], "broken"),
        ([encoded(saved(picture(9, 9), "TIFF"))], "not PNG, JPEG"),
        ([encoded(saved(Image.new("1", (9000, 9000))))], "80,000,000 pixels"),
        ([encoded(FIRST)] * 101, "100 is the most"),
        (["https://pictures.invalid/a.png"], "fetches no"),
        (["/etc/hostname.png"], "base64"),
        ([""], "not PNG"),
    ],
)
def test_a_bad_picture_is_refused(server, model, images, clue):
    assert clue in server.refusal("/api/generate", model=model, prompt="?", images=images)


def pixels(data):
    return next(views(data, Layout([checked_size(data)], []), BILINEAR)).astype(int)


def test_pictures_as_phones_and_screenshots_save_them():
    upright, exif = picture(60, 40), Image.Exif()
    exif[0x112], grey = 6, upright.convert("L")
    clear, on_white = upright.convert("RGBA"), upright.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 9, 9))
    on_white.paste("white", (0, 0, 9, 9))
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    for data, wanted in [
        *(
            (saved(sideways, kind, exif=exif, quality=98), upright)
            for kind in ("JPEG", "PNG", "WEBP")
        ),
        (saved(upright.convert("CMYK"), "JPEG", quality=98), upright),
        (saved(upright, "JPEG", progressive=True, quality=98), upright),
        (saved(upright, "GIF", save_all=True, append_images=[picture(60, 40, 1)]), upright),
        *((saved(clear, kind, lossless=True), on_white) for kind in ("PNG", "WEBP", "GIF")),
        (saved(grey), grey),
        (saved(grey.convert("LA")), grey),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
    ]:
        assert np.abs(pixels(data) - np.asarray(wanted.convert("RGB"))).mean() < 7
        assert (pixels(data)[4, 4] == 255).all() == (wanted is on_white)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_mangled_picture_is_read_or_refused(kind):
    generator, whole, refused = random.Random(0), saved(picture(40, 30), kind), 0
    for _ in range(150):
        data = bytearray(
            whole[: generator.choice([len(whole), generator.randrange(1, len(whole))])]
        )
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            size = checked_size(bytes(data))
        except RequestError:
            refused += 1
        else:
            assert size == Image.open(io.BytesIO(data)).size
    assert refused > 30


def test_other_replies_go_on_while_a_tower_runs_and_after_it_fails(folder, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def failing(*_):
        has_begun.set()
        may_end.wait(60)
        raise MemoryError

    with wherry.load(folder) as ours, ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(TowerRunner, "rows", failing)
            waiting = pool.submit(ours.generate("?", images=[FIRST]).result)
            assert has_begun.wait(60)
            assert ours.generate("Hello", options=GREEDY).result().output_tokens == 3
            may_end.set()
            assert "MemoryError" in str(waiting.exception())
        assert ours.generate("?", images=[FIRST], options=GREEDY).result().output_tokens == 3


def test_a_path_is_a_picture_where_it_is_typed(server, model, folder, tmp_path):
    (path := tmp_path / "my picture.PNG").write_bytes(FIRST)
    count = ask(server, model, "What?", FIRST)[0]["prompt_eval_count"]
    for typed in (path, f"'{path}'", str(path).replace(" ", "\\ ")):
        done = server.cli("run", "--verbose", model, "What?", typed)
        assert f"prompt eval count:    {count} " in done.stderr.decode()
    assert b"Added" not in server.cli("run", model, "What?", stdin=str(path)).stderr
    assert b"is no file" in server.cli("run", model, "What? ./absent.png").stderr
    with wherry.load(folder) as ours:
        assert ours.generate("What?", images=[path], options=GREEDY).result().prompt_tokens == count


def test_show_and_plan_know_the_tower_and_a_modelfile_keeps_it(server, model, tmp_path):
    shown = server.ok("/api/show", model=model)
    assert "vision" in shown["capabilities"]
    assert server.ok("/api/plan", model=model)["tower"]["weights"] > 0
    assert b"vision tower" in server.cli("plan", model).stdout
    (tmp_path / "Modelfile").write_text(shown["modelfile"])
    assert not server.cli("create", "again", cwd=tmp_path).returncode
    assert (
        ask(server, "again", "?", FIRST)[0]["logprobs"]
        == ask(server, model, "?", FIRST)[0]["logprobs"]
    )


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_sends_a_picture(tmp_path, folder):
    with Server(tmp_path) as server:
        count = ask(server, created(server, folder), "What?", FIRST)[0]["prompt_eval_count"]
        with page_at(server.url) as page:
            expect(page.locator("#model option")).to_have_count(1, timeout=30_000)
            page.get_by_label("Pictures").set_input_files(
                {"name": "a.png", "mimeType": "image/png", "buffer": FIRST}
            )
            page.get_by_label("Message").fill("What?")
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#conversation img")).to_have_js_property("naturalWidth", 90)
            expect(page.locator("summary", has_text=f"{count} in")).to_have_count(2, timeout=30_000)


def test_an_idle_model_makes_way_for_a_tower_and_the_limit_holds(server, model, folder, tmp_path):
    def needs(name):
        spec = ModelSpec(ModelFiles.of(name, [server.blob_of(name)]), engine_config())
        placed = place(spec.estimate, FreeMemory(10**10), LoadOptions(), name)
        return placed.pools[CPU].total(placed.capacity.cache_bytes)

    spare = 300_000
    with Server(tmp_path, WHERRY_MEMORY=str(needs(model) + spare)) as tight:
        created(tight, folder)
        tight.chat(model, [user("Hello")])
        body = {"model": model, "prompt": "?", "images": [encoded(FIRST)], "stream": False}
        assert "the vision tower needs" in tight.http.post("/api/generate", json=body).text
        tight.chat(model, [user("Hello")])
    other = server.scripted("Yes.", name="other")
    with Server(tmp_path, WHERRY_MEMORY=str(needs(model) + needs(other) + spare)) as tight:
        tight.scripted("Yes.", name=other)
        for name in (other, model):
            tight.chat(name, [user("Hello")])
        assert len(tight.http.get("/api/ps").json()["models"]) == 2
        assert ask(tight, model, "?", FIRST)[0]["eval_count"]
        assert [each["name"] for each in tight.http.get("/api/ps").json()["models"]] == [
            f"{model}:latest"
        ]
