"""A model that has only a RENDERER gets its vendor's template from the hub, or does without."""

import json
import socket

import pytest

from support.ggufs import scripted_llama
from support.ollama_store import OllamaStore
from support.registry import REVISION, FileHost, Hub, Registry
from support.replies import tool
from support.server import Server, user

NAMES = {"renderer": "qwen3-coder", "parser": "qwen3-coder"}
REPOSITORY = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
TEMPLATE = (
    "the vendor's words{% if tools %}<tool_call><function=f><parameter=p>{% endif %}"
    "{% for m in messages %}{{ m | tojson }}{% endfor %}<|im_start|>"
)
HELLO, TOOLS = [user("Hello")], [tool("f", {})]


@pytest.fixture
def hub():
    with FileHost() as files, Hub(files) as running:
        yield running


@pytest.fixture
def weights(tmp_path):
    return scripted_llama(
        tmp_path / "m.gguf", ["Hi"], **{"tokenizer.chat_template": None}
    ).read_bytes()


@pytest.fixture
def borrowing(tmp_path, weights):
    theirs = OllamaStore(tmp_path / ".ollama/models")
    theirs.name("m", theirs.manifest(("model", weights), **NAMES))
    before = theirs.contents()

    def server(host, **env):
        env |= {"HOME": str(tmp_path), "OLLAMA_MODELS": "", "HF_ENDPOINT": f"http://{host}"}
        return Server(tmp_path / "server", **env)

    yield server
    assert theirs.contents() == before


def warnings(server):
    return "\n".join(server.chat("m", HELLO, tools=TOOLS).get("warnings", ()))


def test_a_pull_keeps_it_beside_the_store(hub, weights, tmp_path):
    hub.repositories[REPOSITORY] = {
        "tokenizer_config.json": json.dumps({"chat_template": TEMPLATE}).encode()
    }
    with (
        Registry(hub.files) as registry,
        Server(tmp_path, HF_ENDPOINT=f"http://{hub.host}") as server,
    ):
        name = registry.publish("m", {"model": weights}, **NAMES)
        for is_first in (True, False):
            statuses = str(server.lines("/api/pull", model=name, insecure=True))
            assert (REPOSITORY in statuses) == is_first
        assert server.render(name, HELLO).startswith("the vendor's words")
        assert "warnings" not in server.chat(name, HELLO, tools=TOOLS)
    files = [path for path in (tmp_path / "models").rglob("*") if path.is_file()]
    for data in (b"the vendor's words", REVISION.encode()):
        (holder,) = (path for path in files if data in path.read_bytes())
        assert ".wherry" in holder.parts


def test_a_borrowed_model_gets_it_at_its_first_request_with_tools(hub, borrowing):
    hub.repositories[REPOSITORY] = {"chat_template.jinja": TEMPLATE.encode()}
    with borrowing(hub.host) as server:
        assert "warnings" not in server.chat("m", HELLO) and not hub.requests
        assert f"{REPOSITORY}: keeping revision c0ffee" in warnings(server)
        assert not warnings(server) and len(hub.requests) == 1
        assert server.render("m", HELLO, tools=TOOLS).startswith("the vendor's words")


@pytest.mark.parametrize("text", [None, "{% broken", "of another format"])
def test_without_it_the_first_reply_says_how_to_get_it(hub, borrowing, text, tmp_path):
    hub.repositories[REPOSITORY] = {"chat_template.jinja": text.encode()} if text else {}
    with borrowing(hub.host) as server:
        advice, tries = warnings(server), len(hub.requests)
        assert "going on without it" in advice and not warnings(server)
        assert len(hub.requests) == tries and "<tools>" in server.render("m", HELLO, tools=TOOLS)
        place = advice.split(" as ")[-1].split()[0]
        (tmp_path / ".wherry/models" / place).write_text(TEMPLATE, "utf-16")
        assert server.render("m", HELLO).startswith("the vendor's words")


def test_offline_it_is_not_asked_for_and_a_silent_hub_holds_nothing_up(hub, borrowing):
    with borrowing(hub.host, HF_HUB_OFFLINE="1") as server:
        assert ".wherry/templates" in warnings(server) and not hub.requests
    silent = socket.create_server(("127.0.0.1", 0))
    with silent, borrowing(f"127.0.0.1:{silent.getsockname()[1]}") as server:
        assert "has not answered" in warnings(server)
