"""`wherry launch`: starts a coding agent against this server, and changes none of its files."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import click

from wherry.cli.chat_client import warn_of
from wherry.cli.client import Client, Json, any_server
from wherry.cli.finding import find_model
from wherry.cli.terminal import note, table
from wherry.errors import RequestError

_KEY = "WHERRY_AGENT_KEY"
_FOR_CMD = re.compile("[&|<>^%\r\n]")
_MOST_OUTPUT = 32_000
# An agent's own first prompt takes up to 13,000 tokens.
_LEAST_CONTEXT = 32_768
_CLAUDES_MODELS = (
    *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")),
    *("ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"),
)


class _Target(NamedTuple):
    url: str
    key: str
    model: str
    context: int
    capabilities: list[str]

    @property
    def output(self) -> int:
        return min(_MOST_OUTPUT, self.context // 4)


# An agent's first arguments, and its environment. Other users can see the first, so it has no key.
_Start = tuple[list[str], dict[str, str]]


def _claude(target: _Target) -> _Start:
    return ["--model", target.model], {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        **dict.fromkeys(_CLAUDES_MODELS, target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
    }


def _codex(target: _Target) -> _Start:
    provider = {"name": "wherry", "base_url": f"{target.url}/v1", "wire_api": "responses"}
    settings = {
        "model": target.model,
        "review_model": target.model,
        "model_context_window": target.context,
        "model_provider": "wherry",
        **{f"model_providers.wherry.{k}": v for k, v in (provider | {"env_key": _KEY}).items()},
    }
    flags = (("-c", f"{key}={json.dumps(value)}") for key, value in settings.items())
    return [word for flag in flags for word in flag], {_KEY: target.key}


def _opencode(target: _Target) -> _Start:
    variable, name = "OPENCODE_CONFIG_CONTENT", f"wherry/{target.model}"
    model: Json = {"limit": {"context": target.context, "output": target.output}}
    model["reasoning"] = "thinking" in target.capabilities
    if "vision" in target.capabilities:
        model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{_KEY}}}"},
        "models": {target.model: model},
    }
    try:
        own = dict(json.loads(os.environ.get(variable) or "{}"))
        providers = {**own.get("provider", {}), "wherry": provider}
    except (ValueError, TypeError):
        raise RequestError(f"{variable} is not a JSON object; correct or unset it") from None
    settings = own | {"model": name, "small_model": name, "provider": providers}
    return [], {variable: json.dumps(settings), _KEY: target.key}


# Each with its package on npm.
_AGENTS: dict[str, tuple[Callable[[_Target], _Start], str]] = {
    "claude": (_claude, "@anthropic-ai/claude-code"),
    "codex": (_codex, "@openai/codex"),
    "opencode": (_opencode, "opencode-ai"),
}


def launch(agent: str, model: str | None, arguments: tuple[str, ...]) -> int:
    start, package = _AGENTS[agent]
    if not (program := shutil.which(agent)):
        raise RequestError(f"{agent} is not on the PATH; install it: npm install -g {package}")
    if program.lower().endswith((".cmd", ".bat")) and any(map(_FOR_CMD.search, arguments)):
        raise RequestError(
            f"Windows runs {program} through cmd, which would act on a character of these "
            "arguments; leave out & | < > ^ % and line breaks, or type that text into the agent"
        )
    with any_server() as client:
        target = _target(client, model or _chosen_model(client))
        note(f"Starting {agent} with {target.model}, and a context of {target.context} tokens")
        if target.context < _LEAST_CONTEXT:
            note(
                "Warning: that leaves an agent little room; raise num_ctx, or choose another model"
            )
        flags, env = start(target)
        # Ctrl+C is for the agent. An ignored signal would be inherited, and a handler is not.
        signal.signal(signal.SIGINT, lambda *_: None)
        with subprocess.Popen([program, *flags, *arguments], env=os.environ | env) as process:
            signal.signal(signal.SIGTERM, lambda *_: process.terminate())
            status = process.wait()
    return status if status >= 0 else 128 - status


def _target(client: Client, model: str) -> _Target:
    """The model is loaded first, since its context depends on the memory that is then free."""
    name, shown = find_model(client, model)
    if "tools" not in shown["capabilities"]:
        raise RequestError(f"{name} cannot call tools; choose one for which wherry show lists them")
    warn_of(client.call("POST", "/api/generate", {"model": name}))
    full_name = client.call("GET", f"/api/traces/{client.last_request_id}")["model"]
    loaded = (m for m in client.call("GET", "/api/ps")["models"] if m["name"] == full_name)
    context = next((m["context_length"] for m in loaded), None)
    context = context or client.call("POST", "/api/plan", {"model": name})["context"]
    return _Target(client.address.url, client.key or "unused", name, context, shown["capabilities"])


def _chosen_model(client: Client) -> str:
    stored = client.call("GET", "/api/tags")["models"]
    names: list[str] = [m["name"] for m in stored if "tools" in m.get("capabilities", ())]
    if len(names) == 1:
        return names[0]
    if not names:
        raise RequestError("no stored model can call tools; name one to pull, as --model qwen3:8b")
    if not sys.stdin.isatty():
        raise RequestError(f"name a model with --model: {', '.join(names)}")
    note(*table(list(enumerate(names, 1))).splitlines())
    number: int = click.prompt("Model", 1, type=click.IntRange(1, len(names)), err=True)
    return names[number - 1]
