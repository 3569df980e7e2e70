"""The contract with Ollama's clients, and one store shared with the real Ollama."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.rays import server_on_own_ray
from support.server import WHERRY, Server, user
from support.shared import PEERS, SHARED

OLLAMA = [str(PEERS / "ollama/bin/ollama")]
CHAT, EMBED = PEERS / "models/smol-135m-q8_0.gguf", PEERS / "models/minilm-f16.gguf"
QUESTION = [user("What is the capital of France?")]
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
# Ollama 0.24 does not list these.
NEWER_DETAILS = ("context_length", "embedding_length", "runner")
SETTINGS = {
    "system": "Be brief.",
    "parameters": {"temperature": 0, "num_predict": 8, "stop": ["END"]},
}


@pytest.mark.parametrize("start", [Server, server_on_own_ray])
def test_the_compatibility_contract(tmp_path, start):
    with start(tmp_path) as server:
        env = {
            "COMPAT_URL": server.url,
            "COMPAT_CHAT_GGUF": str(CHAT),
            "COMPAT_EMBED_GGUF": str(EMBED),
            "COMPAT_CLI": str(Path(sys.executable).with_name("wherry")),
        }
        command = [sys.executable, "-m", "pytest", "-q", str(SHARED / "compat")]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
    assert "Traceback" not in server.log


def observed(server):
    shown = server.ok("/api/show", model="chat")
    reply = server.chat("chat", QUESTION)
    assert "Paris" in reply["message"]["content"]
    return {
        "listed": {
            name: (m["digest"], m["size"], m["details"] | dict.fromkeys(NEWER_DETAILS))
            for name, m in server.stored().items()
        },
        "shown": (shown["system"], sorted(shown["parameters"].splitlines()), shown["capabilities"]),
        "prompt": (server.render("chat", QUESTION), reply["prompt_eval_count"]),
    }, server.ok("/api/embed", model="embed", input="a boat")["embeddings"][0]


def test_ollama_runs_what_wherry_wrote(tmp_path, smol_folder, minilm_folder):
    with Server(tmp_path) as server:
        for name, folder, quantize in (
            ("base", smol_folder, "q4_K_M"),
            ("embed", minilm_folder, "f16"),
        ):
            (tmp_path / "Modelfile").write_text(f"FROM {folder}")
            assert server.cli("create", name, "-q", quantize, cwd=tmp_path).returncode == 0
        # Ollama 0.24 runs no Jinja.
        server.create("base", "chat", template=CHATML, **SETTINGS)
        ours, vector = observed(server)
    with Server(tmp_path, OLLAMA, OLLAMA_NO_CLOUD="1") as ollama:
        theirs, their_vector = observed(ollama)
    assert ours == theirs
    assert np.dot(vector, their_vector) > 0.999


def test_wherry_runs_what_ollama_wrote_in_place(tmp_path):
    store = tmp_path / ".ollama/models"
    with Server(tmp_path, OLLAMA, OLLAMA_NO_CLOUD="1", OLLAMA_MODELS=str(store)) as ollama:
        ollama.create(CHAT, "chat", **SETTINGS)
        ollama.create(EMBED, "embed")
        theirs, their_vector = observed(ollama)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    with Server(tmp_path, HOME=str(tmp_path), OLLAMA_MODELS="") as server:
        ours, vector = observed(server)
    assert ours == theirs
    assert np.dot(vector, their_vector) > 0.999
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    assert not (tmp_path / ".wherry/models").exists()


# It has the constructs of the templates that Ollama's library gives Qwen3 and Llama 3.1.
AGENT = """{{- $asked := -1 -}}
{{- range $n, $m := .Messages -}}{{- if eq $m.Role "user" }}{{ $asked = $n }}{{ end -}}{{- end }}
{{- if or .System .Tools }}S:{{ if .System }}
{{ .System }}
{{- end }}{{ range .Tools }}
{"type": "function", "function": {{ json .Function }}} {{ $.Tools }}
{{- range $name, $p := .Function.Parameters.Properties }} {{ $name }}={{ $p.Type }}
{{- "/" }}{{ toTypeScriptType $p }}/{{ $p.Description }}{{ end }}
{{- end }}
{{ end }}
{{- range $n, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $n)) 1 -}}
{{- if eq .Role "user" }}U:{{ .Content }}{{ if and $.Tools $last }} with tools{{ end }}
{{- if and $.IsThinkSet (eq $n $asked) }}
{{- if $.Think -}} {{ " " }}/on{{ else }} /off{{ end }}{{ end }}
{{ else if eq .Role "assistant" }}A:
{{ if (and $.IsThinkSet (and .Thinking (or $last (gt $n $asked)))) -}}
<think>{{ .Thinking }}</think>
{{ end -}}
{{ if .Content }}{{ .Content }}
{{- else if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>
{{- end }}{{ if not $last }}.{{ end }}
{{- else if eq .Role "tool" }}T:{{ .ToolName }}={{ .Content }}
{{ end }}
{{- if and (ne .Role "assistant") $last }}A:{{ if and $.IsThinkSet (not $.Think) -}}
<think></think>{{ end }}{{ end }}
{{- end }}"""


def test_an_agents_prompts_are_the_ones_that_ollama_renders(tmp_path):
    days = {"type": "array", "items": {"type": "integer"}}
    properties = {"city": {"type": "string", "description": "Où <&>", "enum": ["a"]}, "days": days}
    parameters = {"type": "object", "required": ["city"], "properties": properties}
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "description": "d", "parameters": parameters},
        }
    ]
    call = {"function": {"name": "f", "arguments": {"city": "é<", "days": [1, 2.5, None]}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        user("one"),
        {"role": "assistant", "thinking": "old", "content": "1"},
        user("two"),
        {"role": "assistant", "thinking": "new", "tool_calls": [call, call]},
        {"role": "tool", "tool_name": "f", "content": "rain"},
    ]
    found = []
    for name, command in (("ours", WHERRY), ("theirs", OLLAMA)):
        with Server(tmp_path / name, command, OLLAMA_NO_CLOUD="1") as server:
            model = server.create(CHAT, template=AGENT)
            prompts = [
                server.render(model, messages[first:last], tools=offered, think=think)
                for first, last in ((0, 2), (1, 3), (0, 4), (0, 6))
                for offered, think in ((tools, None), ([], False))
            ]
            found.append([sorted(server.ok("/api/show", model=model)["capabilities"]), *prompts])
    for ours, theirs in zip(*found, strict=True):
        assert ours == theirs
