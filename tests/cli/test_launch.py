"""What each agent is started with. tools/try-agents starts the real ones."""

import json
import sys
import tomllib

import pytest

from support.server import AGENT_TEMPLATE, Server, run_cli

pytestmark = pytest.mark.posix
AGENT = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    for name in ("claude", "codex", "opencode"):
        (folder / name).write_text(AGENT)
        (folder / name).chmod(0o755)
    with Server(folder / "server", WHERRY_API_KEY="sesame") as server:
        server.scripted("a", name="plain")
        server.create("plain", "coder", template=AGENT_TEMPLATE, parameters={"num_ctx": 1000})

        def run(*arguments, **env):
            env = server.env | {"PATH": str(folder), "HOME": str(folder / "home")} | env
            done = run_cli("launch", *arguments, env=env)
            assert not (folder / "home").exists()
            return json.loads(done.stdout) if done.returncode == 7 else done.stderr.decode()

        run.url = server.url
        yield run


def test_claude_code(launch):
    flags, env = launch("claude", "--", "-p", "--think", ANTHROPIC_API_KEY="the user's own")
    assert flags == ["--model", "coder:latest", "-p", "--think"]
    assert (env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"]) == (launch.url, "sesame")
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "1000" and not env["ANTHROPIC_API_KEY"]
    names = {env[f"ANTHROPIC_DEFAULT_{size}_MODEL"] for size in ("HAIKU", "SONNET", "OPUS")}
    assert names == {"coder:latest"}


def test_codex(launch):
    flags, env = launch("codex", "--model", "Coder")
    settings = tomllib.loads("\n".join(flags[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == ("Coder", 1000)
    assert (provider["base_url"], env[provider["env_key"]]) == (f"{launch.url}/v1", "sesame")
    assert "sesame" not in " ".join(flags)


def test_opencode(launch):
    own = json.dumps({"theme": "sea", "provider": {"other": {}}})
    _, env = launch("opencode", "--model", "coder", OPENCODE_CONFIG_CONTENT=own)
    settings = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    assert settings["model"] == settings["small_model"] == "wherry/coder"
    assert settings["theme"] == "sea" and settings["provider"].keys() == {"other", "wherry"}
    assert settings["provider"]["wherry"]["models"]["coder"]["limit"]["context"] == 1000


def test_what_is_lacking_is_named(launch):
    assert "cannot call tools" in launch("codex", "--model", "plain")
    assert "npm install -g @openai/codex" in launch("codex", PATH="")
