"""What one caller, or one user of the machine, can learn of another's text."""

import json
import os
import re
import sys

import httpx
import pytest

from wherry.api.server import private_server
from wherry.cli.client import Client
from wherry.config import ClientConfig, Config

from support.ggufs import random_llama
from support.server import Server, free_port, run_cli, user

SECRET = "Some words to fill more than two pages; my PIN is 4821"


def claude_code(device, session):
    return {"metadata": {"user_id": json.dumps({"device_id": device, "session_id": session})}}


@pytest.fixture(scope="module")
def model(server, tmp_path_factory):
    path = random_llama(tmp_path_factory.mktemp("private") / "m.gguf", width=64, seed=21)
    return server.create(path, parameters={"num_predict": 1})


def cached(server, model, text, path="/api/chat", headers=None, **fields):
    """The count of cached tokens, which the trace's count of computed ones must agree with."""
    body = {"model": model, "messages": [user(text)], "stream": False, **fields}
    body |= {"max_tokens": 1} if path == "/v1/messages" else {}
    reply = server.http.post(path, json=body, headers=headers)
    assert reply.status_code == 200 and "warnings" not in reply.json(), reply.text
    trace = server.http.get(f"/api/traces/{reply.headers['X-Request-Id']}").json()
    (facts,) = (phase["facts"] for phase in trace["phases"] if phase["name"] == "prefill")
    assert facts["tokens"] + trace["cached_tokens"] == trace["prompt_tokens"]
    return trace["cached_tokens"]


@pytest.mark.parametrize(
    ("path", "caller"),
    [
        ("/api/chat", lambda name: {"cache_salt": name}),
        ("/v1/chat/completions", lambda name: {"user": name}),
        ("/v1/chat/completions", lambda name: {"safety_identifier": name}),
        ("/v1/chat/completions", lambda name: {"headers": {"Authorization": f"Bearer {name}"}}),
        ("/v1/messages", lambda name: {"headers": {"x-api-key": name.upper()}}),
        ("/v1/messages", lambda name: {"metadata": {"user_id": name}}),
        ("/v1/messages", lambda name: claude_code(name.upper(), "1")),
        ("/api/chat", lambda name: {"headers": {"X-OpenWebUI-User-Id": name}}),
    ],
)
def test_callers_who_can_be_told_apart_share_nothing(server, model, path, caller):
    cached(server, model, SECRET, path)
    ann, bob, again = (
        cached(server, model, SECRET, path, **caller(n)) for n in ("ann", "bob", "ann")
    )
    assert ann == bob == 0 and again >= 48


def test_one_persons_next_conversation_still_hits(server, model):
    for first, second in (
        (claude_code("laptop", "1"), claude_code("laptop", "2")),
        ({"user": "cy", "prompt_cache_key": "1"}, {"user": "cy", "prompt_cache_key": "2"}),
        tuple({"metadata": {"user_id": f"user_ab_account__session_{n}"}} for n in (1, 2)),
    ):
        counts = [cached(server, model, SECRET, "/v1/messages", **f) for f in (first, second)]
        assert counts[0] == 0 and counts[1] > len(SECRET)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer everyones"}])
def test_among_the_rest_a_prompt_cannot_be_spelt_out(server, model, headers):
    cached(server, model, SECRET, headers=headers)
    drafts = (SECRET[:length] + "????" for length in range(len(SECRET) - 4, len(SECRET) + 1))
    assert {cached(server, model, draft, headers=headers) for draft in drafts} == {48}


def test_they_share_nothing_on_disk_either(tmp_path):
    with Server(tmp_path, WHERRY_DISK_CACHE="1GB", WHERRY_CACHE=str(tmp_path / "cache")) as server:
        model = server.create(
            random_llama(tmp_path / "m.gguf", width=64), parameters={"num_predict": 1}
        )
        cached(server, model, SECRET, user="ann", keep_alive=0)
        assert [cached(server, model, SECRET, user=name) for name in ("bob", "ann")] == [0, 64]


def test_only_the_caller_gets_a_traced_prompt(server, model):
    body = {"model": model, "prompt": SECRET, "stream": False}
    reply = server.http.post("/api/generate", json=body, headers={"X-Wherry-Trace": "prompt"})
    own = reply.headers["X-Request-Id"]
    assert SECRET in server.http.get(f"/api/traces/{own}").json()["prompt"]["text"]
    public = server.log + "".join(server.http.get(p).text for p in ("/api/traces", "/api/ps"))
    assert own not in public
    newest = server.http.get("/api/traces").json()["traces"][0]["id"]
    assert SECRET not in public + server.http.get(f"/api/traces/{newest}").text


@pytest.mark.posix
def test_a_saved_conversation_is_its_owners_alone(server, model):
    server.create(model, "diary", system="SYSTEM " + SECRET, messages=[user(SECRET)])
    files = [
        path for path in (server.folder / "models").glob("blobs/*") if path.stat().st_size < 999
    ]
    modes = [(SECRET.encode() in path.read_bytes(), path.stat().st_mode & 0o077) for path in files]
    assert [mode for is_secret, mode in modes if is_secret] == [0, 0]
    assert server.blob_of("diary").stat().st_mode == (server.folder / "log").stat().st_mode


def test_a_commands_own_server_takes_only_that_command(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MODELS", str(tmp_path))
    with private_server(Config.from_env()) as (address, key):
        client = Client(ClientConfig.from_env({"WHERRY_HOST": address.url, "WHERRY_API_KEY": key}))
        assert client.call("GET", "/api/tags") == {"models": []}
        assert httpx.get(f"{address.url}/api/tags", trust_env=False).status_code == 401
        assert key not in str(os.environ) + str(sys.argv)


def test_the_image_needs_a_key_or_to_be_told_that_it_is_open(tmp_path, pytestconfig):
    text = (pytestconfig.rootpath / "deploy/Containerfile").read_text()
    image = dict(re.findall(r"(\w+)=(\S+)", " ".join(re.findall("(?m)^ENV .*", text))))
    assert image.pop("WHERRY_HOST").startswith("0.0.0.0")
    refused = run_cli("serve", env=image | {"WHERRY_HOST": f"127.0.0.1:{free_port()}"})
    assert refused.returncode == 1 and b"WHERRY_API_KEY, or WHERRY_REQUIRE_KEY=0" in refused.stderr
    for told in ({"WHERRY_API_KEY": "secret"}, {"WHERRY_REQUIRE_KEY": "0"}):
        with Server(tmp_path, **image | told) as server:
            assert server.stored() == {}
