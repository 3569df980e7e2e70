"""The commands and their flags. Each imports what it needs only when it runs."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wherry.cli import describe
from wherry.cli.client import Json, any_server, running_server
from wherry.cli.terminal import note, say
from wherry.errors import RequestError, WherryError
from wherry.version import OLLAMA_API_VERSION, VERSION

app = typer.Typer(
    name="wherry",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _model_names(incomplete: str) -> list[str]:
    with suppress(WherryError), any_server() as client:
        names = (model["name"] for model in client.call("GET", "/api/tags")["models"])
        return [name for name in names if name.startswith(incomplete)]
    return []


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        say(f"wherry version is {VERSION} (Ollama API {OLLAMA_API_VERSION})")
        raise typer.Exit


Model = Annotated[str, Argument(metavar="MODEL", autocompletion=_model_names, show_default=False)]
Prefix = Annotated[str, Argument(metavar="[PREFIX]", show_default=False)]
Insecure = Annotated[bool, Option("--insecure", help="Use a registry over plain HTTP.")]


@app.callback()
def _wherry(
    version: Annotated[
        bool,
        Option("--version", "-v", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Runs language models on your own machine."""


@app.command("start", hidden=True)
@app.command()
def serve() -> None:
    """Start the server."""
    from wherry.api import server

    server.serve()


@app.command()
def run(
    model: Model,
    prompt: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", show_default=False)] = None,
    format: Annotated[str | None, Option(help="json, or a JSON schema.")] = None,
    keepalive: Annotated[str | None, Option(help="How long to stay loaded, such as 5m.")] = None,
    think: Annotated[
        str | None, Option(help="Alone, or =true, false, low, medium or high.")
    ] = None,
    hidethinking: Annotated[bool, Option("--hidethinking", help="Print the answer alone.")] = False,
    nowordwrap: Annotated[bool, Option("--nowordwrap", help="Do not break lines.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Show timings.")] = False,
    insecure: Insecure = False,
    dimensions: Annotated[int | None, Option(help="Cut embeddings to this length.")] = None,
    truncate: Annotated[str | None, Option(help="=false refuses a text too long to embed.")] = None,
) -> None:
    """Run a model: a name, a GGUF file, a folder of safetensors, or hf.co/USER/REPO[:QUANT]."""
    from wherry.cli import run as running
    from wherry.cli.answer import Asker

    text = running.read_prompt(prompt or [])
    fields = _given(format=_format(format), keep_alive=keepalive, think=_truth(think))
    embedding = _given(dimensions=dimensions, truncate=_truth(truncate))
    with any_server() as client:
        name, shown = running.find_model(client, model, insecure)
        asker = Asker(client, name, fields, {}, verbose, hidethinking, not nowordwrap)
        running.run(asker, shown, text, embedding)


def _given(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _truth(text: str | None) -> bool | str | None:
    return {"true": True, "false": False}.get(text.lower(), text) if text else None


def _format(text: str | None) -> object:
    import json

    try:
        return json.loads(text) if text and text.lstrip().startswith("{") else text
    except ValueError as error:
        raise RequestError(f"--format is neither json nor a JSON schema: {error}") from None


@app.command()
def create(
    name: Annotated[str, Argument(metavar="NAME", show_default=False)],
    file: Annotated[Path | None, Option("--file", "-f", help="The Modelfile.")] = None,
    quantize: Annotated[
        str | None, Option("--quantize", "-q", help="q8_0, q6_K, q4_K_M or q4_K_S.")
    ] = None,
) -> None:
    """Create a model from a Modelfile."""
    from wherry.cli import importing

    with any_server() as client:
        importing.create(client, name, file, quantize)


@app.command()
def show(
    model: Model,
    license: Annotated[bool, Option("--license", help="Only its license.")] = False,
    modelfile: Annotated[bool, Option("--modelfile", help="Only its Modelfile.")] = False,
    parameters: Annotated[bool, Option("--parameters", help="Only its parameters.")] = False,
    system: Annotated[bool, Option("--system", help="Only its system message.")] = False,
    template: Annotated[bool, Option("--template", help="Only its template.")] = False,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Also its keys and tensors.")] = False,
) -> None:
    """Describe a model."""
    flags = (license, modelfile, parameters, system, template)
    parts = [part for part, is_set in zip(describe.PARTS, flags, strict=True) if is_set]
    if len(parts) > 1:
        raise RequestError(f"give only one of --{' and --'.join(parts)}")
    with any_server() as client:
        shown = client.call("POST", "/api/show", {"model": model, "verbose": verbose})
    say(shown.get(parts[0], "") if parts else describe.summary(shown, verbose))


@app.command()
def pull(model: Model, insecure: Insecure = False) -> None:
    """Download a model from a registry or from Hugging Face."""
    _transfer("/api/pull", model, insecure)


@app.command()
def push(model: Model, insecure: Insecure = False) -> None:
    """Upload a model to a registry."""
    _transfer("/api/push", model, insecure)


def _transfer(path: str, model: str, insecure: bool) -> None:
    from wherry.cli.progress import follow

    with any_server() as client:
        follow(client.stream(path, {"model": model, "insecure": insecure}))


@app.command("ls", hidden=True)
@app.command("list")
def list_models(prefix: Prefix = "") -> None:
    """List the stored models."""
    with any_server() as client:
        say(describe.stored_table(client.call("GET", "/api/tags")["models"], prefix))


@app.command()
def ps(prefix: Prefix = "") -> None:
    """List the loaded models."""
    say(describe.loaded_table(running_server().call("GET", "/api/ps")["models"], prefix))


@app.command()
def stop(model: Model) -> None:
    """Unload a model."""
    running_server().call("POST", "/api/generate", {"model": model, "keep_alive": 0})


@app.command()
def bench(
    model: Model,
    url: Annotated[
        list[str] | None,
        Option(help="An Ollama or OpenAI server to time, as URL or URL#MODEL. May be repeated."),
    ] = None,
    parallel: Annotated[str, Option(help="The numbers of concurrent requests.")] = "1,4,16",
    prompt_tokens: Annotated[int, Option(min=16, help="About how long each prompt is.")] = 128,
    tokens: Annotated[int, Option(min=2, help="The most tokens in each reply.")] = 64,
    rounds: Annotated[int, Option(min=1, help="Servers take turns; medians are shown.")] = 3,
    long_prompt: Annotated[
        int, Option(min=0, help="Also time one stream while a prompt of this length is read.")
    ] = 0,
    api_key: Annotated[str | None, Option(help="Sent to every server.")] = None,
    json: Annotated[Path | None, Option(help="Write the results to this file.")] = None,
    chart: Annotated[Path | None, Option(help="Draw them in this SVG file.")] = None,
) -> None:
    """Time a model under load, on wherry or on other servers side by side."""
    from wherry.cli.bench import command

    workload = command.workload(parallel, prompt_tokens, tokens, rounds, long_prompt)
    command.bench(model, url or [], api_key, workload, json, chart)


@app.command()
def cp(
    source: Annotated[str, Argument(metavar="SOURCE", autocompletion=_model_names)],
    destination: Annotated[str, Argument(metavar="DESTINATION")],
) -> None:
    """Give a model a second name."""
    with any_server() as client:
        client.call("POST", "/api/copy", {"source": source, "destination": destination})
    say(f"copied '{source}' to '{destination}'")


@app.command()
def rm(
    models: Annotated[list[str], Argument(metavar="MODEL...", autocompletion=_model_names)],
) -> None:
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
    raise typer.Exit(int(has_failed))
