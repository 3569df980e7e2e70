"""Chooses a model's template, and builds the one that was chosen."""

from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import lru_cache

from msgspec.structs import replace as with_fields

from wherry.errors import RequestError
from wherry.protocol.messages import Message, TemplateSpec, ToolCall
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


@lru_cache(maxsize=64)
def choose_template(
    go_source: str | None,
    jinja: JinjaSource | None,
    renderer: str = "",
    parser: str = "",
    vendors_text: str = "",
    declared_capabilities: tuple[str, ...] = (),
) -> TemplateSpec:
    check_names(renderer, parser)
    chosen = _for_prompts(go_source, jinja, renderer, parser)
    if chosen.kind == "builtin" and vendors_text:
        chosen = TemplateSpec("vendor", vendors_text)
    return with_fields(
        chosen, renderer=renderer, parser=parser, declared_capabilities=declared_capabilities
    )


@lru_cache(maxsize=64)
def build_template(spec: TemplateSpec) -> Template:
    template = _renderer(spec)
    features, declared = template.features, spec.declared_capabilities
    if spec.parser:
        read = named if isinstance(named := PARSERS[spec.parser], Features) else named.features
        features = replace(read, inserts=features.inserts, passes_through=features.passes_through)
    if lacks_tools := "tools" in declared and not features.calls:
        features = replace(features, calls=known.HERMES)
    if "thinking" in declared and not features.thinking:
        features = replace(features, thinking=known.THINK)
    return template if features is template.features else _Amended(template, features, lacks_tools)


def builtin_in_use(
    go_source: str | None, jinja: JinjaSource | None, renderer: str, parser: str
) -> BuiltinTemplate | None:
    """The built-in format that writes the prompt, if a vendor's template could do so instead."""
    with suppress(RequestError):  # A request that needs the template is told.
        chosen = (renderer or parser) and choose_template(go_source, jinja, renderer, parser)
        ours = _builtin(renderer, parser) if chosen and chosen.kind == "builtin" else None
        return ours if ours and ours.vendor.repository else None
    return None


@lru_cache(maxsize=16)
def vendors_template(text: str, ours: BuiltinTemplate) -> Template | None:
    """The text as a template, or None unless it runs and writes calls as ours does."""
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
    """True if only the file's template has a place for tools, their calls and their results."""

    def has_places(go_source: str | None) -> bool:
        try:
            template = build_template(choose_template(go_source, jinja))
            return (
                bool(template.features.calls) and with_all_shown(template, _TOOL_LOOP) == _TOOL_LOOP
            )
        except RequestError:
            return False

    return bool(jinja and go_source) and not has_places(go_source) and has_places(None)


def _for_prompts(
    go_source: str | None, jinja: JinjaSource | None, renderer: str, parser: str
) -> TemplateSpec:
    files = TemplateSpec("jinja", *astuple(jinja)) if jinja else TemplateSpec("go", PASS_THROUGH)
    given = TemplateSpec("go", go_source) if go_source else files
    if not renderer and (
        not parser or (go_source and not build_template(given).features.passes_through)
    ):
        return given
    if ours := _builtin(renderer, parser):
        # A template of the same format in the file has the very words that the model knows.
        found, wanted = build_template(files).features, ours.features
        is_alike = (found.calls, found.thinking) == (wanted.calls, wanted.thinking)
        return files if is_alike else TemplateSpec("builtin")
    if PARSERS[parser] == Features():
        return given
    if not jinja:
        raise RequestError(
            f"the model has the PARSER {parser!r}, but no template to go with it; "
            "give it a TEMPLATE, or pull its GGUF from hf.co, which carries one"
        )
    return files


def _builtin(renderer: str, parser: str) -> BuiltinTemplate | None:
    named = RENDERERS[renderer] if renderer else PARSERS[parser]
    return named if isinstance(named, BuiltinTemplate) else None


def _renderer(spec: TemplateSpec) -> Template:
    if spec.kind == "go":
        return GoTemplate(spec.source)
    if spec.kind == "jinja":
        return JinjaTemplate(JinjaSource(spec.source, spec.start_token, spec.end_token))
    ours = _builtin(spec.renderer, spec.parser)
    assert ours, "only a format that is built in has a vendor"
    return (vendors_template(spec.source, ours) if spec.kind == "vendor" else None) or ours
