"""Each agent runs a command and an MCP tool for a scripted model. tools/try-agents runs these."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.server import AGENT_TEMPLATE, WHERRY

pytestmark = pytest.mark.skipif(
    "AGENTS" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="tools/try-agents runs these",
)
MODULES = Path(os.environ.get("AGENTS", ""), "node_modules")
MCP_SERVER = Path(__file__).parents[1] / "support/mcp_server.py"
CONTEXT, ANSWER = 200_000, "All is done."
# After the result of its first, second or third call, a prompt ends with one of these.
CUES = ("<|constrain|>", "<channel|>", "<|message|>")
ENDS = ("<|eot_id|>", "<|return|>", "<|call|>")


def calling(server, *calls):
    """A model that makes the calls, one in each turn, and then answers."""
    script, cues = [], ""
    for (name, arguments), end, cue in zip(calls, ENDS, CUES, strict=False):
        script += [f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>", end, cue]
        cues += f'{{{{ if eq .ToolName "{name}" }}}}{cue}{{{{ end }}}}'
    template = AGENT_TEMPLATE + "{{ range .Messages }}" + cues + "{{ end }}"
    return server.scripted(*script, ANSWER, template=template, keys={"context_length": CONTEXT})


def check(server, folder, program, model, *flags, **env):
    env |= server.env | {"HOME": str(folder), "PATH": f"{program.parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        [*WHERRY, "launch", program.name, "--model", model, "--", *flags, "Do the job."],
        env=env,
        cwd=folder,
        input="",
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert not done.returncode and ANSWER in done.stdout, done.stdout + done.stderr
    assert (folder / "by-shell").exists() and (folder / "by-mcp").exists(), (
        done.stdout + done.stderr
    )
    traces = server.http.get("/api/traces").json()["traces"]
    replies = [trace for trace in traces if trace["path"].startswith("/v1/")]
    assert {trace["status"] for trace in replies} == {200}
    assert max(trace["cached_tokens"] for trace in replies) > 5000


def mcp_command(folder):
    return [sys.executable, str(MCP_SERVER), str(folder / "by-mcp")]


def test_codex(own_server, tmp_path):
    model = calling(own_server, ("exec_command", {"cmd": "touch by-shell"}), ("mcp__sea__tide", {}))
    program, *arguments = mcp_command(tmp_path)
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(
        f"""
        [mcp_servers.sea]
        command = "{program}"
        args = {json.dumps(arguments)}
        """
    )
    flags = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    check(own_server, tmp_path, MODULES / ".bin/codex", model, *flags)


def test_opencode(own_server, tmp_path):
    shell = {"command": "touch by-shell", "description": "Makes a file"}
    model = calling(own_server, ("bash", shell), ("sea_tide", {}))
    settings = {"mcp": {"sea": {"type": "local", "command": mcp_command(tmp_path)}}}
    (tmp_path / "opencode.json").write_text(json.dumps(settings))
    check(own_server, tmp_path, MODULES / "opencode-linux-x64/bin/opencode", model, "run")


def test_claude_code(own_server, tmp_path):
    search = ("ToolSearch", {"query": "select:mcp__sea__tide"})
    model = calling(
        own_server, ("Bash", {"command": "touch by-shell"}), search, ("mcp__sea__tide", {})
    )
    program, *arguments = mcp_command(tmp_path)
    servers = json.dumps({"mcpServers": {"sea": {"command": program, "args": arguments}}})
    flags = ["--mcp-config", servers, "--allowedTools", "Bash,mcp__sea__tide", "-p"]
    claude = MODULES / "@anthropic-ai/claude-code-linux-x64/claude"
    check(own_server, tmp_path, claude, model, *flags, ENABLE_TOOL_SEARCH="true")
