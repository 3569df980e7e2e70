"""What there is: /api/tags, /api/show and /api/version."""

import asyncio
import json
from contextlib import suppress

from starlette.responses import PlainTextResponse, Response

from wherry.api.asking import read_model
from wherry.api.exchange import Exchange
from wherry.api.ollama.wire import ModelBody, details, present
from wherry.errors import WherryError
from wherry.messages import Json
from wherry.options import whole_if_possible
from wherry.runner.profile import Profile
from wherry.store.modelfile import Modelfile, flat_parameters, format_modelfile
from wherry.store.store import Store
from wherry.store.stored import StoredModel
from wherry.text.formats import PASS_THROUGH
from wherry.version import OLLAMA_API_VERSION, VERSION
from wherry.weights.gguf_file import open_parts

# Longer lists, such as the vocabulary, are left out unless they are asked for.
_SHORT_LIST = 5
# The layers that a Modelfile has a command for.
_SPELT = ("model", "draft", "template", "system", "params", "license", "messages")


class _Show(ModelBody, kw_only=True):
    verbose: bool = False


async def root(_: Exchange) -> Response:
    # Health checks look for the first three words.
    return PlainTextResponse(f"Ollama is running (as wherry {VERSION})")


async def version(_: Exchange) -> Json:
    return {"version": OLLAMA_API_VERSION, "wherry": VERSION}


async def status(_: Exchange) -> Json:
    return {"cloud": {"disabled": True, "source": "config"}}


async def tags(exchange: Exchange) -> Json:
    return {"models": await asyncio.to_thread(lambda: list(map(_entry, exchange.store.all())))}


async def show(exchange: Exchange) -> Json:
    body = await exchange.body(_Show)
    return await asyncio.to_thread(_described, exchange.store, body)


def _entry(model: StoredModel) -> Json:
    name, capabilities, sizes = str(model.name), [], {}
    with suppress(WherryError, OSError):  # A model whose weights are damaged is still listed.
        profile = Profile.of(model)
        capabilities, sizes = profile.capabilities, profile.header.sizes
    stated = {key: model.config.get(key) for key in ("context_length", "embedding_length")}
    return {
        "name": name,
        "model": name,
        "size": model.size,
        "digest": model.digest,
        "modified_at": model.modified.isoformat(),
        "details": details(model.config) | sizes | present(**stated, runner=model.runner),
        **present(capabilities=capabilities),
    }


def _described(store: Store, body: _Show) -> Json:
    model, profile = read_model(store, body.model)
    file = open_parts(profile.weights, profile.label)
    parameters = (
        f"{name:<30} {json.dumps(whole_if_possible(value), ensure_ascii=False)}"
        for name, value in flat_parameters(model.parameters)
    )
    info = {
        key: []
        if isinstance(value, list) and len(value) > _SHORT_LIST and not body.verbose
        else value
        for key, value in file.metadata.values.items()
    }
    jinja = info.pop("tokenizer.chat_template", None)
    return {
        "modelfile": format_modelfile(_modelfile(model, profile), str(model.name)),
        "template": profile.go_template or jinja or model.template or PASS_THROUGH,
        **present(
            parameters="\n".join(parameters),
            system=model.system,
            license="\n".join(model.licenses),
            messages=model.message_entries,
            requires=model.config.get("requires"),
        ),
        "details": details(model.config, model.weights.parent),
        "model_info": dict(
            sorted((info | {"general.parameter_count": file.parameter_count}).items())
        ),
        "tensors": [
            {"name": name, "type": weight.format.name, "shape": weight.shape[::-1]}
            for name, weight in file.weights.items()
        ],
        "capabilities": profile.capabilities,
        "modified_at": model.modified.isoformat(),
    }


def _modelfile(model: StoredModel, profile: Profile) -> Modelfile:
    """It has no source if the model holds more than a Modelfile can say, such as an adapter."""
    is_plain = not any(m.tool_calls or m.thinking for m in model.messages)
    messages = [{"role": m.role, "content": m.content} for m in model.messages if is_plain]
    fields = {key: model.config.get(key) for key in ("renderer", "parser", "requires")} | {
        "template": PASS_THROUGH if profile.renderer else profile.go_template,
        "draft": "".join(map(str, profile.draft[:1])),
        "capabilities": model.declared_capabilities,
        "system": model.system,
        "license": model.licenses,
        "parameters": model.parameters,
        "messages": messages,
    }
    if len(profile.weights) > 1 or len(profile.draft) > 1:
        return Modelfile("", fields | {"draft": ""})
    is_spelt = is_plain and all(layer.kind in _SPELT for layer in model.manifest.model_layers)
    return Modelfile(str(profile.weights[0]) if is_spelt else "", fields)
