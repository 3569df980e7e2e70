"""A model is exported as a Modelfile, perhaps edited, and made again."""

import json
import re

import pytest

from support.ggufs import CHATML
from support.server import digest, user

EDIT = 'TEMPLATE "EDITED {{ .Prompt }}"\n'
# As version 1 of the store has it beside the Jinja template CHATML, but for its last part.
STAND_IN = "{{/* for Ollama: wherry uses the model file's own template */}}GO {{ .Prompt }}"


def made_again(server, model, folder, edit=lambda text: text):
    text = server.ok("/api/show", model=model)["modelfile"]
    (folder / "Modelfile").write_bytes(edit(text).encode())
    done = server.cli("create", f"{model}-again", cwd=folder)
    assert done.returncode == 0, done.stderr
    return f"{model}-again"


def with_layer(server, model, kind, data):
    """A copy with one more layer, as another program would store it."""
    folder = server.folder / "models/manifests/registry.ollama.ai/library"
    manifest = json.loads((folder / model / "latest").read_text())
    server.http.post(f"/api/blobs/{digest(data)}", content=data)
    layer = {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest(data)}
    manifest["layers"].append(layer | {"size": len(data)})
    (folder / f"{model}-{kind}").mkdir()
    (folder / f"{model}-{kind}/latest").write_text(json.dumps(manifest))
    return f"{model}-{kind}"


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"k": 1}}}]}


@pytest.mark.parametrize(
    "fields",
    [
        {"system": 'Say "hi".\nTwice.', "license": ["A", "B\n"], "messages": [user("q")]},
        {"system": 'a """\nPARAMETER seed 1\nSYSTEM """b', "license": ["A\r\n", "B"]},
        {"messages": [user("q"), CALL, {"role": "tool", "content": "r"}]},
    ],
)
def test_an_export_makes_the_same_model(server, tmp_path, fields):
    model = server.scripted("a", parameters={"stop": ["\n", " x", "'y'"]}, **fields)
    again = made_again(server, model, tmp_path)
    first, second = (server.ok("/api/show", model=name) for name in (model, again))
    assert all(first[key] == second[key] for key in ("template", "parameters", *fields))
    assert server.render(model, [user("x")]) == server.render(again, [user("x")])
    assert ('{"k": 1}' in server.render(again, [user("x")])) == (CALL in fields.get("messages", []))


@pytest.mark.parametrize("fields", [{}, {"template": "OLD {{ .Prompt }}"}, {"renderer": "gemma4"}])
def test_an_edited_template_takes_effect(server, tmp_path, fields):
    def edit(text):
        return re.sub("(?m)^TEMPLATE .*\n", "", text) + EDIT

    edited = made_again(server, server.scripted("a", **fields), tmp_path, edit)
    assert server.render(edited, [user("q")]) == "EDITED q"


def test_an_empty_value_takes_the_parents_away(server):
    parent = server.scripted("a", system="Ahoy.", template="{{ .System }}|{{ .Prompt }}")
    assert server.render(server.create(parent, system=""), [user("q")]) == "|q"


def test_a_model_with_version_1s_template_for_ollama_answers_as_before(server, tmp_path):
    model = server.scripted("a")
    old, wanted = (
        with_layer(server, model, "template", STAND_IN.encode()),
        server.render(model, [user("q")]),
    )
    for name in (old, server.create(old), made_again(server, old, tmp_path)):
        assert server.render(name, [user("q")]) == wanted
        assert server.ok("/api/show", model=name)["template"] == CHATML
    assert server.render(server.create(old, template=STAND_IN), [user("q")]) == "GO q"


def test_a_model_never_runs_without_its_adapter(server):
    server.generate(base := server.scripted("a"))
    tuned = with_layer(server, base, "adapter", b"an adapter")
    for prompt in ("x", ""):
        assert "adapter" in server.refusal("/api/generate", model=tuned, prompt=prompt)
