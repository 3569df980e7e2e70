import json
import os
import subprocess
import sys

import pytest

from wherry.cli.terminal import Wrapper, harmless

from support.checkpoints import random_checkpoint
from support.ggufs import random_llama, scripted_llama
from support.server import AGENT_TEMPLATE, WHERRY, free_port, run_cli


@pytest.fixture
def alone(tmp_path):
    """Runs a command while no server is listening."""
    env = {"WHERRY_HOST": f"127.0.0.1:{free_port()}", "WHERRY_MODELS": str(tmp_path / "models")}
    return lambda *arguments, **settings: run_cli(*arguments, env=env, cwd=tmp_path, **settings)


def test_run_fetches_from_hugging_face_and_answers_with_no_server(alone, tmp_path):
    done = alone(
        "run",
        "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct",
        "--format",
        '{"enum": ["Paris", "Rome"]}',
        "What is the capital of France?",
    )
    assert json.loads(done.stdout) in ("Paris", "Rome"), done.stderr
    assert b"100% of 269 MB" in done.stderr and b"converting to Q8_0" in done.stderr
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 200e6


def test_run_imports_a_file_once_and_again_when_it_changes(alone, tmp_path):
    for script, imports in ((["Ahoy"], True), (None, False), (["Avast"], True)):
        if script:
            path = scripted_llama(tmp_path / "my boat.gguf", script)
            wanted = script[0].encode() + b"\n"
        done = alone("run", path.name, "hi")
        assert (done.stdout, b"importing" in done.stderr) == (wanted, imports), done.stderr
    assert alone("list", "local/my-boat").stdout.count(b"local/") == 2


def test_a_folder_of_safetensors_runs_and_creates_at_its_own_precision(alone, tmp_path):
    random_checkpoint(tmp_path / "boat", "qwen2", max_position_embeddings=32, hidden_size=192)
    assert b"eval rate" in alone("run", "boat", "hi", "--verbose").stderr
    (tmp_path / "Modelfile").write_bytes("from ./boat\r\n".encode("utf-16"))
    for flags, level in (((), b"F32"), (("-q", "fp8"), b"FP8")):
        assert alone("create", "made", *flags).returncode == 0
        assert level in alone("show", "made").stdout
    assert b"eval rate" in alone("run", "made", "hi", "--verbose").stderr


def test_failures_are_one_line(alone, tmp_path):
    (tmp_path / "notes.gguf").write_text("notes")
    (tmp_path / "lfs.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    random_llama(tmp_path / "odd.gguf", architecture="mamba")
    for arguments, clue in (
        (("ps",), b"no server answers"),
        (("run", "notes.gguf", "hi"), b"not a GGUF"),
        (("run", "odd.gguf", "hi"), b"'mamba'"),
        (("run", "./absent", "hi"), b"does not exist"),
        (("run", "a b", "hi"), b"invalid model name"),
        (("run", "~models/a.gguf", "hi"), b"write ~/models/a.gguf"),
        (("run", "lfs.gguf", "hi"), b"Git LFS"),
        (("create", "m"), b"Modelfile cannot be read"),
        (("create", "m", "-f", "odd.gguf"), b"is a model"),
    ):
        done = alone(*arguments)
        assert done.returncode == 1 and done.stderr.startswith(b"Error: ") and clue in done.stderr
        assert done.stderr.count(b"\n") == 1 and not done.stdout


def test_serve_names_a_port_that_is_taken(server):
    assert b"stop the Ollama or wherry that is there" in server.cli("serve").stderr


def test_reading_a_pipe_stops_at_the_limit(server):
    command, sent = [*WHERRY, "run", "any"], 0
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=os.environ | server.env, **pipes) as process:
        with pytest.raises(BrokenPipeError):
            while sent < 10**9:
                sent += process.stdin.write(b"word " * 10**5)
        assert b"10,000,000 characters" in process.stderr.read() and sent < 10**8


def test_output_is_utf8_in_any_locale(server):
    env = server.env | {"PYTHONIOENCODING": "ascii"}
    assert run_cli("run", server.scripted("水"), "hi", env=env).stdout.decode() == "水\n"


def test_thinking_flags(server):
    model = server.scripted("<think>", "hm", "</think>", "yes", template=AGENT_TEMPLATE)
    assert (
        server.cli("run", model, "--think", "hi").stdout
        == b"Thinking...\nhm\n...done thinking.\n\nyes\n"
    )
    assert server.cli("run", model, "hi", "--think=high", "--hidethinking").stdout == b"yes\n"
    assert server.cli("run", model, "hi", "--think=false").stdout == b"<think>hm</think>yes\n"


def test_the_shell_completes_commands_and_models(server):
    assert b"_WHERRY_COMPLETE=bash_complete" in server.cli("completion", "bash").stdout
    server.scripted("a", name="completable")
    for words, wanted in (
        ("wherry pu", b"plain,pull\nplain,push\n"),
        ("wherry run comp", b"plain,completable:latest\n"),
    ):
        env = {
            "_WHERRY_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        assert run_cli(env=server.env | env).stdout == wanted


def test_ps_imports_nothing_heavy(server):
    command = [sys.executable, "-X", "importtime", "-m", "wherry", "ps"]
    done = subprocess.run(
        command, env=os.environ | server.env, capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "rich", "httpx", "starlette", "jinja2"}


def test_a_models_text_cannot_command_the_terminal():
    assert harmless("a\x1b[2J\tb\r\n\x9b") == "a\\x1b[2J\tb\n\\x9b"


def test_lines_break_between_words(monkeypatch):
    monkeypatch.setenv("COLUMNS", "11")
    wrapper = Wrapper()
    text = "".join(map(wrapper.wrap, ["one two th", "ree four\n", "x" * 12]))
    assert text == "one two th\x1b[2D\x1b[K\nthree four\nxxxxxxxxxx\nxx"


def test_bench_reaches_the_commands_own_server(alone, tmp_path):
    path = scripted_llama(tmp_path / "m.gguf", ["a"], loops=True)
    done = alone("bench", path, "--parallel", "1", "--tokens", "2", "--rounds", "1")
    assert done.returncode == 0 and b"FIRST TOKEN" in done.stdout, done.stderr


def test_help_is_a_command_too(alone):
    assert alone("help").stdout == alone("--help").stdout != b""
    assert alone("help", "ls").stdout == alone("ls", "--help").stdout
    assert b"No such command" in alone("help", "sail").stderr
