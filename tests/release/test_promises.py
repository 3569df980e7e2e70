"""Both compatibility promises, against the release's own code and docs, which git holds."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.checkpoints import random_checkpoint
from support.server import AGENT_TEMPLATE, WHERRY, Server, user
from support.shared import PEERS

RELEASE, ROOT = "90c1cde", Path(__file__).parents[2]
SMOL = "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct"
# As the changelog has them.
RENAMED = {"guesses", "accepted_guesses", "wherry_guesses", "wherry_accepted_guesses"}
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}
CHAT = {"model": "agent", "messages": [user("Hi")]}
REQUESTS = {
    "/api/generate": {"model": "agent", "prompt": "Hi", "logprobs": True, "stream": False},
    "/api/chat": CHAT | {"tools": [{"type": "function", "function": TOOL}], "stream": False},
    "/api/embed": {"model": "embedder", "input": ["a"], "dimensions": 8},
    "/api/embeddings": {"model": "embedder", "prompt": "a"},
    "/api/rerank": {"model": "reranker", "query": "a", "documents": ["b"]},
    "/api/tokenize": {"model": "agent", "text": "a"},
    "/api/detokenize": {"model": "agent", "tokens": [1]},
    "/api/show": {"model": "agent"},
    "/api/plan": {"model": "agent", "num_ctx": 512, "parallel": 2, "vram": [10**10]},
    "/v1/chat/completions": CHAT | {"n": 2, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"model": "agent", "prompt": ["a", "b"], "echo": True},
    "/v1/responses": {"model": "agent", "input": "Hi", "tools": [{"type": "function"} | TOOL]},
    "/v1/embeddings": {"model": "embedder", "input": "a"},
    "/v1/messages": CHAT | {"max_tokens": 50},
    "/v1/messages/count_tokens": CHAT,
    **dict.fromkeys(["/api/tags", "/api/ps", "/api/traces", "/api/version", "/api/limits"]),
    **dict.fromkeys(["/v1/models", "/v1/models/agent", "/healthz", "/readyz"]),
}
INTERFACE = """
import inspect, json, wherry
from wherry.cli.commands import app
names = []
for command, own in app.commands.items():
    names += [f"{command} {o}" for p in own.params for o in p.opts if o[0] == "-"]
for owner in (getattr(wherry, name) for name in wherry.__all__):
    members = inspect.getmembers(owner, inspect.isfunction)
    for name, function in members if inspect.isclass(owner) else [("", owner)]:
        if not name.startswith("_"):
            parameters = inspect.signature(function).parameters
            names += [f"{owner.__name__}.{name} {p}" for p in parameters]
print(json.dumps([*names, *app.commands, *wherry.__all__]))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    done = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"this clone lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


def answers(server):
    found = {}
    for path, body in REQUESTS.items():
        response = server.http.request("POST" if body else "GET", path, json=body)
        assert response.status_code == 200, (path, response.text)
        found[path] = response.json()
    found["/metrics"] = dict.fromkeys(
        re.findall(r"(?m)^# TYPE (\w+?)(?:_total|_created)? ", server.http.get("/metrics").text)
    )
    return found


def keys_of(value, place=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, place)}
    items = value.items() if isinstance(value, dict) else ()
    own = {f"{place}/{key}": item for key, item in items if key not in RENAMED}
    return {*own, *(inner for key, item in own.items() for inner in keys_of(item, key))}


def stored_bytes(server):
    files = (
        p for part in ("blobs", "manifests") for p in (server.folder / "models" / part).rglob("*")
    )
    return {path: hash(path.read_bytes()) for path in files if path.is_file()}


def described(server):
    parts = ("system", "parameters", "messages", "license", "details", "model_info")
    shown = {name: server.ok("/api/show", model=name) for name in server.stored()}
    return {
        name: [server.stored()[name]["digest"], *map(fields.get, parts)]
        for name, fields in shown.items()
    }


def outputs(server):
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 3}
    question = [user("What is the capital of France?")]
    texts = {
        name: (
            server.render(name, question),
            server.chat(name, question, options=options)["message"],
        )
        for name in (SMOL, "agent", "brief", "localhost:5000/crew/copy:v1", "small", "drafted")
    }
    return texts, server.ok("/api/embed", model="embedder", input="a boat")["embeddings"][0]


