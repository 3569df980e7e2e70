"""Makes a request's prompt, and fits it to the context."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from wherry.errors import RequestError
from wherry.protocol.messages import Request
from wherry.protocol.phases import timed
from wherry.protocol.sequence_input import SequenceInput
from wherry.text.context import Context
from wherry.text.escaping import ControlTokenEscaper
from wherry.text.history import Messages, is_unfinished
from wherry.text.omissions import with_all_shown
from wherry.text.pictures import PromptPictures
from wherry.text.template import Conversation, Template
from wherry.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    text: str
    input: SequenceInput
    truncated_tokens: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.input.tokens


def tokens_to_keep(request: Request, prompt: Prompt, context: int) -> int:
    """The number of tokens at the start that survive a cut. There must be something left to cut."""
    wanted = request.options.num_keep
    return min(len(prompt.tokens) if wanted < 0 else wanted, context // 2)


class PromptMaker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._escaper = ControlTokenEscaper(tokenizer.vocabulary)

    def make(
        self,
        request: Request,
        template: Template | None,
        context: Context,
        pictures: PromptPictures | None = None,
    ) -> Prompt:
        """`template` is None for a raw prompt. One that is only rendered may be too long."""
        pictures = pictures or PromptPictures()
        render = partial(self._render, request, template, pictures)
        whole = prompt = render(request.messages)
        if not whole.tokens:
            raise RequestError("the prompt has no tokens; give the model some text")
        wanted, most, warnings = request.options.num_predict, context.tokens, [*pictures.warnings]
        room = min(most // 4, wanted if wanted >= 0 else most)
        is_window = request.truncate is None and context.is_chosen
        if len(whole.tokens) > most - room and (request.truncate or is_window):
            shorter, dropped = self._drop_messages(request, render, whole, most - room)
            has_room, must_shrink = len(shorter.tokens) <= most - room, len(whole.tokens) > most
            if dropped and (has_room or (must_shrink and request.truncate)):
                prompt = shorter
                warnings.append(
                    f"the {dropped} oldest messages were left out to fit the context of {most} "
                    f"tokens; to keep them, {context.remedy}"
                )
        if (length := len(prompt.tokens)) > most and request.truncate:
            prompt = self._cut_middle(request, prompt, most, room)
            if not prompt.tokens:
                raise context.too_long("prompt", length, may_cut=False)
            warnings.append(
                f"{length - len(prompt.tokens)} tokens were cut from the prompt to fit the "
                f"context of {most} tokens; to keep them, {context.remedy}"
            )
        elif length > most and not request.render_only:
            raise context.too_long("prompt", length, may_cut=request.truncate is None)
        warnings += [
            f"a message holds something that the model cannot read ({kind}); it was told so"
            for kind in sorted({kind for message in request.messages for kind in message.unread})
        ]
        lost = len(whole.tokens) - len(prompt.tokens)
        return replace(prompt, truncated_tokens=lost, warnings=warnings)

    def _render(
        self,
        request: Request,
        template: Template | None,
        pictures: PromptPictures,
        messages: Messages,
    ) -> Prompt:
        tokenizer, marker = self._tokenizer, ""
        if request.tokens is not None:
            given = SequenceInput(list(request.tokens), request.cache_scope)
            return Prompt(tokenizer.decode(request.tokens), given)
        if template is None:
            text = request.raw or ""
        else:
            conversation = Conversation(
                messages,
                request.tools,
                request.think,
                request.suffix,
                tuple(pictures.by_mark),
                pictures.placeholder,
                request.template_variables,
            )
            if not template.features.passes_through:
                conversation, marker = self._escaper.apply(conversation)
            with timed("template"):
                # Whoever renders a template of their own wants to see just what that writes.
                if not (request.go_template and request.render_only):
                    skips_stored = bool(request.go_template or request.suffix)
                    conversation = with_all_shown(template, conversation, skips_stored=skips_stored)
                text = template.render(conversation)
            # Some templates open a thought whatever they are told.
            tags, is_continued = template.features.thinking, is_unfinished(messages[-1])
            if request.think is False and tags and tags.opened_by(text) and not is_continued:
                text += f"\n{tags.closing}\n\n"
        with timed("tokenize"):
            tokens, spans = pictures.encode(tokenizer, text, marker, request.context or [])
        if messages and any(m in messages[-1].content and m not in text for m in pictures.by_mark):
            raise RequestError("the template has no place for a picture; use another template")
        text = tokenizer.decode(request.context or []) + pictures.shown(text.replace(marker, ""))
        return Prompt(text, SequenceInput(tokens, request.cache_scope, pictures=spans))

    def _drop_messages(
        self, request: Request, render: Callable[[Messages], Prompt], whole: Prompt, most: int
    ) -> tuple[Prompt, int]:
        """The prompt without as few of the oldest messages as will do, or as many as may go."""
        messages = request.messages
        gone, counts = _expendable(messages, within_turn=bool(request.truncate))

        def without(count: int) -> Prompt:
            left_out = set(gone[:count])
            kept = tuple(message for n, message in enumerate(messages) if n not in left_out)
            return render(kept)

        if not counts:
            return whole, 0
        count = counts[bisect_left(counts[:-1], True, key=lambda n: len(without(n).tokens) <= most)]
        return without(count), count

    def _cut_middle(self, request: Request, prompt: Prompt, context: int, room: int) -> Prompt:
        keep = tokens_to_keep(request, prompt, context)
        rest = context - room - keep
        shorter = prompt.input.cut(keep, len(prompt.tokens) - rest)
        return Prompt(self._tokenizer.decode(shorter.tokens), shorter)


def _expendable(messages: Messages, within_turn: bool) -> tuple[list[int], list[int]]:
    """The places of the messages that may go, in order, and how many of them may go together.

    Whole turns go first. `within_turn` adds the newest turn's earlier calls, each with its results.
    System messages and the newest user message always stay.
    """
    task = max((n for n, message in enumerate(messages) if message.role == "user"), default=-1)
    gone: list[int] = []
    counts = []
    for n, message in enumerate(messages if within_turn else messages[: task + 1]):
        if gone and message.role == ("user" if n <= task else "assistant"):
            counts.append(len(gone))
        if message.role != "system" and n != task:
            gone.append(n)
    return gone, list(dict.fromkeys(counts))
