"""The format of GLM-4.7."""

from wherry.text.builtin.turns import runs
from wherry.text.reply import known
from wherry.text.reply.writing import calls_text, to_json
from wherry.text.template import Conversation

_OFFER = (
    "<|system|>\n# Tools\n\nThe tools that are at hand stand between <tools></tools> tags:\n"
    "<tools>\n{}\n</tools>\n\nTo use one, write its name and arguments like this:\n"
    "<tool_call>{{function-name}}<arg_key>{{arg-key-1}}</arg_key><arg_value>{{arg-value-1}}"
    "</arg_value><arg_key>{{arg-key-2}}</arg_key><arg_value>{{arg-value-2}}</arg_value>..."
    "</tool_call>"
)


def glm(conversation: Conversation) -> str:
    declared = "\n".join(map(to_json, conversation.tools))
    parts = ["[gMASK]<sop>", declared and _OFFER.format(declared)]
    for run, is_current in runs(conversation.messages):
        if (message := run[0]).role == "tool":
            parts.append("<|observation|>")
            parts += (f"<tool_response>{result.content}</tool_response>" for result in run)
        elif message.role == "assistant":
            thought = (
                f"<think>{message.thinking.strip()}" if is_current and message.thinking else ""
            )
            calls = calls_text(known.GLM, message.tool_calls)
            parts.append(f"<|assistant|>{thought}</think>{message.content.strip()}{calls}")
        elif message.role in ("system", "user"):
            parts.append(f"<|{message.role}|>{message.content}")
    start = "</think>" if conversation.think is False else "<think>"
    return "".join([*parts, "<|assistant|>", start])