@pytest.fixture(scope="module")
def upgraded(release, tmp_path_factory, minilm_folder, ms_marco_folder):
    """Today's server on a store that the release wrote, and what the release said of that."""
    folder = tmp_path_factory.mktemp("upgraded")
    random_checkpoint(folder / "checkpoint", "llama", hidden_size=192)
    env = {"PYTHONPATH": str(release / "src"), "WHERRY_CACHE": str(folder / "cache")}
    with Server(folder, **env) as old:
        assert "draft_tokens" not in old.http.get("/metrics").text
        assert old.cli("pull", SMOL).returncode == 0
        old.scripted("<think>", "hm", "</think>", "Yes.", name="agent", template=AGENT_TEMPLATE)
        brief = f'FROM {SMOL}\nSYSTEM Be brief.\nPARAMETER stop "END"\nPARAMETER num_predict 8\n'
        for name, text, *flags in (
            ("brief", brief + "MESSAGE user Hi\nMESSAGE assistant Ahoy\nLICENSE Free"),
            ("small", "FROM ./checkpoint", "-q", "fp8"),
            ("drafted", "FROM agent\nDRAFT agent"),
            ("embedder", f"FROM {minilm_folder}"),
            ("reranker", f"FROM {ms_marco_folder}"),
        ):
            (folder / "Modelfile").write_text(text)
            done = old.cli("create", name, *flags, cwd=folder)
            assert not done.returncode, done.stderr
        assert old.cli("cp", "brief", "localhost:5000/crew/copy:v1").returncode == 0
        before = {"answers": answers(old), "described": described(old), "outputs": outputs(old)}
        before["bytes"] = stored_bytes(old)
    with Server(folder) as server:
        yield server, before


def test_a_store_of_the_release_opens_whole(upgraded):
    server, before = upgraded
    assert described(server) == before["described"] and stored_bytes(server) == before["bytes"]
    (texts, vector), (old_texts, old_vector) = outputs(server), before["outputs"]
    assert texts == old_texts and vector == pytest.approx(old_vector, abs=1e-3)


def test_only_an_embedder_that_the_release_converted_asks_to_be_made_again(upgraded):
    server, _ = upgraded
    (server.folder / "Modelfile").write_text(f"FROM {PEERS / 'models/minilm-f16.gguf'}")
    assert not server.cli("create", "by-ollama", cwd=server.folder).returncode
    ours, theirs = (server.ok("/api/embed", model=m, input="a") for m in ("embedder", "by-ollama"))
    assert not server.cli("rm", "by-ollama").returncode
    assert "create it again" in ours["warnings"][0] and "warnings" not in theirs


def test_every_route_still_gives_every_field(upgraded):
    server, before = upgraded
    lost = keys_of(before["answers"]) - keys_of(answers(server))
    # Sizes of batches and ids of requests are keys too.
    assert not {key for key in lost if not re.search("/(batch_sizes|requests)/", key)}


def test_every_command_flag_and_argument_is_still_there(release):
    def names(tree):
        env = os.environ | {"PYTHONPATH": str(tree / "src")}
        return set(json.loads(subprocess.check_output([sys.executable, "-c", INTERFACE], env=env)))

    assert {"run --think", "Model.chat tools"} < names(release) < names(ROOT)


@pytest.mark.parametrize("of_release", [True, False])
def test_the_manuals_programs_and_commands_run(upgraded, release, tmp_path, of_release):
    """The names of large models stand for small ones. Commands that wait for more are left out."""
    server, tree = upgraded[0], release if of_release else ROOT
    text = "\n".join(p.read_text() for p in (tree / "README.md", *sorted(tree.glob("docs/*.md"))))
    text = re.sub(r"llama3\.1[\w:-]*|hf.co/HuggingFaceTB/[\w.-]+", "brief", text)
    text = text.replace("./model.gguf", str(server.blob_of("agent")))
    (tmp_path / "notes.txt").write_text("A wherry is a light boat.")
    body = {"model": "brief", "messages": [user("Hi")]}
    request = {"custom_id": "1", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(request))
    commands = [
        [sys.executable, "-c", code] for code in re.findall("(?s)```python\n(.*?)```", text)
    ]
    for line in re.findall(r"(?m)^    wherry (.*)", text):
        words = shlex.split(line, comments=True)
        if words[0] not in ("serve", "launch") and "--url" not in words and ".png" not in line:
            quick = ["--rounds", "1", "--tokens", "2", "--parallel", "1"] * (words[0] == "bench")
            commands.append([*WHERRY, *words, *quick])
    assert len(commands) > 5
    for command in commands:
        settings = {"env": os.environ | server.env, "cwd": tmp_path, "input": b""}
        done = subprocess.run(command, capture_output=True, **settings)
        assert not done.returncode, (command, done.stderr)
    for path, body in re.findall(r"(?s)curl localhost:11434(\S+) -d '(.*?)'", text):
        if "BASE64" not in body:
            assert server.http.post(path, content=body).status_code == 200, body
