"""Makes a request's prompt, and fits it to the context."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import islice

from wherry.errors import RequestError
from wherry.messages import Message, Request
from wherry.phases import timed
from wherry.text.budget import OverBudgetError
from wherry.text.omissions import omissions
from wherry.text.shield import Shield
from wherry.text.template import Conversation, Template
from wherry.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    truncated_tokens: int = 0
    warnings: list[str] = field(default_factory=list)


def tokens_to_keep(request: Request, prompt: Prompt, context: int) -> int:
    """How many tokens at the start survive a cut. There must be something left to cut."""
    wanted = request.options.num_keep
    return min(len(prompt.tokens) if wanted < 0 else wanted, context // 2)


class PromptMaker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._shield = Shield(tokenizer.vocabulary)

    def make(self, request: Request, template: Template | None, context: int) -> Prompt:
        """`template` is None for a raw prompt."""
        whole = prompt = self._render(request, template, request.messages)
        if not whole.tokens:
            raise RequestError("the prompt has no tokens; give the model some text")
        warnings = self._tokenizer.losses(whole.text)
        warnings += omissions(template, request.messages) if template else []
        if len(whole.tokens) > context and request.truncate:
            prompt, dropped = self._drop_messages(request, template, whole, context)
            if dropped:
                warnings.append(
                    f"the {dropped} oldest messages were left out to fit the context of "
                    f"{context} tokens; raise num_ctx to keep them"
                )
        if len(prompt.tokens) > context and request.truncate:
            length, prompt = len(prompt.tokens), self._cut_middle(request, prompt, context)
            warnings.append(
                f"{length - len(prompt.tokens)} tokens were cut from the prompt to fit the "
                f"context of {context} tokens; raise num_ctx to keep them"
            )
        lost = len(whole.tokens) - len(prompt.tokens)
        return replace(prompt, truncated_tokens=lost, warnings=warnings)

    def _render(
        self, request: Request, template: Template | None, messages: tuple[Message, ...]
    ) -> Prompt:
        tokenizer, marker = self._tokenizer, ""
        if template is None:
            text = request.raw or ""
        else:
            conversation = Conversation(messages, request.tools, request.think, request.suffix)
            if not template.features.passes_through:
                conversation, marker = self._shield.apply(conversation)
            with timed("template"):
                text = template.render(conversation)
        with timed("tokenize"):
            tokens, text = (
                tokenizer.with_start(tokenizer.encode(text, marker)),
                text.replace(marker, ""),
            )
        if request.context:
            text = tokenizer.decode(request.context) + text
            tokens = tokenizer.with_start(request.context + tokens[len(tokenizer.opening) :])
        return Prompt(text, tokens)

    def _drop_messages(
        self, request: Request, template: Template | None, whole: Prompt, context: int
    ) -> tuple[Prompt, int]:
        """Leave out as few of the oldest as will do. System messages and the last one stay."""
        messages = request.messages
        droppable = [n for n, message in enumerate(messages[:-1]) if message.role != "system"]

        def without(count: int) -> Prompt | None:
            gone = set(droppable[:count])
            try:
                kept = tuple(message for n, message in enumerate(messages) if n not in gone)
                return self._render(request, template, kept)
            except OverBudgetError:
                raise
            except RequestError:
                # Some templates refuse a history that does not start with the user.
                return None

        def first_accepted(count: int) -> tuple[Prompt, int]:
            later = range(count + 1, len(droppable))
            at_users = (n for n in later if messages[droppable[n]].role == "user")
            counts = dict.fromkeys((count, *islice(at_users, 1), len(droppable)))
            attempts = ((without(n), n) for n in counts if n <= len(droppable))
            return next(((prompt, n) for prompt, n in attempts if prompt), (whole, 0))

        counts = range(1, len(droppable))
        fewest = bisect_left(
            counts, True, key=lambda n: len(first_accepted(n)[0].tokens) <= context
        )
        return first_accepted(1 + fewest)

    def _cut_middle(self, request: Request, prompt: Prompt, context: int) -> Prompt:
        # Without room for the reply, its first token would bring on a second, larger cut.
        wanted = request.options.num_predict
        length = context - min(context // 4, wanted if wanted >= 0 else context)
        keep = tokens_to_keep(request, prompt, context)
        tokens = prompt.tokens[:keep] + prompt.tokens[len(prompt.tokens) - (length - keep) :]
        return Prompt(self._tokenizer.decode(tokens), tokens)
