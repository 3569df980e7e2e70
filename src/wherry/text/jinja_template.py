"""The chat template that a model's own file carries."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial

from wherry.errors import RequestError
from wherry.protocol.messages import Json, Message, ToolCall
from wherry.protocol.pictures import split_at
from wherry.text import history
from wherry.text.budget import OverBudgetError
from wherry.text.jinja_sandbox import compile_jinja
from wherry.text.reply import known, probe
from wherry.text.reply.writing import to_json
from wherry.text.template import Conversation, Features
from wherry.text.vocabulary import Vocabulary
from wherry.weights.metadata import Metadata

_USES_TOOLS = re.compile(r"\b(if|in|set|not|and|or)\s+\(?tools\b|\btools\s*(\||is\b)")
_TOOL_FORMS = ("usual", "text arguments", "functions")
_CLOSED = {"add_generation_prompt": False}


@dataclass(frozen=True)
class JinjaSource:
    text: str
    start_token: str = ""
    end_token: str = ""

    @classmethod
    def of(cls, metadata: Metadata) -> "JinjaSource | None":
        if not (text := metadata.text("tokenizer.chat_template", "")):
            return None
        vocabulary = Vocabulary(metadata)
        ends = (vocabulary.start, vocabulary.end)
        return cls(text, *("" if token is None else vocabulary.tokens[token] for token in ends))


class JinjaTemplate:
    def __init__(self, source: JinjaSource) -> None:
        self._source = source
        self._render = compile_jinja(source.text)
        thinking, channels = known.thinking_in(source.text)
        self._tool_form = _TOOL_FORMS[0]
        # A template that never lists the tools could not tell the model of them.
        written = known.calls_in(source.text)
        calls = written if _USES_TOOLS.search(source.text) else None
        with suppress(OverBudgetError):  # A request that needs the template is told.
            # Older templates take tools and calls in other forms, and fail with the usual ones.
            running = (form for form in _TOOL_FORMS if self._probed(probe.ONE_CALL, form))
            self._tool_form = next(running, self._tool_form)
            found = probe.CallProbe(partial(self._probed, form=self._tool_form), thinking)
            calls = found.syntax(written) if found.lists_tools else calls
        self.features = Features(calls, thinking, channels)

    def _probed(self, reply: Message, form: str) -> str:
        chat = Conversation((probe.QUESTION, reply))
        texts = [message.content for message in chat.messages]
        for contents in (texts, [_parts([text]) for text in texts]):
            try:
                text = self._render(self._variables(chat, probe.TOOLS, contents, form) | _CLOSED)
            except OverBudgetError:
                raise
            except RequestError:
                continue
            if probe.QUESTION.content in text:
                return text
        return ""

    def render(self, conversation: Conversation) -> str:
        refusals = []
        for attempt, tools in self._attempts(conversation):
            try:
                return history.continued(partial(self._text, tools=tools), attempt)
            except OverBudgetError:
                raise
            except RequestError as error:
                refusals.append(error)
        raise refusals[-1]

    def _attempts(self, given: Conversation) -> Iterator[tuple[Conversation, list[Json] | None]]:
        """The conversation as given, and then in the plainer shapes that some templates need."""
        messages = self._fitted(history.paired(given.messages))
        yield replace(given, messages=messages), list(given.tools) or None
        tools = [t | {"function": _completed(t["function"])} for t in given.tools]
        # A template made for tools alone may not expect there to be none.
        yield replace(given, messages=messages), tools
        for start in (1, 0):
            plain = history.merged(history.systems_as_user(messages, start))
            yield replace(given, messages=plain), tools or None

    def _fitted(self, messages: history.Messages) -> history.Messages:
        """Mends ahead what a template would drop in silence, since no refusal would come."""
        calls = self.features.calls
        if calls and calls.separator is None:
            messages = history.one_call_a_turn(messages)
        if calls == known.HARMONY:
            messages = history.with_preambles_as_thinking(messages)
        if calls in (known.MISTRAL_LIST, known.MISTRAL_WITH_IDS):
            messages = history.with_short_ids(messages)
        if any(m.role == "system" for m in messages[1:]) and not self._takes_later_systems:
            messages = history.systems_as_user(messages, 1)
        return messages

    @cached_property
    def _takes_later_systems(self) -> bool:
        roles = ("system", "user", "assistant", "system", "user")
        messages = tuple(Message(role, f"\ufdee{n}") for n, role in enumerate(roles))
        try:
            text = self._text(Conversation(messages), None)
        except RequestError:
            return False
        return all(message.content in text for message in messages)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that see take a content only as a list, and skip a string."""
        probe = Conversation((message := Message("user", "\ufdee"),))

        def shows(content: object) -> bool:
            try:
                return message.content in self._filled(probe, None, [content])
            except RequestError:
                return False

        is_for_parts = "image" in self._source.text and not shows(message.content)
        return is_for_parts and shows(_parts([message.content]))

    def _text(self, conversation: Conversation, tools: list[Json] | None) -> str:
        """A template that knows of pictures gets them as parts, and frames them in its own way."""
        messages = conversation.messages
        plain = [_parts([m.content]) if self._needs_parts else m.content for m in messages]
        if conversation.marks:
            own = (conversation.marks if m.role == "user" else () for m in messages)
            splits = [split_at(marks, m.content) for marks, m in zip(own, messages, strict=True)]
            contents = [_parts(s) if s[1:] else p for s, p in zip(splits, plain, strict=True)]
            marks = [mark for split in splits for mark in split[1::2]]
            with suppress(RequestError):
                texts = self._filled(conversation, tools, contents).split(conversation.placeholder)
                if len(texts) == len(marks) + 1:
                    return "".join(a + b for a, b in zip(texts, [*marks, ""], strict=True))
        return self._filled(conversation, tools, plain)

    def _filled(
        self, conversation: Conversation, tools: list[Json] | None, contents: Sequence[object]
    ) -> str:
        return self._render(self._variables(conversation, tools, contents, self._tool_form))

    def _variables(
        self,
        conversation: Conversation,
        tools: list[Json] | None,
        contents: Sequence[object],
        form: str,
    ) -> dict[str, object]:
        messages, think = conversation.messages, conversation.think
        variables: dict[str, object] = {
            "messages": [_as_json(*pair, form) for pair in zip(messages, contents, strict=True)],
            "tools": tools,
            "documents": None,
            "add_generation_prompt": not history.is_unfinished(messages[-1]),
            "bos_token": self._source.start_token,
            "eos_token": self._source.end_token,
        }
        if form == "functions":
            functions = to_json([tool["function"] for tool in tools or ()])
            variables |= {"functions": functions, "datetime": f"{date.today():%b %d %Y}"}
        if think is not None:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), bool(think))
        if isinstance(think, str):
            effort = history.reasoning_effort(think)
            # Qwen3.8 has its own word for the highest level, and refuses the usual one.
            is_extra = effort == "high" and "xhigh" in self._source.text
            variables["reasoning_effort"] = "xhigh" if is_extra else effort
        return variables | conversation.variables


def _completed(function: Json) -> Json:
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: function.get(key) or value for key, value in missing.items()}


def _parts(split: list[str]) -> list[Json]:
    """Takes texts with a mark between each two."""
    kept = ((n, text) for n, text in enumerate(split) if text or len(split) == 1)
    return [{"type": "image"} if n % 2 else {"type": "text", "text": text} for n, text in kept]


def _as_json(message: Message, content: object, form: str) -> Json:
    def function(call: ToolCall) -> Json:
        arguments = to_json(call.arguments) if form == "text arguments" else call.arguments
        return {"name": call.name, "arguments": arguments}

    calls = [{"id": c.id, "type": "function", "function": function(c)} for c in message.tool_calls]
    optional = {
        "reasoning_content": message.thinking,
        "thinking": message.thinking,
        "tool_calls": calls,
        "name": message.tool_name,
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content, **given}
