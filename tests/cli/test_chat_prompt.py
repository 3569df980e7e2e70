"""The chat prompt, on a pseudo-terminal."""

import os
import re
import signal
import sys

import pexpect
import pytest

from support.requests import ENDLESS
from support.server import user


class Terminal:
    def __init__(self, server, model, home):
        env = (
            os.environ
            | server.env
            | {"HOME": str(home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        )
        self.child = pexpect.spawn(
            sys.executable,
            ["-m", "wherry", "run", model],
            env=env,
            encoding="utf-8",
            timeout=60,
            # A shell's background jobs ignore Ctrl+C, and so would their children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.child.expect_exact("Send a message")

    def type(self, keys, *wanted):
        self.child.send(keys)
        for text in (*wanted, "Send a message"):
            self.child.expect_exact(text)

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert self.child.exitstatus == 0


@pytest.fixture
def open_terminal(server, tmp_path):
    opened = []
    yield lambda model: opened.append(Terminal(server, model, tmp_path)) or opened[-1]
    for terminal in opened:
        terminal.child.close(force=True)


def test_a_conversation_with_settings_is_saved(server, open_terminal, tmp_path):
    terminal = open_terminal(server.scripted("Aye", " aye"))
    terminal.type("/set system Be brief.\r", "Set system")
    terminal.type("/set parameter num_predict 1\r", "Set parameter")
    terminal.type("/set parameter top_k many\r", "Error: option top_k")
    terminal.type("/frobnicate\r", "not a command")
    terminal.type("forget me\r", "Aye")
    terminal.type("/clear\r", "Cleared")
    terminal.child.send('"""/one\r')
    terminal.child.expect_exact("...")
    terminal.type('two"""\r', "Aye")
    terminal.type("/set verbose\r", "verbose' mode")
    terminal.type("/etc/hosts\nthree\r", "Aye", "eval rate")
    terminal.type("/show info\r", "architecture")
    terminal.type("/? shortcuts\r", "Ctrl+G")
    terminal.type("/save logbook\r", "Created")
    terminal.type("/list log\r", "logbook:latest")
    terminal.type("/load logbook\r", "Loaded")
    terminal.leave("/bye\r")
    shown, answer = server.ok("/api/show", model="logbook"), {"role": "assistant", "content": "Aye"}
    assert shown["messages"] == [user("/one\ntwo"), answer, user("/etc/hosts\nthree"), answer]
    assert shown["system"] == "Be brief." and "num_predict" in shown["parameters"]
    assert (tmp_path / ".wherry/history").stat().st_mode & 0o777 == 0o600


def test_history_lasts_unless_it_is_turned_off(server, open_terminal, tmp_path):
    model = server.scripted("Aye")
    terminal = open_terminal(model)
    terminal.type("remembered\r", "Aye")
    terminal.type("/set nohistory\r", "nohistory' mode")
    terminal.type("secret\r", "Aye")
    terminal.leave("\x04")
    assert "secret" not in (tmp_path / ".wherry/history").read_text()
    terminal = open_terminal(model)
    terminal.child.send("\x1b[A\x1b[A")
    terminal.child.expect_exact("remembered")


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(server, open_terminal):
    terminal = open_terminal(server.scripted("row ", loops=True, parameters=ENDLESS["options"]))
    terminal.type("/set shift\r", "shift' mode")
    terminal.child.send("go\r")
    terminal.child.expect_exact("row row")
    terminal.type("\x03")
    terminal.type("\x03", "Ctrl+D")
    terminal.leave("\x04")


def test_a_terminal_gets_bars_with_speed_and_time(server, smol_folder, tmp_path):
    (tmp_path / "Modelfile").write_text(f"FROM {smol_folder}")
    command, env = f"{sys.executable} -m wherry create barred -q q8_0", os.environ | server.env
    screen = pexpect.run(
        command, env=env | {"TERM": "xterm", "COLUMNS": "120"}, cwd=tmp_path, timeout=200
    )
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.decode())
    assert re.search(r"converting to Q8_0 \S+ +\d+% [\d./]+ MB +[\d.]+ .B/s \d:\d\d:\d\d", text)
    assert text.split()[-1] == "success"


def test_a_full_conversation_is_offered_a_way_on(server, open_terminal):
    terminal = open_terminal(server.scripted("Aye", keys={"context_length": 64}))
    terminal.type("x" * 30 + "\r", "Aye")
    terminal.type("again\r", "too long", "/set truncate")
    terminal.type("/set truncate\r", "truncate' mode")
    terminal.type("again\r", "Aye", "2 oldest messages")
