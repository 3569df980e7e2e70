"""Finds in a template whether its model calls tools and thinks, and with which tags."""

import re

from wherry.text.go.syntax import Block, Call, Constant, Node, Pipeline, Tree, fields_in, walk
from wherry.text.reply import known
from wherry.text.reply.syntax import CallSyntax, Head, Tags
from wherry.text.template import Features

# In a sketch of what a template writes, these stand for a name, arguments and the loop's bounds.
_NAME, _ARGUMENTS, _EACH, _END = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_CALL = f"{known.NAME}{_NAME}{known.ARGUMENTS}{_ARGUMENTS}}}"
_MARKS = re.compile("([\ufdd0-\ufdd3])")


def fields_used(tree: Tree) -> set[str]:
    bodies = (tree.nodes, *tree.definitions.values())
    return {name for nodes in bodies for node in walk(nodes) for name in fields_in(node)}


def infer_features(tree: Tree) -> Features:
    used = fields_used(tree)
    text = " ".join(_texts(tree.nodes))
    if "<|start|>" in text and "<|channel|>" in text:
        harmony = known.HARMONY if "Tools" in used else None
        return Features(harmony, known.HARMONY_THINK, known.HARMONY_CHANNELS)
    # A sketch cannot show arguments that are not JSON, nor ids, nor calls that are only spoken of.
    named = known.calls_in(text)
    is_named = named and (
        named.notation != "json" or "ToolCalls" not in used or named == known.MISTRAL_WITH_IDS
    )
    return Features(
        calls=(named if is_named else _call_syntax(tree.nodes)) if "Tools" in used else None,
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
    sketch = _sketch(blocks[0].body if blocks else tuple(_blocks(nodes, "range", "ToolCalls")[:1]))
    parts = _MARKS.split(sketch)
    if parts[1::2] != [_EACH, _NAME, _ARGUMENTS, _END]:
        parts = _MARKS.split(f"{parts[0].partition('{')[0]}{_EACH}{_CALL}{_END}")
    opening, before_name, after_name, closing, ending = parts[::2]
    head = Head.of(opening + before_name, after_name)
    if not head.trigger:  # Nothing marks a call that begins with its name.
        return _call_syntax(())
    comma = ", " if opening.rstrip().endswith("[") and "," not in closing else ""
    # Llama's templates leave out the tag that its models often write.
    others = (known.PYTHON_TAG,) if head.only_first else ()
    return CallSyntax((head,), closing, comma + before_name, ending.rstrip(), other_heads=others)


def _sketch(nodes: tuple[Node, ...]) -> str:
    return "".join(map(_sketch_of, nodes))


def _sketch_of(node: Node) -> str:
    if isinstance(node, str):
        return node
    fields = fields_in(node)
    if isinstance(node, Block):
        if node.keyword == "range" and "ToolCalls" in fields:
            return _EACH + _sketch(node.body) + _END
        # What depends on a condition, such as a comma after all but the last, is left out.
        return _sketch(node.body) if node.keyword == "with" else ""
    commands = node.commands if isinstance(node, Pipeline) and not node.variables else ()
    if len(commands) == 1 and isinstance(commands[0], Constant):
        return str(commands[0].value)
    is_quoted = any(isinstance(each, Call) and each.function == "json" for each in commands)
    marks = {
        "Name": f'"{_NAME}"' if is_quoted else _NAME,
        "Arguments": _ARGUMENTS,
        "Function": _CALL,
        "ToolCalls": f"[{_EACH}{_CALL}{_END}]",
    }
    return next((mark for field, mark in marks.items() if commands and field in fields), "")


def _thinking_tags(nodes: tuple[Node, ...]) -> Tags | None:
    for loop in _blocks(nodes, "range", "Messages"):
        for block in (node for node in walk((loop,)) if isinstance(node, Block)):
            for body in (block.body, block.otherwise):
                if any(not isinstance(n, Block) and "Thinking" in fields_in(n) for n in body):
                    first, last = body[0], body[-1]
                    if isinstance(first, str) and isinstance(last, str):
                        tags = Tags(first.strip(), last.strip())
                        return tags if all(tags) else None
    return None
