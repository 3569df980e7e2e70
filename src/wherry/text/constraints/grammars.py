"""Makes the grammar that a request needs, if it needs one."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import llguidance

from wherry.errors import RequestError
from wherry.protocol.messages import Request
from wherry.system import cancellation
from wherry.text.constraints.closing import closed
from wherry.text.constraints.masks import Grammar, Thought, token_index
from wherry.text.constraints.replies import Demands, ReplyGrammars
from wherry.text.constraints.validation import ReplyCheck, relaxed
from wherry.text.reply.parser import ReplyFormat
from wherry.text.reply.values import GEMMA_QUOTE
from wherry.text.tokenizer import Tokenizer

# Requests can bring templates of their own, and each index is large.
_MOST_INDEXES = 4
# llguidance takes up to 6 KB of stack for each object that it follows, and an overflow would end
# the process.
MAX_OBJECTS, _STACK_BYTES = 25_000, 250 << 20
MAX_CHARACTERS = 4_000_000
# Each optional property that may come next takes four items of the parser's row.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=5 * MAX_OBJECTS, step_max_items=20 * MAX_OBJECTS
)
_stack_lock = threading.Lock()


class Grammars:
    """The maker of a model's grammars. Its methods may be called from any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._indexes: dict[frozenset[int], llguidance.LLTokenizer] = {}
        self._lock = threading.Lock()

    def for_request(
        self, request: Request, reply_format: ReplyFormat
    ) -> tuple[Grammar | None, ReplyCheck | None]:
        """A request's grammar, and a check of what that could not enforce, if there is any."""
        is_strict = any(tool["function"].get("strict") for tool in request.tools)
        limits_calls = request.must_call or is_strict or request.callable_tools is not None
        if request.schema is None and not (limits_calls and reply_format.calls):
            return None, None
        format = request.schema and closed(request.schema)
        strict = replace(
            reply_format, tools={n: closed(s, True) for n, s in reply_format.tools.items()}
        )
        with suppress(RequestError):
            return self._grammar(strict, Demands(format, request.must_call)), None
        is_grammar = request.schema and request.schema.get("type") == "grammar"
        lenient = replace(reply_format, tools={n: relaxed(s) for n, s in strict.tools.items()})
        try:
            demands = Demands(relaxed(format), request.must_call, is_lenient=True)
            grammar = self._grammar(lenient, demands)
        except RequestError as error:
            self._blame_a_tool(lenient)
            thing = "grammar" if is_grammar else "JSON schema"
            raise RequestError(f"the {thing} is not one that can be enforced: {error}") from None
        return grammar, ReplyCheck(reply_format.tools, None if is_grammar else request.schema)

    def _blame_a_tool(self, reply_format: ReplyFormat) -> None:
        for name, schema in reply_format.tools.items():
            try:
                alone = replace(reply_format, tools={name: schema})
                self._grammar(alone, Demands(must_call=True, is_lenient=True))
            except RequestError as error:
                raise RequestError(
                    f"the schema of the tool {name} cannot be enforced ({error}); correct it"
                ) from None

    def _grammar(self, reply_format: ReplyFormat, demands: Demands) -> Grammar:
        cancellation.check()
        index, tags = self._index(reply_format), reply_format.thinking
        try:
            grammars = ReplyGrammars(reply_format, demands, self._tokenizer.vocabulary)
        except RecursionError:
            raise RequestError("its references run too deep") from None
        at_once = [] if reply_format.is_thinking else grammars.at_once()
        return Grammar(
            self._tokenizer.vocabulary,
            [_matcher(index, grammar) for grammar in at_once],
            [_matcher(index, grammar) for grammar in grammars.after_thinking()] if tags else [],
            Thought(tags, index.tokenize_str(tags.closing)) if tags else None,
            # A model that wants to talk after a call must not be pushed into another.
            ends_early=demands.must_call,
        )

    def _index(self, reply_format: ReplyFormat) -> llguidance.LLTokenizer:
        """Indexing the vocabulary takes a moment, which most models' users never need spent."""
        text, added = "\0".join(_markup(reply_format)), self._tokenizer.vocabulary.added
        is_control = self._tokenizer.vocabulary.is_control
        markup = frozenset(n for tag, n in added.items() if tag in text and is_control(n))
        with self._lock:
            if markup not in self._indexes:
                if len(self._indexes) == _MOST_INDEXES:
                    del self._indexes[next(iter(self._indexes))]
                self._indexes[markup] = token_index(self._tokenizer, markup)
            return self._indexes[markup]


def _markup(reply_format: ReplyFormat) -> list[str]:
    channels = reply_format.channels
    tags = [reply_format.thinking or (), *channels.thoughts, *channels.answers]
    texts = [channels.gap, *(text for pair in tags for text in pair)]
    if syntax := reply_format.calls:
        texts += syntax.texts
        texts += [GEMMA_QUOTE] if syntax.notation == "gemma" else []
    return texts


def _matcher(index: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    if len(grammar) > MAX_CHARACTERS or grammar.count("{") > MAX_OBJECTS:
        raise RequestError(
            f"it has over {MAX_OBJECTS:,} objects or {MAX_CHARACTERS:,} characters; simplify it"
        )
    with ThreadPoolExecutor(1) as compiler:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            compiling = compiler.submit(
                llguidance.LLMatcher, index, grammar, log_level=0, limits=_LIMITS
            )
            threading.stack_size(usual)
        matcher = compiling.result()
    if matcher.is_error():
        raise RequestError(_problem(matcher.get_error()))
    return matcher


def _problem(report: str) -> str:
    """One line of a report that also quotes the grammar, most of which the user did not write."""
    lines = report.splitlines()
    details = [line.removeprefix("error: ") for line in lines[1:] if line.startswith("error: ")]
    return " ".join([re.sub(r"^at \d+\(\d+\): ", "", lines[0]), *details])
