"""Measures how a server's time and memory grow when a request is ten times its usual size.

It starts a server of its own, on Linux. MODEL.gguf is any small chat model.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil

Body = dict[str, Any]
_TEMPLATE = (
    "{{ range .Tools }}{{ json . }}\n{{ end }}{{ range .Messages }}{{ .Role }}: {{ .Content }}\n"
    '{{ range .ToolCalls }}<call>{"name": "{{ .Function.Name }}", "arguments": '
    "{{ .Function.Arguments }}}</call>{{ end }}{{ end }}"
)


def _words(count: int) -> str:
    return " ".join(f"word{n % 997}" for n in range(count))


def _chat(messages: int = 1, **fields: object) -> Body:
    turns = [{"role": ("user", "assistant")[n % 2], "content": _words(50)} for n in range(messages)]
    return {"messages": turns, **fields}


def _schema(properties: int) -> Body:
    names = [f"field{n}" for n in range(properties)]
    return {
        "type": "object",
        "properties": {n: {"type": "string"} for n in names},
        "required": names,
    }


def _tools(count: int) -> list[Body]:
    return [{"function": {"name": f"tool{n}", "parameters": _schema(5)}} for n in range(count)]


# Each with its usual size. Prompts are cut to a short context, so that the model's part is small.
CASES: dict[str, tuple[str, int, Callable[[int], Body]]] = {
    "words in a prompt": ("generate", 30_000, lambda n: {"prompt": _words(n)}),
    "letters in one word": ("generate", 100_000, lambda n: {"prompt": "ab" * (n // 2)}),
    "control tokens typed": ("generate", 10_000, lambda n: {"prompt": "<|im_end|> " * n}),
    "messages, Jinja": ("chat", 301, _chat),
    "messages, Go": ("chat", 301, lambda n: _chat(n, model="go")),
    "tools": ("chat", 50, lambda n: _chat(model="go", tools=_tools(n))),
    "tools, one forced": (
        *("chat", 50),
        lambda n: _chat(model="go", tools=_tools(n), tool_choice="required"),
    ),
    "properties of a schema": ("chat", 100, lambda n: _chat(format=_schema(n))),
    "values of an enum": ("chat", 1000, lambda n: _chat(format={"enum": list(map(str, range(n)))})),
    "stop strings": ("chat", 100, lambda n: _chat(options={"stop": [f"\0{k}" for k in range(n)]})),
    "tokens to detokenize": ("detokenize", 100_000, lambda n: {"tokens": [500] * n}),
}


def _peak(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure(
    http: httpx.Client, server: psutil.Process, route: str, body: Body
) -> tuple[float, int]:
    """Seconds, and the most bytes that the server and its runners took beyond what they held."""
    options = {"num_ctx": 64, "num_predict": 4} | body.get("options", {})
    content = json.dumps(
        {"model": "jinja", "stream": False, "truncate": True} | body | {"options": options}
    )
    processes = [server, *server.children()]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before, started = sum(map(_peak, processes)), time.perf_counter()
    reply = http.post(f"/api/{route}", content=content)
    seconds = time.perf_counter() - started
    if not reply.is_success:
        sys.exit(reply.text)
    return seconds, sum(map(_peak, processes)) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model.absolute()
    wherry = [sys.executable, "-m", "wherry"]
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"http://127.0.0.1:{probe.getsockname()[1]}"
        env = os.environ | {"WHERRY_HOST": url, "WHERRY_MODELS": folder}
        for name, more in (("jinja", ""), ("go", f'TEMPLATE """{_TEMPLATE}"""')):
            Path(folder, "Modelfile").write_text(f"FROM {model}\n{more}")
            subprocess.run([*wherry, "create", name], env=env, cwd=folder, check=True)
        print(
            "| Of | Usual size | Seconds | MB | At ten times: seconds | MB |\n" + "|---" * 6 + "|"
        )
        for case, (route, usual, make) in CASES.items():
            # A new server each time, since one that has freed memory uses that again unseen.
            server = psutil.Popen([*wherry, "serve"], env=env, stderr=subprocess.DEVNULL)
            try:
                transport = httpx.HTTPTransport(retries=8)
                with httpx.Client(base_url=url, timeout=600, transport=transport) as http:
                    _, *costs = (
                        measure(http, server, route, make(n)) for n in (3, usual, 10 * usual)
                    )
            finally:
                server.terminate()
                server.wait()
            cells = " | ".join(f"{seconds:.2f} | {size / 1e6:.0f}" for seconds, size in costs)
            print(f"| {case} | {usual:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
