"""Holds a model's output to a JSON schema, through llguidance."""

import json
import re

import llguidance
import numpy as np

from wherry.errors import RequestError
from wherry.messages import Json
from wherry.step import Floats
from wherry.text.thinking import ThinkingTags
from wherry.text.tokenizer import Tokenizer

# With free white space, a model can write it for ever and never finish the document.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _Tokens:
    """A vocabulary as llguidance reads one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = min(vocabulary.end_tokens, default=0)
        self.bos_token_id = vocabulary.start
        self.tokens = [vocabulary.piece(token) for token in range(len(vocabulary))]
        self.special_token_ids = [n for n in range(len(vocabulary)) if vocabulary.is_control(n)]
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first, to learn that text is wanted")
        return self._tokenizer.encode_plain(text, space_prefix=False)


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(tokenizer)))

    def for_schema(self, schema: Json, thinking: ThinkingTags | None, is_open: bool) -> "Grammar":
        """The document may come after thinking, which the prompt may have opened."""
        rules = [f"document: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}"]
        if thinking is None:
            rules.append("start: document")
        else:
            opening = "" if is_open else f"SPACE? {self._terminal(thinking.opening)}"
            rules += [f"start: ({opening} thought SPACE?){'' if is_open else '?'} document"]
            rules += [r"SPACE: /[ \n]{1,4}/", self._thought(thinking.closing)]
        matcher = llguidance.LLMatcher(self._tokens, "\n".join(rules), log_level=0)
        if matcher.is_error():
            problem = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().splitlines()[0])
            raise RequestError(f"the format is not a JSON schema that can be enforced: {problem}")
        return Grammar(matcher, self._tokens.eos_token, list(self._vocabulary.end_tokens))

    def _terminal(self, tag: str) -> str:
        token = self._vocabulary.added.get(tag)
        is_control = token is not None and self._vocabulary.is_control(token)
        return f"<[{token}]>" if is_control else json.dumps(tag)

    def _thought(self, closing: str) -> str:
        terminal = self._terminal(closing)
        # As text, the tag is part of what it ends, so the match must stop at the first one.
        name = "thought" if terminal.startswith("<[") else "thought[lazy]"
        return f"{name}: /(?s:.*)/ {terminal}"


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher, end: int, all_ends: list[int]) -> None:
        self._matcher, self._end, self._all_ends = matcher, end, all_ends

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        allowed[self._all_ends] = allowed[self._end]
        logits[allowed == 0] = -np.inf

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().splitlines()[0]
            raise RequestError(f"the format could not be enforced ({problem}); simplify the schema")
