import json
import os
import random
import subprocess

import pytest

from support.ggufs import random_llama
from support.server import WHERRY, user, wait_until

CHAT = "/v1/chat/completions"


def line(name, model, text="Hi", url=CHAT, **fields):
    key = {CHAT: "messages", "/v1/completions": "prompt"}.get(url, "input")
    body = {"model": model, key: [user(text)] if url == CHAT else text} | fields
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


@pytest.fixture
def batch(server, tmp_path):
    def run(data=None, *flags, status=0):
        if data is not None:
            (tmp_path / "in").write_bytes(
                data if isinstance(data, bytes) else "\n".join(data).encode()
            )
        done = server.cli("batch", "-i", "in", "-o", "out", *flags, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        if status:
            return done.stderr.decode()
        return list(map(json.loads, (tmp_path / "out").read_bytes().splitlines()))

    return run


def test_each_line_gets_its_answer_or_its_own_error_and_only_once(server, batch, minilm):
    model = server.scripted("Ahoy")
    good = [
        line("chat", model, stream=True),
        line("text", model, "é\u2028", "/v1/completions"),
        line("vector", minilm, "boat", "/v1/embeddings"),
    ]
    bad = [
        "{oops",
        "{oops",
        "[1]",
        line("chat", model, "Again"),
        line("route", model, url="/api/pull"),
    ]
    data = "\n".join([line("text", model, url="/"), *good, *bad, line("absent", "absent")]).encode()
    results = batch(data + b"\n" + line("latin", model, "é").encode("latin-1"))
    answers = {r["custom_id"]: r["response"]["body"] for r in results if not r["error"]}
    assert answers.keys() == {"chat", "text", "vector"}
    assert answers["chat"]["choices"][0]["message"]["content"] == "Ahoy"
    assert answers["text"]["choices"][0]["text"] == "Ahoy"
    assert answers["vector"] == server.ok("/v1/embeddings", model=minilm, input="boat")
    errors = sorted(r["error"]["message"] for r in results if r["error"])
    clues = ["11: it is not UTF-8", "1: a batch", "5: it is not JSON", "6: it is not JSON"]
    clues += ["7: it is no request", "8: an earlier line", "9: a batch", "not found"]
    for clue, error in zip(clues, errors, strict=True):
        assert clue in error
    assert batch() == results


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_batch(server, batch, encoding):
    lines = [line(f"é{n}", model) for model in [server.scripted("a")] for n in range(3)]
    results = batch("\r\n\r\n".join(["", *lines, " "]).encode(encoding))
    assert sorted(r["custom_id"] for r in results if not r["error"]) == ["é0", "é1", "é2"]
    assert batch(lines) == results


def test_it_goes_on_after_a_kill_and_a_torn_line(server, batch, tmp_path):
    model, out = server.scripted("a ", loops=True), tmp_path / "out"
    (tmp_path / "in").write_text("\n".join(line(str(n), model, max_tokens=40) for n in range(200)))
    command = [*WHERRY, "batch", "-i", "in", "-o", "out", "--parallel", "1"]
    with subprocess.Popen(command, env=os.environ | server.env, cwd=tmp_path) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 2)
        process.kill()
    out.write_bytes(torn := out.read_bytes()[:-30])
    results = batch()
    assert sorted(int(result["custom_id"]) for result in results) == list(range(200))
    assert out.read_bytes().startswith(torn[: torn.rindex(b"\n")])
    out.write_bytes(out.read_bytes().rstrip())
    assert batch() == results


def test_a_file_that_is_not_this_batchs_results_is_left_alone(server, batch, tmp_path):
    model, out = server.scripted("a"), tmp_path / "out"
    batch([line("1", model)])
    kept = out.read_bytes()
    assert "answers another request" in batch([line("1", model, "Bye")], status=1)
    assert out.read_bytes() == kept
    for notes in (b"my notes", b"my\nnotes\n"):
        out.write_bytes(notes)
        assert "is no result" in batch(status=1) and out.read_bytes() == notes


def test_requests_that_share_a_start_run_together(server, batch, tmp_path):
    model = server.create(random_llama(tmp_path / "m.gguf"))
    pairs = [(topic, n) for topic in "abc" for n in range(4)]
    random.Random(0).shuffle(pairs)
    lines = [line(f"{t}{n}", model, f"{t * 150} {n}", max_tokens=1) for t, n in pairs]
    results = batch(lines, "--parallel", "1")
    topics = [result["custom_id"][0] for result in results]
    assert topics == sorted(topics, key=topics.index)
    usages = [result["response"]["body"]["usage"]["prompt_tokens_details"] for result in results]
    assert sum(usage["cached_tokens"] > 100 for usage in usages) == 9
