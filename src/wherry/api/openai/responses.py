"""/v1/responses and its compaction, without stored state."""

import time
from collections.abc import AsyncIterator

import msgspec
from msgspec.structs import replace

from wherry.api.compat import Format, make_request, named_event
from wherry.api.context import RequestContext
from wherry.api.endpoint import Dialect, Result, Stream
from wherry.api.ollama.wire import present
from wherry.api.openai.compaction import Compaction
from wherry.api.openai.response_events import ResponseWriter, error_event, usage
from wherry.api.openai.response_input import History, Text
from wherry.api.openai.toolbox import Toolbox
from wherry.api.openai.wire import SamplingBody
from wherry.errors import RequestError
from wherry.protocol.messages import Json, Message
from wherry.service.handle import ModelHandle

DIALECT = Dialect("text/event-stream", named_event, error_event)
_ECHOED = (
    *("model", "instructions", "max_output_tokens"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


class _Body(SamplingBody, kw_only=True):
    input: str | list[Json] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = msgspec.field(default_factory=Text)
    previous_response_id: str = ""
    conversation: str | Json = ""

    @property
    def items(self) -> list[Json]:
        if self.previous_response_id or self.conversation:
            raise RequestError("wherry stores no responses; send the whole conversation as input")
        return (
            self.input
            if isinstance(self.input, list)
            else [{"content": self.input}] * bool(self.input)
        )


async def respond(context: RequestContext) -> Result:
    body, toolbox = await context.body(_Body), Toolbox()
    toolbox.add(body.tools)
    is_trigger = bool(body.items) and body.items[-1].get("type") == "compaction_trigger"
    history = History(body.items[:-1] if is_trigger else body.items, toolbox)
    echoed = {name: getattr(body, name) for name in _ECHOED}
    writer = ResponseWriter(context.trace.response_id("resp_"), echoed, toolbox)
    if is_trigger:
        events = writer.of_compaction(
            Compaction(await _model(context, body, history), history.messages)
        )
    else:
        events = await _reply_events(context, body, history, toolbox, writer)
    if body.stream:
        return Stream(events, writer.heartbeat, writer.error)
    response: Json = [event async for event in events][-1]["response"]
    return response


async def compact(context: RequestContext) -> Json:
    body = await context.body(_Body)
    history = History(body.items, Toolbox())
    compaction = Compaction(await _model(context, body, history), history.messages)
    item = await compaction.item()
    return {
        "id": context.trace.response_id("resp_"),
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [item],
        "usage": usage(compaction.finished),
        **present(warnings=compaction.warnings),
    }


async def _model(context: RequestContext, body: _Body, history: History) -> ModelHandle:
    model = await body.open_model(context, num_predict=body.max_output_tokens)
    model.warnings += history.warnings
    return model


async def _reply_events(
    context: RequestContext, body: _Body, history: History, toolbox: Toolbox, writer: ResponseWriter
) -> AsyncIterator[Json]:
    system = [Message("system", body.instructions)] if body.instructions else []
    choice, format = toolbox.choice(body.tool_choice), (history.text or body.text).format
    request = make_request(
        system + history.messages, toolbox.offered, choice, body.parallel_tool_calls
    )
    request = replace(request, schema=(format or Format()).read())
    model = await _model(context, body, history)
    model.warnings += toolbox.warnings
    reply = await model.generate(body.applied(request, model, history.effort))
    return writer.of_reply(reply, body.stream)
