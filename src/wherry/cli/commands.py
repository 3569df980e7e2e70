"""The commands and their flags. Each imports what it needs only when it runs."""

import json
from contextlib import suppress
from pathlib import Path

import click
from click import argument, option

from wherry.cli import describe
from wherry.cli.client import Json, any_server, running_server
from wherry.cli.finding import find_model
from wherry.cli.terminal import note, say
from wherry.config import Config
from wherry.errors import RequestError, WherryError
from wherry.version import OLLAMA_API_VERSION, VERSION

_ALIASES = {"ls": "list", "start": "serve"}
_FILE = click.Path(path_type=Path)


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _ALIASES.get(cmd_name, cmd_name))


def _model_names(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    with suppress(WherryError), any_server() as client:
        names = (model["name"] for model in client.call("GET", "/api/tags")["models"])
        return [name for name in names if name.startswith(incomplete)]
    return []


_model = argument("model", shell_complete=_model_names)
_prefix = argument("prefix", default="")
_insecure = option("--insecure", is_flag=True, help="Use a registry over plain HTTP.")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    VERSION,
    "-v",
    "--version",
    message=f"wherry version is {VERSION} (Ollama API {OLLAMA_API_VERSION})",
)
def app() -> None:
    """Runs language models on your own machine."""


@app.command()
@option(
    "--ray",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run models on Ray Serve: on the cluster at HOST:PORT or auto, or on a Ray of its own.",
)
@option("--replicas", type=click.IntRange(1, 1024), help="One for each GPU or node, if not given.")
def serve(ray: str | None, replicas: int | None) -> None:
    """Start the server."""
    from wherry.api import server

    if replicas and not ray:
        raise RequestError(
            "--replicas needs --ray; one server already answers many requests at once"
        )
    server.serve(Config.from_env(), ray, replicas)


@app.command(short_help="Run a model.")
@_model
@argument("prompt", nargs=-1)
@option("--format", help="json, or a JSON schema.")
@option("--keepalive", help="How long to stay loaded, such as 5m.")
@option("--think", metavar="[=LEVEL]", help="Alone, or =true, false, low, medium or high.")
@option("--hidethinking", is_flag=True, help="Print the answer alone.")
@option("--nowordwrap", is_flag=True, help="Do not break lines.")
@option("--verbose", is_flag=True, help="Show timings.")
@_insecure
@option("--dimensions", type=int, help="Cut embeddings to this length.")
@option("--truncate", type=bool, metavar="[=false]", help="Cut a text that is too long, or refuse.")
@option(
    "--shift", type=bool, metavar="[=false]", help="Let a reply outgrow the context, and forget."
)
def run(
    model: str,
    prompt: tuple[str, ...],
    format: str | None,
    keepalive: str | None,
    think: str | None,
    hidethinking: bool,
    nowordwrap: bool,
    verbose: bool,
    insecure: bool,
    dimensions: int | None,
    truncate: bool | None,
    shift: bool | None,
) -> None:
    """Run a model: a name, a GGUF file, a folder of safetensors, or hf.co/USER/REPO[:QUANT]."""
    from wherry.cli import run as running
    from wherry.cli.chat_client import ChatClient

    text = running.read_prompt(list(prompt))
    level = {"true": True, "false": False}.get(think.lower(), think) if think else None
    fields = _given(format=_format(format), keep_alive=keepalive, think=level)
    fields |= _given(truncate=truncate, shift=shift)
    with any_server() as client:
        name, shown = find_model(client, model, insecure)
        chat_client = ChatClient(client, name, fields, {}, verbose, hidethinking, not nowordwrap)
        running.run(chat_client, shown, text, " ".join(filter(None, prompt)), dimensions)


