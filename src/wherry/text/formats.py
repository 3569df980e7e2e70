"""Chooses a model's prompt format."""

from dataclasses import dataclass, replace
from functools import lru_cache

from wherry.errors import RequestError
from wherry.text.builtin.names import PARSERS, RENDERERS, BuiltinTemplate, check_names
from wherry.text.go.template import GoTemplate
from wherry.text.jinja_template import JinjaSource, JinjaTemplate
from wherry.text.template import Conversation, Features, Template

PASS_THROUGH = "{{ .Prompt }}"


@dataclass(frozen=True)
class _WithParser:
    template: Template
    features: Features

    def render(self, conversation: Conversation) -> str:
        return self.template.render(conversation)


@lru_cache(maxsize=32)
def choose_template(
    go_source: str | None, jinja: JinjaSource | None, renderer: str = "", parser: str = ""
) -> Template:
    check_names(renderer, parser)
    if renderer:
        template = _vendors_or_ours(jinja, RENDERERS[renderer])
    else:
        template = GoTemplate(go_source) if go_source else _plain(jinja)
        if parser and (not go_source or template.features.passes_through):
            template = _for_parser(jinja, parser, template)
    if not parser:
        return template
    named, own = PARSERS[parser], template.features
    read = named if isinstance(named, Features) else named.features
    return _WithParser(
        template, replace(read, inserts=own.inserts, passes_through=own.passes_through)
    )


def _plain(jinja: JinjaSource | None) -> Template:
    return JinjaTemplate(jinja) if jinja else GoTemplate(PASS_THROUGH)


def _vendors_or_ours(jinja: JinjaSource | None, ours: BuiltinTemplate) -> Template:
    """A template of the same format in the file has the very words that the model knows."""
    vendors = _plain(jinja)
    found, wanted = vendors.features, ours.features
    return vendors if (found.calls, found.thinking) == (wanted.calls, wanted.thinking) else ours


def _for_parser(jinja: JinjaSource | None, parser: str, placeholder: Template) -> Template:
    if isinstance(named := PARSERS[parser], BuiltinTemplate):
        return _vendors_or_ours(jinja, named)
    if named == Features():
        return placeholder
    if not jinja:
        raise RequestError(
            f"the model has the PARSER {parser!r}, but no template to go with it; "
            "give it a TEMPLATE, or pull its GGUF from hf.co, which carries one"
        )
    return JinjaTemplate(jinja)
