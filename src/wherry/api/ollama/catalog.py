"""What there is: /api/tags, /api/show and /api/version."""

import asyncio
import json

from starlette.responses import PlainTextResponse, Response

from wherry.api.asking import read_model
from wherry.api.exchange import Exchange
from wherry.api.ollama.wire import ModelBody, details, present
from wherry.messages import Json
from wherry.options import whole_if_possible
from wherry.store.modelfile import Modelfile, flat_parameters, format_modelfile
from wherry.store.store import Store
from wherry.store.stored import StoredModel
from wherry.text.formats import PASS_THROUGH, is_stand_in
from wherry.version import OLLAMA_API_VERSION, VERSION
from wherry.weights.gguf_file import open_gguf

# Longer lists, such as the vocabulary, are left out unless they are asked for.
_SHORT_LIST = 5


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
    models = await asyncio.to_thread(exchange.store.all)
    return {"models": [_entry(m) | {"modified_at": m.modified.isoformat()} for m in models]}


async def show(exchange: Exchange) -> Json:
    body = await exchange.body(_Show)
    return await asyncio.to_thread(_described, exchange.store, body)


def _entry(model: StoredModel) -> Json:
    name = str(model.name)
    return {
        "name": name,
        "model": name,
        "size": model.size,
        "digest": model.digest,
        "details": details(model.config),
    }


def _described(store: Store, body: _Show) -> Json:
    model, profile = read_model(store, body.model)
    file = open_gguf(profile.weights, profile.label)
    messages = [{"role": m.role, "content": m.content} for m in model.messages]
    fields = {key: model.config.get(key) for key in ("renderer", "parser", "requires")} | {
        "template": model.template,
        "draft": str(model.draft_path or ""),
        "system": model.system,
        "license": model.licenses,
        "parameters": model.parameters,
        "messages": messages,
    }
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
    uses_jinja = jinja and (not profile.go_template or is_stand_in(profile.go_template))
    return {
        "modelfile": f"# To build on this model by name, write: FROM {model.name}\n\n"
        + format_modelfile(Modelfile(str(profile.weights), fields)),
        "template": jinja if uses_jinja else model.template or PASS_THROUGH,
        **present(
            parameters="\n".join(parameters),
            system=model.system,
            license="\n".join(model.licenses),
            messages=messages,
            requires=fields["requires"],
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
