"""Chooses a model's prompt format."""

import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from wherry.errors import RequestError
from wherry.messages import Message
from wherry.text.builtin.names import PARSERS, RENDERERS, check_names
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
    template = RENDERERS[renderer] if renderer else _own_template(go_source, jinja)
    if not parser:
        return template
    named, own = PARSERS[parser], template.features
    if isinstance(named, Features):
        if own.passes_through and named != Features():
            template = _in_place_of_placeholder(jinja, parser)
    else:
        is_foreign = isinstance(template, JinjaTemplate) and own.calls != named.features.calls
        template, named = named if own.passes_through or is_foreign else template, named.features
    passes_through = template.features.passes_through
    return _WithParser(template, replace(named, inserts=own.inserts, passes_through=passes_through))


def _own_template(go_source: str | None, jinja: JinjaSource | None) -> Template:
    if jinja and (not go_source or is_stand_in(go_source)):
        return JinjaTemplate(jinja)
    return GoTemplate(go_source or PASS_THROUGH)


def _in_place_of_placeholder(jinja: JinjaSource | None, parser: str) -> Template:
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
