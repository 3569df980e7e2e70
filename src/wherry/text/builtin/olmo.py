"""The format of OLMo 3."""

from wherry.text.builtin.turns import CHATML_ANSWER, chatml, split_system
from wherry.text.reply import known
from wherry.text.reply.writing import calls_text, to_json
from wherry.text.template import Conversation

_ROLE = "You are a helpful assistant."
_OFFER = (
    " The functions that are at hand stand between <functions></functions> tags. To use some, write"
    " the calls between <function_calls></function_calls> tags. Do not guess their arguments."
)
_NO_OFFER = " No functions are at hand. <functions></functions>"


def olmo(conversation: Conversation, *, thinks: bool = False) -> str:
    system, messages = split_system(conversation)
    if conversation.tools:
        system = f"{system or _ROLE + _OFFER}<functions>{to_json(conversation.tools)}</functions>"
    elif thinks:
        system = system + _NO_OFFER if system else _ROLE
    turns = [("system", system or _ROLE + _NO_OFFER)]
    for message in messages:
        text = message.content + calls_text(known.OLMO, message.tool_calls)
        turns.append(("environment" if message.role == "tool" else message.role, text))
    return chatml(turns) + CHATML_ANSWER + ("<think>" if thinks else "")
