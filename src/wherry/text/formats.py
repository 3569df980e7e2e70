"""Chooses a model's prompt format."""

import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from wherry.errors import RequestError
from wherry.messages import Message
from wherry.text.builtin.names import PARSERS, RENDERERS, BuiltinTemplate, check_names
from wherry.text.go.template import GoTemplate
from wherry.text.jinja_template import JinjaSource, JinjaTemplate
from wherry.text.template import Conversation, Features, Template

PASS_THROUGH = "{{ .Prompt }}"
# Ollama 0.24 runs no Jinja. A Go template that starts with this is only for it to read.
_STAND_IN = "{{/* for Ollama: wherry uses the model file's own template */}}"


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
    if go_source and jinja and is_stand_in(go_source):
        go_source = None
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


def is_stand_in(go_source: str) -> bool:
    return go_source.startswith(_STAND_IN)


def go_stand_in(jinja: JinjaSource) -> str | None:
    """A Go template for plain conversations, learnt from what the Jinja one writes around them."""
    gaps = []
    for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]):
        messages = tuple(Message(role, "\ufdee") for role in roles)
        try:
            text = JinjaTemplate(jinja).render(Conversation(messages))
        except RequestError:
            return None
        gaps.append([_literal(gap) for gap in text.split("\ufdee")])
        if len(gaps[-1]) != len(roles) + 1:
            return None
    (opening, _), (_, to_answer, to_question, to_reply), (before_system, after_system, _) = gaps
    return (
        f"{_STAND_IN}{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"
        f"{{{{ else }}}}{opening}{{{{ end }}}}{{{{ range $i, $_ := .Messages }}}}"
        "{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{to_question}{{{{ end }}}}"
        '{{ else if ne .Role "system" }}{{ .Content }}'
        f"{{{{ if $last }}}}{to_reply}{{{{ else }}}}{to_answer}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    return re.sub(r"\{+", lambda braces: f"{{{{ {json.dumps(braces[0])} }}}}", text)
