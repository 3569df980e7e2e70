"""Qwen's formats, and Nemotron's, which is made of theirs."""

from collections.abc import Callable, Iterable

from wherry.protocol.messages import Json, Message
from wherry.text.builtin.turns import CHATML_ANSWER, chatml, runs, split_system
from wherry.text.history import reasoning_effort
from wherry.text.reply import known
from wherry.text.reply.writing import calls_text, to_json
from wherry.text.schemas import properties
from wherry.text.template import Conversation

_JSON_OFFER = (
    "# Tools\n\nThe tools that are at hand stand between <tools></tools> tags:\n"
    "<tools>\n{}\n</tools>\n\n"
    "To use one, write its name and arguments as JSON, between <tool_call></tool_call> tags:\n"
    '<tool_call>\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)
_XML_OFFER = (
    "# Tools\n\nThese tools are at hand:\n\n<tools>\n{}\n</tools>\n\n"
    "To use one, write a block like this:\n\n"
    "<tool_call>\n<function=example_function_name>\n"
    "<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
    "<parameter=example_parameter_2>\nvalue_2\n</parameter>\n</function>\n</tool_call>\n\n"
    "<IMPORTANT>\n- {}\n- Give every parameter that a tool requires.\n"
    "- Say what you need to before your calls, and nothing after them.\n"
    "- When no tool would help, just answer.\n</IMPORTANT>"
)
_NESTING = (
    "Each <function=...></function> block stands inside its own <tool_call></tool_call> tags."
)
_WRAPPING = "Each call starts with <tool_call> and ends with </tool_call>."
_EFFORTS = {
    "low": "Reasoning effort: low. Think only briefly before you answer.",
    "high": "Reasoning effort: xhigh. Think at length, and check your work before you answer.",
}


def qwen3(conversation: Conversation, *, thinks: bool) -> str:
    system, messages = split_system(conversation)
    if conversation.tools:
        system = _paragraphs(system, json_offer(conversation.tools))

    def answer(message: Message, is_current: bool) -> str:
        content, thought = message.content, ""
        if thinks and is_current and (message.thinking or message is messages[-1]):
            content, thought = content.lstrip("\n"), _thought(message.thinking.strip("\n"))
        calls = calls_text(known.HERMES, message.tool_calls)
        return thought + "\n".join(filter(None, [content, calls]))

    prompt = _chat(system, messages, answer) + CHATML_ANSWER
    return prompt + (_thinking_start(conversation) if thinks else "")


def qwen35(conversation: Conversation, *, keeps_thinking: bool = False, effort: str = "") -> str:
    system, messages = split_system(conversation)
    declared = "\n".join(map(to_json, conversation.tools))
    tools = declared and _XML_OFFER.format(declared, _NESTING)
    system = _paragraphs(effort, tools, system and system.strip()) or None

    def answer(message: Message, is_current: bool) -> str:
        thought = _thought(message.thinking.strip()) if is_current or keeps_thinking else ""
        return thought + _paragraphs(message.content.strip(), _xml_calls(message))

    prompt = _chat(system, messages, answer, str.strip) + CHATML_ANSWER
    return prompt + _thinking_start(conversation)


def qwen38(conversation: Conversation) -> str:
    think = conversation.think
    level = reasoning_effort(think) if isinstance(think, str) else "" if think is False else "high"
    return qwen35(conversation, keeps_thinking=True, effort=_EFFORTS.get(level, ""))


def qwen3_coder(conversation: Conversation) -> str:
    system, messages = split_system(conversation)
    if conversation.tools:
        declared = (_declaration(tool["function"]) for tool in conversation.tools)
        system = _paragraphs(system, _XML_OFFER.format("\n".join(declared), _WRAPPING))

    def answer(message: Message, is_current: bool) -> str:
        if not message.tool_calls:
            return message.content
        return _paragraphs(message.content.strip(), _xml_calls(message))

    return _chat(system, messages, answer, after_results="\n") + CHATML_ANSWER


def nemotron(conversation: Conversation, *, thought_end: str) -> str:
    system, messages = split_system(conversation)
    declared = "\n".join(_declaration(tool["function"]) for tool in conversation.tools)
    system = _paragraphs(system, declared and _XML_OFFER.format(declared, _NESTING))

    def answer(message: Message, is_current: bool) -> str:
        thought = "<think></think>"
        if message.thinking.strip() and is_current:
            thought = f"<think>\n{message.thinking}{thought_end}"
        elif message.thinking.strip() and not message.tool_calls:
            thought = f"<think>{thought_end.lstrip()}"
        text = (thought + message.content).strip()
        return f"{text}\n{_xml_calls(message)}\n" if message.tool_calls else text

    start = "<think></think>" if conversation.think is False else "<think>\n"
    return _chat(system, messages, answer, after_results="\n") + CHATML_ANSWER + start


def _chat(
    system: str | None,
    messages: tuple[Message, ...],
    answer: Callable[[Message, bool], str],
    tidy: Callable[[str], str] = str,
    after_results: str = "",
) -> str:
    turns = [] if system is None else [("system", system)]
    for run, is_current in runs(messages):
        if (role := run[0].role) == "tool":
            results = (f"<tool_response>\n{tidy(m.content)}\n</tool_response>" for m in run)
            turns.append(("user", "\n".join(results) + after_results))
        elif role == "assistant":
            turns.append((role, answer(run[0], is_current)))
        else:
            turns.append((role, tidy(run[0].content)))
    return chatml(turns)


def _thought(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n"


def _thinking_start(conversation: Conversation) -> str:
    return _thought("") if conversation.think is False else "<think>\n"


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def json_offer(tools: Iterable[Json]) -> str:
    return _JSON_OFFER.format("\n".join(map(to_json, tools)))


def _xml_calls(message: Message) -> str:
    return calls_text(known.QWEN_XML, message.tool_calls, _bare)


def _bare(value: object) -> str:
    return to_json(value) if isinstance(value, dict | list) else str(value)


def _declaration(function: Json) -> str:
    schema = function.get("parameters") or {}
    lines = ["<function>", *_elements(function, "name", "description"), "<parameters>"]
    for name, fields in properties(schema).items():
        fields = (fields if isinstance(fields, dict) else {}) | {"name": name}
        first = ("name", "type", "description")
        lines += ["<parameter>", *_elements(fields, *first), *_rest(fields, *first), "</parameter>"]
    lines += [*_rest(schema, "type", "properties"), "</parameters>"]
    return "\n".join(
        [*lines, *_rest(function, "type", "name", "description", "parameters"), "</function>"]
    )


def _elements(fields: Json, *keys: str) -> list[str]:
    return [f"<{key}>{str(fields[key]).strip()}</{key}>" for key in keys if key in fields]


def _rest(fields: Json, *shown: str) -> list[str]:
    return [f"<{key}>{_bare(value)}</{key}>" for key, value in fields.items() if key not in shown]
