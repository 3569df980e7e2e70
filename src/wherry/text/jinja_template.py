"""The chat template that a model's own file carries."""

from dataclasses import dataclass

from wherry.errors import RequestError
from wherry.messages import Json, Message
from wherry.text.jinja_sandbox import compile_jinja
from wherry.text.template import Conversation, Features
from wherry.text.thinking import ThinkingTags
from wherry.text.tool_calls import CallSyntax
from wherry.text.vocabulary import Vocabulary
from wherry.weights.metadata import Metadata

# Stands for the text after a last assistant message, which the model is to continue.
_CONTINUE_HERE = "\ufdef"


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
        has_json_calls = "<tool_call>" in source.text and "<function=" not in source.text
        self.features = Features(
            calls=CallSyntax("<tool_call>", ("</tool_call>",)) if has_json_calls else None,
            thinking=ThinkingTags("<think>", "</think>") if "</think>" in source.text else None,
        )

    def render(self, conversation: Conversation) -> str:
        messages = [_as_json(message) for message in conversation.messages]
        try:
            return self._text(conversation, messages)
        except RequestError:
            if all(message["role"] != "system" for message in messages[1:]):
                raise
        # Some templates allow a system message only at the start. Moving a later one there would
        # change the prefix that is cached, so it stays where it is, as the user's.
        for message in messages[1:]:
            message["role"] = "user" if message["role"] == "system" else message["role"]
        return self._text(conversation, messages)

    def _text(self, conversation: Conversation, messages: list[Json]) -> str:
        last = conversation.messages[-1]
        continues = last.role == "assistant" and not last.tool_calls
        if continues:
            messages = [*messages[:-1], messages[-1] | {"content": last.content + _CONTINUE_HERE}]
        variables: dict[str, object] = {
            "messages": messages,
            "tools": list(conversation.tools) or None,
            "add_generation_prompt": not continues,
            "bos_token": self._source.start_token,
            "eos_token": self._source.end_token,
        }
        if conversation.think is not None:
            variables["enable_thinking"] = bool(conversation.think)
        if isinstance(conversation.think, str):
            variables["reasoning_effort"] = conversation.think
        text = self._render(variables)
        return text.rsplit(_CONTINUE_HERE, 1)[0] if continues else text


def _as_json(message: Message) -> Json:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    optional = {
        "reasoning_content": message.thinking,
        "tool_calls": calls,
        "name": message.tool_name,
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **given}
