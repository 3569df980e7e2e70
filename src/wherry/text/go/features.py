"""What a template shows of its model: whether it calls tools and thinks, and with which tags."""

import re

from wherry.text.go.syntax import Block, Node, Tree, fields_in, walk
from wherry.text.template import Features
from wherry.text.thinking import ThinkingTags
from wherry.text.tool_calls import CallSyntax


def fields_used(tree: Tree) -> set[str]:
    bodies = (tree.nodes, *tree.definitions.values())
    return {name for nodes in bodies for node in walk(nodes) for name in fields_in(node)}


def infer_features(tree: Tree) -> Features:
    used = fields_used(tree)
    return Features(
        calls=_call_syntax(tree.nodes) if "Tools" in used else None,
        thinking=_thinking_tags(tree.nodes),
        inserts="Suffix" in used,
        passes_through=not _texts(tree.nodes) and used <= {"Prompt", "Response", "System"},
    )


def _texts(nodes: tuple[Node, ...]) -> list[str]:
    return [node.strip() for node in walk(nodes) if isinstance(node, str) and node.strip()]


def _blocks(nodes: tuple[Node, ...], keyword: str, field: str) -> list[Block]:
    blocks = (node for node in walk(nodes) if isinstance(node, Block))
    return [block for block in blocks if block.keyword == keyword and field in fields_in(block)]


def _call_syntax(nodes: tuple[Node, ...]) -> CallSyntax:
    blocks = _blocks(nodes, "if", "ToolCalls")
    body = blocks[0].body if blocks else ()
    first = next((n for n in walk(body) if not isinstance(n, Block) and str(n).strip()), "")
    tag = first.partition("{")[0].strip() if isinstance(first, str) else ""
    # What stands outside the braces of the JSON is markup.
    outside = (re.sub(r'^.*\}|\{.*$|^.*".*$', " ", text, flags=re.DOTALL) for text in _texts(body))
    return CallSyntax(tag or "{", tuple(word for text in outside for word in text.split()))


def _thinking_tags(nodes: tuple[Node, ...]) -> ThinkingTags | None:
    for loop in _blocks(nodes, "range", "Messages"):
        for block in (node for node in walk((loop,)) if isinstance(node, Block)):
            for body in (block.body, block.otherwise):
                if any(not isinstance(n, Block) and "Thinking" in fields_in(n) for n in body):
                    first, last = body[0], body[-1]
                    if isinstance(first, str) and isinstance(last, str):
                        tags = ThinkingTags(first.strip(), last.strip())
                        return tags if all(tags) else None
    return None
