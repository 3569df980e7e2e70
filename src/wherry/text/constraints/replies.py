"""The grammars of a whole reply: thinking, and then an answer or calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import llguidance

from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.text.constraints.arguments import arguments_rule
from wherry.text.constraints.lark import ANY_TEXT, Rules, either, literal, without
from wherry.text.reply.parser import ReplyFormat
from wherry.text.reply.syntax import ID, CallSyntax, Head
from wherry.text.tokenizer import any_of
from wherry.text.vocabulary import Vocabulary

# Each may be a level of recursion in llguidance.
MAX_GRAMMAR_PARTS = 5000
_GBNF_START = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_SPACE = r"/[ \n]{1,4}/?"


@dataclass(frozen=True)
class Demands:
    # A JSON schema or a grammar, for a reply that is no call.
    format: Json | None = None
    must_call: bool = False
    # Whether to pass over what cannot be enforced of a schema.
    is_lenient: bool = False


class ReplyGrammars:
    """The grammars of which a reply must fit any one.

    One grammar with alternatives would not do: its lexer never backs up, so an answer that began as
    a call does could not go on.
    """

    def __init__(self, reply_format: ReplyFormat, demands: Demands, vocabulary: Vocabulary) -> None:
        self._reply_format, self._added = reply_format, vocabulary.added
        self._rules = Rules(demands.is_lenient)
        # A template may write a token that ends the reply after a call.
        self._ends = any_of(tag for tag, n in self._added.items() if n in vocabulary.end_tokens)
        self._nested: list[Json] = []
        syntax = reply_format.calls
        calls = self._calls(syntax, reply_format.tools) if syntax and reply_format.tools else ""
        heads = syntax.heads if syntax else ()
        if demands.must_call or demands.format is not None:
            self._bodies = [self._opened(heads[0], calls)] if calls else []
        else:
            bare = [self._opened(head, calls) for head in heads if head.only_first and calls]
            self._bodies = [self._free(heads, calls), *(f"{_SPACE} {body}" for body in bare)]
        if demands.format is not None and not demands.must_call:
            opening = literal(reply_format.channels.answer_opening)
            self._bodies.append(f"{opening} {self._format(demands.format)}")

    def at_once(self) -> list[str]:
        return [self._grammar(body) for body in self._bodies]

    def after_thinking(self) -> list[str]:
        tags, gap = self._reply_format.thinking, self._reply_format.channels.gap
        assert tags
        opening = "" if self._reply_format.is_thinking else literal(tags.opening)
        thought = self._rules.up_to(ANY_TEXT, tags.closing)
        between = literal(gap) or _SPACE
        return [self._grammar(f"{opening} {thought} {between} {body}") for body in self._bodies]

    def _grammar(self, start: str) -> str:
        return json.dumps({"grammars": [{"lark_grammar": self._rules.text(start)}, *self._nested]})

    def _format(self, format: Json) -> str:
        if format.get("type") != "grammar":
            return self._rules.json(format)
        definition = str(format.get("definition"))
        if format.get("syntax") == "regex":
            # Left to Unicode, a model could write the digits of any script for \d.
            definition = f"start: /{llguidance.regex_to_lark(definition, 'd')}/"
        elif sum(map(definition.count, ":([")) > MAX_GRAMMAR_PARTS:
            raise RequestError(
                f"the grammar has over {MAX_GRAMMAR_PARTS:,} rules and groups; shorten it"
            )
        elif _GBNF_START.search(definition):
            try:
                definition = llguidance.grammar_from("gbnf", definition)
            except ValueError as error:
                raise RequestError(f"the grammar cannot be read ({error}); correct it") from None
        self._nested.append({"name": "answer", "lark_grammar": definition})
        return "@answer"

    def _opened(self, head: Head, calls: str) -> str:
        return f"{_markup(head.start)} {calls}"

    def _free(self, heads: tuple[Head, ...], calls: str) -> str:
        """Any text, in which a trigger leads to calls or, if there may be none, never comes."""
        rules, text = self._rules, ANY_TEXT
        tools = self._reply_format.tools
        if bare := [
            literal(w) for head in heads if head.only_first for w in head.first_words(tools)
        ]:
            # The start of the answer also lies after a thought, which is the other grammars' part.
            bare += map(literal, (self._reply_format.thinking or ())[:1])
            text = f"({ANY_TEXT} & ~(/\\s*/ {either(bare)} {ANY_TEXT}))"
        marked = [head for head in heads if not head.only_first]
        if not calls:
            text = without((head.trigger for head in marked), text) if marked else text
            return f"{literal(self._reply_format.channels.answer_opening)} {rules.terminal(text)}"
        text = rules.terminal(text)
        starts = (f"{rules.up_to(text, h.trigger)} {_markup(h.before_name)}" for h in marked)
        return rules.rule(either([text, *(f"{start} {calls}" for start in starts)]))

    def _calls(self, syntax: CallSyntax, tools: Mapping[str, Json]) -> str:
        """The rule for calls, from the first name on."""
        rules, middles = self._rules, dict.fromkeys(head.after_name for head in syntax.heads)
        call = rules.rule(
            either(
                f"{rules.terminal(literal(name), either(map(_markup, middles)))} "
                + arguments_rule(rules, syntax, schema)
                for name, schema in tools.items()
            )
        )
        closing, *is_final = self._ends.split(syntax.closing)
        if is_final:
            return rules.rule(call, _markup(closing))
        ending = literal(self._ends.split(syntax.ending)[0])
        if syntax.separator is None or self._reply_format.one_call:
            return rules.rule(call, _markup(closing), ending)
        call, head = rules.rule(call, _markup(closing)), syntax.heads[0]
        run = rules.rule(call, f"({_markup(syntax.separator)} {call})*", ending)
        # Some templates put all calls in one wrapper, though their models write one for each.
        again = f'("\\n"? {_markup(head.start)} {run})*'
        # Neither the first character of a marker nor a line break should commit it to another.
        return rules.rule(run, again if head.trigger in self._added else "", r'"\n"?')


def _markup(text: str) -> str:
    return " /[A-Za-z0-9_-]{1,32}/ ".join(map(literal, text.split(ID)))
