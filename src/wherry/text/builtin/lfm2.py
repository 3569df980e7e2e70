"""The format of LFM2."""

from wherry.protocol.messages import Message
from wherry.text.builtin.turns import CHATML_ANSWER, chatml, runs, split_system
from wherry.text.reply import known
from wherry.text.reply.writing import calls_text, to_json
from wherry.text.template import Conversation


def lfm2(conversation: Conversation) -> str:
    system, messages = split_system(conversation)
    if conversation.tools:
        offer = f"List of tools: <|tool_list_start|>{to_json(conversation.tools)}<|tool_list_end|>"
        system = f"{system}\n{offer}" if system else offer
    turns = [("system", system)] if system else []
    for run, is_current in runs(messages):
        turns += [(message.role, _text(message, is_current)) for message in run]
    return f"<|startoftext|>{chatml(turns)}{CHATML_ANSWER}"


def _text(message: Message, is_current: bool) -> str:
    if message.role == "tool":
        return f"<|tool_response_start|>{message.content}<|tool_response_end|>"
    thought = f"<think>{message.thinking}</think>" if is_current and message.thinking else ""
    parts = (calls_text(known.LFM2, message.tool_calls), message.content)
    return thought + "\n".join(filter(None, parts))
