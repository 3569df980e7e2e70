"""Chooses a model's prompt format."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from msgspec.structs import replace as with_fields

from wherry.errors import RequestError
from wherry.protocol.messages import Message, Request, ToolCall
from wherry.text.builtin.names import PARSERS, RENDERERS, BuiltinTemplate, check_names
from wherry.text.builtin.qwen import json_offer
from wherry.text.go.template import GoTemplate
from wherry.text.jinja_template import JinjaSource, JinjaTemplate
from wherry.text.omissions import with_all_shown
from wherry.text.reply import known
from wherry.text.template import Conversation, Features, Template

PASS_THROUGH = "{{ .Prompt }}"
_TOOL_LOOP = Conversation(
    (
        Message("user", "?"),
        Message("assistant", tool_calls=(ToolCall("abcdefghi", "f", {}),)),
        Message("tool", "!", tool_name="f", tool_call_id="abcdefghi"),
    ),
    ({"type": "function", "function": {"name": "f"}},),
)


@dataclass(frozen=True)
class _Amended:
    """A template whose model does more than it shows."""

    template: Template
    features: Features
    # Whether the tools must be written into the first message.
    lacks_tools: bool = False

    def render(self, conversation: Conversation) -> str:
        if self.lacks_tools and conversation.tools:
            first, *rest = conversation.messages
            content = f"{json_offer(conversation.tools)}\n\n{first.content}"
            conversation = replace(
                conversation, messages=(with_fields(first, content=content), *rest)
            )
        return self.template.render(conversation)


def template_for(request: Request, jinja: JinjaSource | None) -> Template:
    names = request.renderer, request.parser, request.vendors_template
    template = choose_template(request.template, jinja, *names)
    features, declared = template.features, request.declared_capabilities
    if lacks_tools := "tools" in declared and not features.calls:
        features = replace(features, calls=known.HERMES)
    if "thinking" in declared and not features.thinking:
        features = replace(features, thinking=known.THINK)
    return template if features is template.features else _Amended(template, features, lacks_tools)


@lru_cache(maxsize=64)
def choose_template(
    go_source: str | None,
    jinja: JinjaSource | None,
    renderer: str = "",
    parser: str = "",
    vendors_text: str = "",
) -> Template:
    template = _for_prompts(go_source, jinja, renderer, parser)
    if vendors_text and isinstance(template, BuiltinTemplate):
        template = vendors_template(vendors_text, template) or template
    if not parser:
        return template
    named, own = PARSERS[parser], template.features
    read = named if isinstance(named, Features) else named.features
    return _Amended(template, replace(read, inserts=own.inserts, passes_through=own.passes_through))


def builtin_in_use(
    go_source: str | None, jinja: JinjaSource | None, renderer: str, parser: str
) -> BuiltinTemplate | None:
    with suppress(RequestError):  # A request that needs the template is told.
        template = (renderer or parser) and _for_prompts(go_source, jinja, renderer, parser)
        return template if isinstance(template, BuiltinTemplate) else None
    return None


@lru_cache(maxsize=16)
def vendors_template(text: str, ours: BuiltinTemplate) -> Template | None:
    """None, unless the text is a template that runs and that writes calls as ours does."""
    try:
        template = JinjaTemplate(JinjaSource(text, ours.vendor.start_token, ours.vendor.end_token))
        template.render(_TOOL_LOOP)
    except RequestError:
        return None
    return (
        _Amended(template, ours.features)
        if template.features.calls == ours.features.calls
        else None
    )


@lru_cache(maxsize=64)
def is_better_with_tools(jinja: JinjaSource | None, go_source: str | None) -> bool:
    """Whether only the file's template has a place for tools, their calls and their results."""

    def has_places(go_source: str | None) -> bool:
        try:
            template = choose_template(go_source, jinja)
            return (
                bool(template.features.calls) and with_all_shown(template, _TOOL_LOOP) == _TOOL_LOOP
            )
        except RequestError:
            return False

    return bool(jinja and go_source) and not has_places(go_source) and has_places(None)


@lru_cache(maxsize=64)
def _for_prompts(
    go_source: str | None, jinja: JinjaSource | None, renderer: str, parser: str
) -> Template:
    check_names(renderer, parser)
    if renderer:
        return _files_or_ours(jinja, RENDERERS[renderer])
    template = GoTemplate(go_source) if go_source else _plain(jinja)
    if parser and (not go_source or template.features.passes_through):
        return _for_parser(jinja, parser, template)
    return template


def _plain(jinja: JinjaSource | None) -> Template:
    return JinjaTemplate(jinja) if jinja else GoTemplate(PASS_THROUGH)


def _files_or_ours(jinja: JinjaSource | None, ours: BuiltinTemplate) -> Template:
    """A template of the same format in the file has the very words that the model knows."""
    files = _plain(jinja)
    found, wanted = files.features, ours.features
    return files if (found.calls, found.thinking) == (wanted.calls, wanted.thinking) else ours


def _for_parser(jinja: JinjaSource | None, parser: str, placeholder: Template) -> Template:
    if isinstance(named := PARSERS[parser], BuiltinTemplate):
        return _files_or_ours(jinja, named)
    if named == Features():
        return placeholder
    if not jinja:
        raise RequestError(
            f"the model has the PARSER {parser!r}, but no template to go with it; "
            "give it a TEMPLATE, or pull its GGUF from hf.co, which carries one"
        )
    return JinjaTemplate(jinja)