def _given(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _format(text: str | None) -> object:
    try:
        return json.loads(text) if text and text.lstrip().startswith("{") else text
    except ValueError as error:
        raise RequestError(f"--format is neither json nor a JSON schema: {error}") from None


@app.command()
@argument("name")
@option("--file", "-f", type=_FILE, help="The Modelfile.")
@option("--quantize", "-q", help="q8_0, q6_K, q4_K_M or q4_K_S.")
def create(name: str, file: Path | None, quantize: str | None) -> None:
    """Create a model from a Modelfile."""
    from wherry.cli import importing

    with any_server() as client:
        importing.create(client, name, file, quantize)


@app.command()
@_model
@option("--license", is_flag=True, help="Only its license.")
@option("--modelfile", is_flag=True, help="Only its Modelfile.")
@option("--parameters", is_flag=True, help="Only its parameters.")
@option("--system", is_flag=True, help="Only its system message.")
@option("--template", is_flag=True, help="Only its template.")
@option("--verbose", "-v", is_flag=True, help="Also its keys and tensors.")
def show(model: str, verbose: bool, **flags: bool) -> None:
    """Describe a model."""
    parts = [part for part, is_set in flags.items() if is_set]
    if len(parts) > 1:
        raise RequestError(f"give only one of --{' and --'.join(parts)}")
    with any_server() as client:
        shown = client.call("POST", "/api/show", {"model": model, "verbose": verbose})
    say(shown.get(parts[0], "") if parts else describe.summary(shown, verbose))


@app.command()
@_model
@_insecure
def pull(model: str, insecure: bool) -> None:
    """Download a model from a registry or from Hugging Face."""
    _transfer("/api/pull", model, insecure)


@app.command()
@_model
@_insecure
def push(model: str, insecure: bool) -> None:
    """Upload a model to a registry."""
    _transfer("/api/push", model, insecure)


def _transfer(path: str, model: str, insecure: bool) -> None:
    from wherry.cli.progress import follow

    with any_server() as client:
        follow(client.stream(path, {"model": model, "insecure": insecure}))


@app.command("list")
@_prefix
def list_models(prefix: str) -> None:
    """List the stored models."""
    with any_server() as client:
        say(describe.stored_table(client.call("GET", "/api/tags")["models"], prefix))


@app.command()
@_prefix
@option("--verbose", "-v", is_flag=True, help="Also each one's process, requests and memory.")
def ps(prefix: str, verbose: bool) -> None:
    """List the loaded models."""
    say(describe.loaded_table(running_server().call("GET", "/api/ps")["models"], prefix, verbose))


@app.command(short_help="Show where a request's time goes.")
@argument("model_or_id", required=False, shell_complete=_model_names)
@argument("prompt", nargs=-1)
@option(
    "--tokens", type=click.IntRange(1), default=64, help="The most in the reply; 64 if not given."
)
@option("--out", type=_FILE, help="Also write a file that Perfetto opens.")
@option("--list", "lists", is_flag=True, help="List the recent requests instead.")
def trace(
    model_or_id: str | None, prompt: tuple[str, ...], tokens: int, out: Path | None, lists: bool
) -> None:
    """Send a prompt and show where its time goes, or show a request by its or its response's id."""
    from wherry.cli.trace import command

    if lists == bool(model_or_id) or (lists and out):
        raise RequestError("give a model and a prompt, a request's id, or --list alone")
    if model_or_id:
        command.trace(model_or_id, list(prompt), tokens, out)
    else:
        command.list_traces()


@app.command(short_help="Show the memory and speed to expect.")
@_model
@option("--ctx", type=click.IntRange(0, 2**31), default=0, help="The tokens in each request.")
@option("--parallel", type=click.IntRange(1, 1024), default=1, help="The requests at once.")
@option(
    "--vram", multiple=True, help="Plan for a GPU with this much free, such as 12GB. May repeat."
)
@_insecure
def plan(model: str, ctx: int, parallel: int, vram: tuple[str, ...], insecure: bool) -> None:
    """Show the memory and speed to expect of a model or a GGUF file, without pulling or loading."""
    from wherry.cli import plan as planning

    planning.plan(model, ctx, parallel, vram, insecure)


@app.command(short_help="Measure how well a model predicts a text.")
@_model
@argument("file", type=_FILE)
@option("--against", shell_complete=_model_names, help="The same model, at a finer precision.")
@option("--ctx", type=click.IntRange(8), help="The tokens in a window; 512 if not given.")
@option("--tokens", type=click.IntRange(1), help="Score only the first so many.")
def perplexity(
    model: str, file: Path, against: str | None, ctx: int | None, tokens: int | None
) -> None:
    """Measure a model's perplexity on a text, and with --against what its quantization costs."""
    from wherry.cli import perplexity as measuring

    measuring.perplexity([model, against] if against else [model], file, ctx, tokens)


@app.command(short_help="Answer a file of requests.")
@option("--input", "-i", "source", type=_FILE, required=True, help="A request on each line.")
@option("--output", "-o", "target", type=_FILE, required=True, help="Results are added to it.")
@option("--parallel", type=click.IntRange(1, 512), default=96, help="At once; 96 if not given.")
def batch(source: Path, target: Path, parallel: int) -> None:
    """Answer a file in OpenAI's batch format. The same command goes on after an interruption."""
    from wherry.cli.batch import command

    command.batch(source, target, parallel)


@app.command(short_help="Start a coding agent.")
@argument("agent", type=click.Choice(["claude", "codex", "opencode"]))
@argument("arguments", nargs=-1)
@option("--model", shell_complete=_model_names, help="It is pulled if absent.")
def launch(agent: str, arguments: tuple[str, ...], model: str | None) -> None:
    """Start a coding agent against this server. What follows -- is passed to it."""
    from wherry.cli import launch as launching

    raise SystemExit(launching.launch(agent, model, arguments))


@app.command("help")
@argument("command", required=False)
@click.pass_context
def show_help(context: click.Context, command: str | None) -> None:
    """Describe a command, or list them all."""
    app([*filter(None, [command]), "--help"], context.find_root().info_name, standalone_mode=False)


@app.command()
def report() -> None:
    """Describe, check and time this machine's processor and GPUs, for a bug report."""
    from wherry.cli import report as reporting

    reporting.report()


@app.command()
@_model
def stop(model: str) -> None:
    """Unload a model."""
    running_server().call("POST", "/api/generate", {"model": model, "keep_alive": 0})


@app.command()
@argument("source", shell_complete=_model_names)
@argument("destination")
def cp(source: str, destination: str) -> None:
    """Give a model a second name."""
    with any_server() as client:
        client.call("POST", "/api/copy", {"source": source, "destination": destination})
    say(f"copied '{source}' to '{destination}'")


@app.command()
@argument("models", nargs=-1, required=True, shell_complete=_model_names)
def rm(models: tuple[str, ...]) -> None:
    """Remove models."""
    has_failed = False
    with any_server() as client:
        for model in models:
            try:
                client.call("DELETE", "/api/delete", {"model": model})
                say(f"deleted '{model}'")
            except WherryError as error:
                note(f"Error: {error}")
                has_failed = True
    raise SystemExit(int(has_failed))


@app.command(context_settings={"show_default": True})
@_model
@option("--url", multiple=True, help="An Ollama or OpenAI server, as URL or URL#MODEL. May repeat.")
@option("--parallel", default="1,4,16", help="The numbers of concurrent requests.")
@option("--prompt-tokens", type=click.IntRange(16), default=128, help="About each prompt's length.")
@option("--tokens", type=click.IntRange(2), default=64, help="The most tokens in each reply.")
@option("--rounds", type=click.IntRange(1), default=3, help="Servers take turns; medians count.")
@option("--long-prompt", type=click.IntRange(0), default=0, help="Also time a stream beside one.")
@option("--api-key", help="Sent to every server.")
@option("--json", "json_path", type=_FILE, help="Write the results to this file.")
@option("--chart", type=_FILE, help="Draw them in this SVG file.")
def bench(
    model: str,
    url: tuple[str, ...],
    parallel: str,
    api_key: str | None,
    json_path: Path | None,
    chart: Path | None,
    **sizes: int,
) -> None:
    """Time a model under load, here or on other servers."""
    from wherry.cli.bench import command

    command.bench(model, list(url), api_key, command.workload(parallel, **sizes), json_path, chart)


@app.command(short_help="Print a script for shell completion.")
@argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script for shell completion. In ~/.bashrc: eval "$(wherry completion bash)"."""
    from click.shell_completion import shell_complete

    shell_complete(app, {}, "wherry", "_WHERRY_COMPLETE", f"{shell}_source")
