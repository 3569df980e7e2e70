"""The routes that describe models and the server: /api/tags, /api/show and /api/version."""

import asyncio
import json
from contextlib import suppress

from starlette.responses import PlainTextResponse, Response

from wherry.api.context import RequestContext
from wherry.api.ollama.wire import details, present
from wherry.errors import WherryError
from wherry.protocol.bodies import ModelBody
from wherry.protocol.messages import Json
from wherry.protocol.options import whole_if_possible
from wherry.runner.model_spec import ModelSpec
from wherry.service.service import Service
from wherry.store.modelfile import Modelfile, flat_parameters, format_modelfile
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel
from wherry.text.formats import PASS_THROUGH
from wherry.version import OLLAMA_API_VERSION, VERSION

# Longer lists, such as the vocabulary, are left out unless they are asked for.
_SHORT_LIST = 5
# The layers that a Modelfile has a command for.
_SPELT = (
    "model",
    "projector",
    "adapter",
    "draft",
    "template",
    "system",
    "params",
    "license",
    "messages",
)


class _Show(ModelBody, kw_only=True):
    verbose: bool = False


async def root(_: RequestContext) -> Response:
    # Health checks look for the first three words.
    return PlainTextResponse(f"Ollama is running (as wherry {VERSION})")


async def version(_: RequestContext) -> Json:
    return {"version": OLLAMA_API_VERSION, "wherry": VERSION}


async def status(_: RequestContext) -> Json:
    return {"cloud": {"disabled": True, "source": "config"}}


async def tags(context: RequestContext) -> Json:
    def entries() -> list[Json]:
        return [_entry(context.service, model) for model in context.store.all()]

    return {"models": await asyncio.to_thread(entries)}


async def show(context: RequestContext) -> Json:
    body = await context.body(_Show)
    return await asyncio.to_thread(_described, context.service, body)


def _entry(service: Service, model: StoredModel) -> Json:
    name, capabilities, sizes = str(model.name), [], {}
    with suppress(WherryError, OSError):  # A model whose weights are damaged is still listed.
        spec = service.spec(model)
        capabilities, sizes = spec.capabilities, spec.header.sizes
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


def _described(service: Service, body: _Show) -> Json:
    model = service.store.get(ModelName.parse(body.model))
    file = (spec := service.spec(model)).files.open_weights()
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
        "modelfile": format_modelfile(_modelfile(model, spec), str(model.name)),
        "template": spec.go_template or jinja or model.template or PASS_THROUGH,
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
        "capabilities": spec.capabilities,
        "modified_at": model.modified.isoformat(),
    }


def _modelfile(model: StoredModel, spec: ModelSpec) -> Modelfile:
    """A model's Modelfile. It has no source if the model holds more than one can say."""
    is_plain = not any(m.tool_calls or m.thinking or m.pictures for m in model.messages)
    messages = [{"role": m.role, "content": m.content} for m in model.messages if is_plain]
    fields = {key: model.config.get(key) for key in ("renderer", "parser", "requires")} | {
        "template": PASS_THROUGH if spec.renderer else spec.go_template,
        "draft": "".join(map(str, spec.files.draft[:1])),
        "adapter": "".join(map(str, model.paths("adapter")[:1])),
        "capabilities": model.declared_capabilities,
        "system": model.system,
        "license": model.licenses,
        "parameters": model.parameters,
        "messages": messages,
    }
    if len(spec.files.weights) > 1 or len(spec.files.draft) > 1:
        return Modelfile("", fields | {"draft": ""})
    is_spelt = is_plain and all(layer.kind in _SPELT for layer in model.manifest.model_layers)
    projector = "".join(map(str, model.paths("projector")[:1]))
    return Modelfile(str(spec.files.weights[0]) if is_spelt else "", fields, projector)
