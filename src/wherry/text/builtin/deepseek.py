"""The format of DeepSeek V3.1."""

from wherry.text.builtin.turns import split_system
from wherry.text.reply import known
from wherry.text.reply.writing import calls_text, to_json
from wherry.text.template import Conversation

_OFFER = (
    "\n\n## Tools\nThese tools are at hand:\n{}\nTo use one, write its name, and its arguments as "
    "JSON, just like this:\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>"
    "tool_call_arguments<｜tool▁call▁end｜>{{additional_tool_calls}}<｜tool▁calls▁end｜>\n"
)


def deepseek(conversation: Conversation) -> str:
    system, messages = split_system(conversation)
    declared = "".join(
        f"\n### {function['name']}\nDescription: {function.get('description') or ''}\n\n"
        f"Parameters: {to_json(function.get('parameters') or {})}\n"
        for function in (tool["function"] for tool in conversation.tools)
    )
    parts = ["<｜begin▁of▁sentence｜>", system or "", declared and _OFFER.format(declared)]
    # After a result, the model goes on with no new turn.
    last_role = ""
    for message in messages:
        if message.role == "user":
            parts.append(f"<｜User｜>{message.content}")
        elif message.role == "tool":
            parts.append(f"<｜tool▁output▁begin｜>{message.content}<｜tool▁output▁end｜>")
        elif message.role == "assistant":
            start = "" if last_role == "tool" else "<｜Assistant｜></think>"
            calls = calls_text(known.DEEPSEEK, message.tool_calls)
            parts.append(f"{start}{message.content}{calls}<｜end▁of▁sentence｜>")
        last_role = message.role
    if last_role != "tool":
        parts.append("<｜Assistant｜>" + ("<think>" if conversation.think else "</think>"))
    return "".join(parts)
