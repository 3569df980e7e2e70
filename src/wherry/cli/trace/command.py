"""Fetches a trace, of a new request or of an earlier one, and shows it."""

import json
import re
from pathlib import Path

from wherry.cli.chat_client import warn_of
from wherry.cli.client import Client, Json, any_server, running_server
from wherry.cli.finding import find_model
from wherry.cli.run import read_prompt
from wherry.cli.terminal import say
from wherry.cli.trace import report
from wherry.cli.trace.perfetto import perfetto_events
from wherry.cli.trace.verdicts import verdicts
from wherry.errors import RequestError
from wherry.system.files import check_writable, write_atomically

_LISTED = 20


def trace(subject: str, words: list[str], tokens: int, out: Path | None) -> None:
    if out:
        check_writable(out)
    if not words and re.fullmatch("([a-z]+[-_])?[0-9a-f]{16}", subject):
        _show(running_server(), subject, out)
        return
    if not (prompt := read_prompt(words)):
        raise RequestError("give a prompt after the model, or a request's id in its place")
    with any_server() as client:
        name, shown = find_model(client, subject)
        client.headers["X-Wherry-Trace"] = "prompt, kernels"
        if "completion" in shown["capabilities"]:
            body = {"prompt": prompt, "stream": False, "options": {"num_predict": tokens}}
            reply = client.call("POST", "/api/generate", {"model": name, **body})
        else:
            reply = client.call("POST", "/api/embed", {"model": name, "input": prompt})
        warn_of(reply)
        _show(
            client,
            client.last_request_id,
            out,
            reply.get("thinking", "") + reply.get("response", ""),
        )


def list_traces() -> None:
    say(report.listing(running_server().call("GET", f"/api/traces?limit={_LISTED}")["traces"]))


def _show(client: Client, id: str, out: Path | None, reply: str = "") -> None:
    found: Json = client.call("GET", f"/api/traces/{id}")
    if out:
        write_atomically(out, json.dumps(perfetto_events(found)).encode())
    for section in report.sections(found, reply):
        say(section + "\n")
    has_steps = any("steps" in phase["facts"] for phase in found["phases"])
    say("\n".join(verdicts(found, client.call("GET", "/api/limits") if has_steps else None)))
