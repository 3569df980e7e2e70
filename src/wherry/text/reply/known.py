"""The ways in which known models write calls and thinking."""

from dataclasses import replace

from wherry.text.reply.syntax import CallSyntax, Channels, Head, Tags

NAME, ARGUMENTS = '{"name": "', '", "arguments": '

THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
GEMMA_THINK = Tags("<|channel>thought", "<channel|>")
HARMONY_THINK = Tags("<|channel|>analysis<|message|>", "<|end|>")

GEMMA_CHANNELS = Channels(thoughts=(GEMMA_THINK,))
GRANITE_CHANNELS = Channels(answers=(Tags("<response>", "</response>"),))
HARMONY_CHANNELS = Channels(
    thoughts=(HARMONY_THINK,),
    answers=tuple(
        Tags(f"<|channel|>{name}{kind}<|message|>", "<|end|>")
        for name in ("final", "commentary")
        for kind in ("", " json", " <|constrain|>json", " <|constrain|>JSON")
    ),
    gap="<|start|>assistant",
    answer_opening="<|channel|>final<|message|>",
)

HERMES = CallSyntax(
    (Head("<tool_call>", f"\n{NAME}", ARGUMENTS),),
    closing="}\n</tool_call>",
    separator=f"\n<tool_call>\n{NAME}",
)
QWEN_XML = CallSyntax(
    (Head("<tool_call>", "\n<function=", ">\n"), Head("<function=", "", ">\n")),
    closing="</function>\n</tool_call>",
    separator="\n<tool_call>\n<function=",
    notation="xml",
)
PYTHON_TAG = Head("<|python_tag|>", NAME, '", "parameters": ')
LLAMA = CallSyntax((Head("{", NAME[1:], '", "parameters": '), PYTHON_TAG), closing="}")
MISTRAL_LIST = CallSyntax(
    (Head("[TOOL_CALLS]", f"[{NAME}", ARGUMENTS),), closing="}", separator=f", {NAME}", ending="]"
)
MISTRAL = CallSyntax((Head("[TOOL_CALLS]", "", "[ARGS]"),), separator="[TOOL_CALLS]")
# The id is the model's own, and is not passed on.
MISTRAL_WITH_IDS = replace(MISTRAL, heads=(Head("[TOOL_CALLS]", "", "[CALL_ID]a1b2c3d4e[ARGS]"),))
GRANITE = replace(MISTRAL_LIST, heads=(Head("<|tool_call|>", f"[{NAME}", ARGUMENTS),))
GEMMA = CallSyntax(
    (Head("<|tool_call>", "call:", ""),),
    closing="<tool_call|>",
    separator="<|tool_call>call:",
    notation="gemma",
)
# A call ends with <|call|>, which also ends the reply.
HARMONY = CallSyntax(
    (
        Head("<|channel|>commentary to=functions.", "", " <|constrain|>json<|message|>"),
        Head("<|channel|>analysis to=functions.", "", "<|message|>"),
        Head("to=functions.", "", "<|channel|>commentary json<|message|>"),
    ),
    variants=("<|constrain|>", "json", "code"),
    # Tools that the model was trained with, such as python, have no prefix.
    other_heads=(
        *(
            Head(f"<|channel|>{channel} to=", "", "<|message|>")
            for channel in ("commentary", "analysis")
        ),
        Head("to=", "", "<|message|>"),
    ),
)
DEEPSEEK_R1 = CallSyntax(
    (Head("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n"),),
    closing="\n```<｜tool▁call▁end｜>",
    separator="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    ending="<｜tool▁calls▁end｜>",
)
DEEPSEEK = CallSyntax(
    (Head("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"),),
    closing="<｜tool▁call▁end｜>",
    separator="<｜tool▁call▁begin｜>",
    ending="<｜tool▁calls▁end｜>",
)

# A Jinja template writes the first format whose texts it all holds. None is one that is not read.
_CALL_SIGNS: tuple[tuple[tuple[str, ...], CallSyntax | None], ...] = (
    (("<|channel|>", "<|call|>"), HARMONY),
    (("<|tool_call>",), GEMMA),
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<tool_call>", "<arg_key>"), None),
    (("<tool_call>",), HERMES),
    (("[TOOL_CALLS]", "[CALL_ID]"), MISTRAL_WITH_IDS),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE),
    (("<｜tool▁calls▁begin｜>", "```json"), DEEPSEEK_R1),
    (("<｜tool▁calls▁begin｜>",), DEEPSEEK),
    (("<|start_header_id|>", '"parameters"'), LLAMA),
)
_THINKING_SIGNS = (
    ("<|channel|>analysis", HARMONY_THINK, HARMONY_CHANNELS),
    ("<|channel>thought", GEMMA_THINK, GEMMA_CHANNELS),
    ("[/THINK]", MISTRAL_THINK, Channels()),
    ("<response></response>", THINK, GRANITE_CHANNELS),
    ("</think>", THINK, Channels()),
)


def calls_in(template: str) -> CallSyntax | None:
    found = (syntax for signs, syntax in _CALL_SIGNS if all(sign in template for sign in signs))
    return next(found, None)


def thinking_in(template: str) -> tuple[Tags | None, Channels]:
    found = ((tags, channels) for sign, tags, channels in _THINKING_SIGNS if sign in template)
    return next(found, (None, Channels()))
