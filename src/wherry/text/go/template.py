"""Renders a conversation with a Go template, by Ollama's rules."""

from collections.abc import Iterator
from dataclasses import replace

from wherry.protocol.messages import Message
from wherry.text.budget import Budget, check_source
from wherry.text.go.data import message_record, tool_records
from wherry.text.go.features import fields_used, infer_features
from wherry.text.go.interpreter import execute
from wherry.text.go.parser import parse
from wherry.text.go.syntax import Block, Node, Path, Pipeline, fields_in, walk
from wherry.text.history import merged
from wherry.text.template import Conversation


class GoTemplate:
    def __init__(self, source: str) -> None:
        check_source(source)
        tree = parse(source)
        used = fields_used(tree)
        self.features = infer_features(tree)
        self._runs_once = "Messages" in used
        if not self._runs_once and "Response" not in used:
            tree = replace(tree, nodes=(*tree.nodes, Pipeline((Path(".", ("Response",)),))))
        self._tree = tree

    def render(self, conversation: Conversation) -> str:
        messages, think, budget = merged(conversation.messages), conversation.think, Budget()
        common = {
            **dict.fromkeys(("System", "Prompt", "Response", "Suffix"), ""),
            "Think": bool(think),
            "ThinkLevel": think if isinstance(think, str) else "",
            "IsThinkSet": think is not None,
        }
        if conversation.suffix:
            gap = {"Prompt": conversation.messages[-1].content, "Suffix": conversation.suffix}
            return execute(self._tree, common | gap, budget)
        if self._runs_once:
            whole = {
                "System": "\n\n".join(m.content for m in messages if m.role == "system"),
                "Messages": list(map(message_record, messages)),
                "Tools": tool_records(conversation.tools),
            }
            return execute(self._tree, common | whole, budget)
        *earlier, last = _turns(messages)
        unfinished = replace(self._tree, nodes=_up_to_response(self._tree.nodes))
        runs = [*((self._tree, turn) for turn in earlier), (unfinished, last)]
        return "".join(execute(tree, common | turn, budget) for tree, turn in runs)


def _turns(messages: tuple[Message, ...]) -> Iterator[dict[str, str]]:
    """The turns for a template that knows one exchange. A tool's result is given as the user's."""
    turn: dict[str, str] = {}
    for message in messages:
        field = {"system": "System", "assistant": "Response"}.get(message.role, "Prompt")
        if turn and (field == "System" or (field == "Prompt" and "Response" in turn)):
            yield turn
            turn = {}
        turn[field] = f"{turn[field]}\n\n{message.content}" if field in turn else message.content
    yield turn


def _up_to_response(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The nodes without what follows the first place where the response is written."""
    for index, node in enumerate(nodes):
        if _writes_response((node,)):
            if isinstance(node, Block) and _writes_response(node.body):
                node = replace(node, body=_up_to_response(node.body), otherwise=())
            elif isinstance(node, Block):
                node = replace(node, otherwise=_up_to_response(node.otherwise))
            return (*nodes[:index], node)
    return nodes


def _writes_response(nodes: tuple[Node, ...]) -> bool:
    return any(isinstance(n, Pipeline) and "Response" in fields_in(n) for n in walk(nodes))
