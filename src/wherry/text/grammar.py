"""Holds a model's output to a JSON schema or a tool call, through llguidance."""

import json
import re
from collections.abc import Callable
from functools import partial

import llguidance
import numpy as np

from wherry.errors import RequestError
from wherry.messages import Json
from wherry.step import Floats
from wherry.text.thinking import ThinkingTags
from wherry.text.tokenizer import Tokenizer, any_of
from wherry.text.tool_calls import CallSyntax
from wherry.text.vocabulary import Vocabulary

# With free white space, a model can write it for ever and never finish the document.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def _splitter(vocabulary: Vocabulary, *, control: bool) -> re.Pattern[str]:
    """Its odd parts are the added tokens that are control tokens, or those that are not."""
    tags = (
        tag for tag, token in vocabulary.added.items() if vocabulary.is_control(token) == control
    )
    return re.compile(f"({any_of(tags).pattern})")


class _Tokens:
    """A vocabulary as llguidance reads one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = min(vocabulary.end_tokens, default=0)
        self.bos_token_id = vocabulary.start
        self.tokens = [vocabulary.piece(token) for token in range(len(vocabulary))]
        self.special_token_ids = [n for n in range(len(vocabulary)) if vocabulary.is_control(n)]
        self._tokenizer = tokenizer
        self._tags = _splitter(vocabulary, control=False)

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first, to learn that text is wanted")
        # Text that a grammar forces must come in the tokens that the model would write.
        parts, added = self._tags.split(text), self._tokenizer.vocabulary.added
        encode = partial(self._tokenizer.encode_plain, space_prefix=False)
        return [
            t for n, part in enumerate(parts) for t in ([added[part]] if n % 2 else encode(part))
        ]


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._control = _splitter(tokenizer.vocabulary, control=True)
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(tokenizer)))

    def for_schema(self, schema: Json, thinking: ThinkingTags | None, is_open: bool) -> "Grammar":
        """The document may come after thinking, which the prompt may have opened."""
        return self._grammar([f"answer: {_json_rule(schema)}"], thinking, is_open)

    def for_call(
        self, tools: list[Json], syntax: CallSyntax, thinking: ThinkingTags | None, is_open: bool
    ) -> "Grammar":
        """One call of any of the tools."""
        tag = "" if syntax.tag == "{" else f"{self._terminals(syntax.tag)} /[ \\n]/?"
        rules = [f"answer: {tag} ({' | '.join(f'call{n}' for n in range(len(tools)))})"]
        for n, function in enumerate(tool["function"] for tool in tools):
            opening = json.dumps(f'{{"name": {json.dumps(function["name"])}, "arguments": ')
            arguments = {"type": "object"} | (function.get("parameters") or {})
            rules += [f'call{n}: {opening} values{n} "}}"', f"values{n}: {_json_rule(arguments)}"]
        return self._grammar(rules, thinking, is_open)

    def _grammar(self, rules: list[str], thinking: ThinkingTags | None, is_open: bool) -> "Grammar":
        at_once, vocabulary = self._matcher([*rules, "start: answer"]), self._vocabulary
        if thinking is None:
            return Grammar(lambda _: at_once, vocabulary)
        opening = "" if is_open else self._terminals(thinking.opening)
        rules += [r"SPACE: /[ \n]{1,4}/", self._thought(thinking.closing)]
        after_thinking = self._matcher([*rules, f"start: {opening} thought SPACE? answer"])

        def choose(likeliest: int) -> llguidance.LLMatcher:
            # Offered both, a model that wants neither could be pushed into thinking.
            piece, tag = vocabulary.piece(likeliest).strip(), thinking.opening.encode()
            wants_to_think = piece and (tag.startswith(piece) or piece.startswith(tag))
            return after_thinking if is_open or wants_to_think else at_once

        return Grammar(choose, vocabulary)

    def _matcher(self, rules: list[str]) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokens, "\n".join(rules), log_level=0)
        if matcher.is_error():
            problem = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().splitlines()[0])
            raise RequestError(f"the JSON schema is not one that can be enforced: {problem}")
        return matcher

    def _terminals(self, text: str) -> str:
        """Control tokens are named by their ids, since no text matches them."""
        added = self._vocabulary.added
        parts = enumerate(self._control.split(text))
        return " ".join(f"<[{added[p]}]>" if n % 2 else json.dumps(p) for n, p in parts if p)

    def _thought(self, closing: str) -> str:
        terminals = self._terminals(closing)
        # As text, the tag is part of what it ends, so the match must stop at the first one.
        name = "thought[lazy]" if terminals == json.dumps(closing) else "thought"
        return f"{name}: /(?s:.*)/ {terminals}"


def _json_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


class Grammar:
    """`choose` gets the token that the model would begin with if it were free."""

    def __init__(
        self, choose: Callable[[int], llguidance.LLMatcher], vocabulary: Vocabulary
    ) -> None:
        self._choose, self._ends = choose, sorted(vocabulary.end_tokens)
        self._matcher: llguidance.LLMatcher | None = None

    def mask(self, logits: Floats) -> None:
        self._matcher = self._matcher or self._choose(int(logits.argmax()))
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        # The matcher knows only the first of the tokens that end a reply.
        allowed[self._ends] = allowed[self._ends[:1]]
        logits[allowed == 0] = -np.inf

    def advance(self, token: int) -> None:
        assert self._matcher
        self._matcher.consume_token(token)
        _check(self._matcher)


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        problem = matcher.get_error().splitlines()[0]
        raise RequestError(f"the format could not be enforced ({problem}); simplify the schema")
