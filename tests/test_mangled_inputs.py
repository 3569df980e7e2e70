"""Odd values in the smaller kinds of input. Each is refused in words, or it is read."""

import json
import random
import re
from contextlib import closing

import pytest

from wherry.cli.batch.requests import Requests
from wherry.cli.batch.results import earlier_results
from wherry.runner.planning import Planner, PlanRequest
from wherry.store.manifest import children_of
from wherry.store.remote import Variant
from wherry.text.jinja_template import JinjaSource, JinjaTemplate
from wherry.text.reply.parser import ReplyFormat
from wherry.weights.gguf_file import header_only
from wherry.weights.safetensors_file import absent_tensors

from support.checkpoints import random_checkpoint
from support.ggufs import random_llama
from support.loras import random_lora, stored
from support.mangling import CASES, ODD, noting, variants
from support.replies import TOOLS, read
from support.shared import SHARED, needs_shared
from support.stepping import engine_config
from support.stores import store_at
from support.towers import TOWERS, seeing_checkpoint


@pytest.fixture
def failures():
    yield (found := [])
    assert not found, "\n".join(found)


def odd_bytes(sound, seed, within=None):
    chance = random.Random(seed)
    for _ in range(min(CASES, 3000)):
        at = chance.randrange(within or len(sound))
        put = chance.choice([b"\0", b"\xff", b"\x7f", b'"', b"\n", b"9", chance.randbytes(1)])
        yield f"byte {at} = {put}", sound[:at] + put + sound[at + 1 :]


def test_a_batchs_lines_each_get_one_place(tmp_path):
    body = {"model": "m", "messages": [{"role": "user", "content": "é"}], "priority": 1}
    sound = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    lines = [json.dumps(odd).encode() for _, odd in variants(sound, "batch")]
    lines += [odd for _, odd in odd_bytes(json.dumps(sound).encode(), "batch")]
    (tmp_path / "in").write_bytes(data := b"\n".join([b'{"first": 0}', *lines, b"[" * 10**5]))
    with closing(Requests(tmp_path / "in")) as requests:
        ids = {line.id for line in requests.to_do()}
    assert len(ids) == sum(map(bool, map(bytes.strip, data.splitlines())))


def test_a_batchs_results(tmp_path, failures):
    sound = (
        b'{"id":"a","custom_id":"b","response":{"status_code":1,"request_id":"","body":{}}}\n' * 2
    )
    for description, data in odd_bytes(sound, "results"):
        (tmp_path / "out").write_bytes(data)
        with noting(failures, description), (tmp_path / "out").open("a+b") as file:
            list(earlier_results(file, tmp_path))


def test_a_distant_header(tmp_path, failures):
    sound, planner = (
        random_llama(tmp_path / "m.gguf").read_bytes(),
        Planner(engine_config(), PlanRequest()),
    )
    end = sound.index(b"blk.0.ffn_down.weight") + 200
    for description, start in odd_bytes(sound[: 2 * end], "header", end):
        with noting(failures, description):
            file = header_only(start, len(sound), "m")
            planner.of_variants("m", [Variant("a", 1, lambda file=file: file)])
    header = {"a": {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 8]}, "__metadata__": {}}
    for description, odd in variants(header, "safetensors"):
        with noting(failures, description):
            absent_tensors(len(text := json.dumps(odd).encode()).to_bytes(8, "little") + text, "m")


def test_a_list_of_manifests(failures):
    child = {"mediaType": "m", "digest": "sha256:" + "0" * 64, "runner": "ggml", "format": "gguf"}
    kind = "application/vnd.ollama.manifest.list.v2+json"
    sound = {"schemaVersion": 2, "mediaType": kind, "manifests": [child]}
    assert children_of(json.dumps(sound).encode(), "m")
    for description, odd in variants(sound, "list"):
        with noting(failures, description):
            children_of(json.dumps(odd).encode(), "m")


def mangle(path, failures, use):
    sound = path.read_text()
    for description, odd in variants(json.loads(sound), path.name, ODD, CASES // 4):
        path.write_text(json.dumps(odd))
        with noting(failures, f"{path.name} {description}"):
            use()
    path.write_text(sound)


def test_an_adapters_settings(tmp_path, failures):
    random_lora(
        random_checkpoint(tmp_path / "base", "llama", num_hidden_layers=1), tmp_path / "lora"
    )
    store = store_at(tmp_path / "store")
    stored(store, "m", tmp_path / "base", tmp_path / "lora")
    mangle(
        tmp_path / "lora/adapter_config.json",
        failures,
        lambda: stored(store, "m", tmp_path / "base", tmp_path / "lora"),
    )


@pytest.mark.parametrize("family", TOWERS if CASES > 100 else ["qwen3-vl"])
def test_a_towers_settings(tmp_path, failures, family):
    seeing_checkpoint(folder := tmp_path / "seeing", family)
    store = store_at(tmp_path / "store")
    for path in (folder / "config.json", *folder.glob("*processor_config.json")):
        mangle(path, failures, lambda: stored(store, "m", folder))


@needs_shared
def test_a_template_with_other_markup_gives_a_format_that_reads_any_reply(failures):
    chance, folder = random.Random(0), SHARED / "data/more-chat-templates"
    for n in range(min(CASES // 4, 1500)):
        text = (folder / f"{chance.choice(['GLM-4.6', 'moonshotai-Kimi-K2'])}.jinja").read_text()
        for tag in chance.sample(sorted(set(re.findall(r"<[^<>{}'\" ]+>", text))), 3):
            text = text.replace(
                tag, chance.choice(["", " ", "<", ">", "]", "0", "-", "<a>", "(", ","])
            )
        with noting(failures, f"case {n}"):
            if syntax := JinjaTemplate(JinjaSource(text)).features.calls:
                words = [*syntax.texts, "say", "text", "{}", '"']
                reply = "".join(chance.choices(words, k=12)).encode()
                read(ReplyFormat(calls=syntax, tools=TOOLS), [reply])
