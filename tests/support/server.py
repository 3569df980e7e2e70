"""A real server in a process of its own, and the real command line."""

import hashlib
import itertools
import json
import os
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

WHERRY = [sys.executable, "-m", "wherry"]
# Calls are written as <call>{...}</call>, and thinking as <think>...</think>.
AGENT_TEMPLATE = (
    "{{ range .Tools }}tool {{ json . }}\n{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }} "
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}{{ if .ToolCalls }}"
    '<call>{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": '
    "{{ .Function.Arguments }}}{{ end }}</call>{{ end }}<|im_end|>{{ end }}<|im_start|>"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def loopback_only(folder):
    """An environment in which Python reaches no other host, and notes attempts in `refused`."""
    guard = Path(__file__).with_name("loopback")
    return {"PYTHONPATH": str(guard), "REFUSED_HOSTS": str(folder / "refused")}


def wait_until(check, seconds=60):
    deadline = time.perf_counter() + seconds
    while not (result := check()):
        assert time.perf_counter() < deadline, "it never happened"
        time.sleep(0.03)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def user(text):
    return {"role": "user", "content": text}


def events(response):
    assert response.status_code == 200, response.text
    lines = (line[6:] for line in response.text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def run_cli(*arguments, env, stdin="", cwd=None):
    return subprocess.run(
        [*WHERRY, *map(str, arguments)],
        input=stdin if isinstance(stdin, bytes) else stdin.encode(),
        capture_output=True,
        env=os.environ | env,
        cwd=cwd,
        timeout=200,
    )


class Server:
    def __init__(self, folder, command=WHERRY, flags=(), url=None, **env):
        self.folder, self._names = folder, itertools.count()
        folder.mkdir(exist_ok=True)
        certificate, key = env.get("WHERRY_TLS_CERT"), env.get("WHERRY_API_KEY")
        self.url = url or f"{'https' if certificate else 'http'}://127.0.0.1:{free_port()}"
        self.env = {"OLLAMA_HOST": self.url, "OLLAMA_MODELS": str(folder / "models"), **env}
        self.http = httpx.Client(
            base_url=self.url,
            timeout=120,
            trust_env=False,
            headers={"x-api-key": key} if key else {},
            verify=ssl.create_default_context(cafile=certificate) if certificate else True,
        )
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *flags], env=os.environ | self.env, stdout=log, stderr=log
            )
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/").is_success
        except httpx.ConnectError:
            return False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text("utf-8", "replace")

    @property
    def serving(self):
        """On Windows, a virtual environment's Python only launches the one that serves."""
        process = psutil.Process(self.process.pid)
        is_launcher = sys.platform == "win32" and sys.prefix != sys.base_prefix
        return process.children()[0] if is_launcher else process

    @property
    def runners(self):
        return self.serving.children()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        response = self.post(path, **body)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        return error if isinstance(error, str) else error["message"]

    def lines(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.content.splitlines()]

    def generate(self, model, prompt="hello", **body):
        return self.ok("/api/generate", model=model, prompt=prompt, stream=False, **body)

    def chat(self, model, messages, **body):
        return self.ok("/api/chat", model=model, messages=messages, stream=False, **body)

    def render(self, model, messages, **body):
        reply = self.chat(model, messages, _debug_render_only=True, **body)
        return reply["_debug_info"]["rendered_template"]

    def upload(self, path):
        data = path.read_bytes()
        assert self.http.post(f"/api/blobs/{digest(data)}", content=data).is_success
        return digest(data)

    def create(self, source, name=None, **fields):
        """From a GGUF file, or from a stored model."""
        name = name or f"m{next(self._names)}"
        origin = (
            {"from": source}
            if isinstance(source, str)
            else {"files": {"m.gguf": self.upload(source)}}
        )
        assert (
            self.ok("/api/create", model=name, stream=False, **origin, **fields)["status"]
            == "success"
        )
        return name

    def scripted(self, *script, loops=False, keys=None, **fields):
        from support.ggufs import scripted_llama

        path = scripted_llama(self.folder / "scripted.gguf", script, loops, **keys or {})
        parameters = {"temperature": 0, "repeat_penalty": 1} | fields.pop("parameters", {})
        return self.create(path, parameters=parameters, **fields)

    def stored(self):
        return {
            m["name"].removesuffix(":latest"): m
            for m in self.http.get("/api/tags").json()["models"]
        }

    def loaded(self):
        return {
            m["name"].removesuffix(":latest"): m for m in self.http.get("/api/ps").json()["models"]
        }

    def blob_of(self, model):
        modelfile = self.ok("/api/show", model=model)["modelfile"]
        return Path(next(line[5:] for line in modelfile.splitlines() if line.startswith("FROM ")))

    def cli(self, *arguments, **settings):
        return run_cli(*arguments, env=self.env, **settings)
