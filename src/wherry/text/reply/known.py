"""Written descriptions of how models write calls and thinking.

They serve the built-in formats, the templates that show no call, and habits that no template shows.
"""

from dataclasses import replace

from wherry.text.reply.syntax import ID, CallSyntax, Channels, Head, Parameters, Tags

NAME, ARGUMENTS = '{"name": "', '", "arguments": '

THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
GEMMA_THINK = Tags("<|channel>thought", "<channel|>")
HARMONY_THINK = Tags("<|channel|>analysis<|message|>", "<|end|>")
COHERE_THINK = Tags("<|START_THINKING|>", "<|END_THINKING|>")
APRIEL_THINK = Tags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")

COHERE_CHANNELS = Channels(
    answers=tuple(Tags(f"<|START_{kind}|>", f"<|END_{kind}|>") for kind in ("RESPONSE", "TEXT"))
)
FUNCTIONARY_CHANNELS = Channels(answers=(Tags("all\n", ""),), answer_opening="all\n")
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
    notation=Parameters("<parameter=", ">\n", "\n</parameter>\n", ">\n"),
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
_GLM_MIDDLE = "</arg_key><arg_value>"
GLM = CallSyntax(
    (Head("<tool_call>", "", ""),),
    closing="</tool_call>",
    separator="<tool_call>",
    notation=Parameters("<arg_key>", _GLM_MIDDLE, "</arg_value>", _GLM_MIDDLE),
)
KIMI = CallSyntax(
    (
        Head(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>functions.",
            f":{ID}<|tool_call_argument_begin|>",
        ),
    ),
    closing="<|tool_call_end|>",
    separator="<|tool_call_begin|>functions.",
    ending="<|tool_calls_section_end|>",
)
LFM2 = CallSyntax(
    (Head("<|tool_call_start|>", "[", ""),),
    separator=", ",
    ending="]<|tool_call_end|>",
    notation="python",
)
OLMO = CallSyntax(
    (Head("<function_calls>", "", ""),),
    separator="\n",
    ending="</function_calls>",
    notation="python",
)

# A template that holds all of a format's texts likely writes that format.
_CALL_SIGNS = (
    (("<|channel|>", "<|call|>"), HARMONY),
    (("<|tool_call>",), GEMMA),
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<tool_call>", "<arg_key>"), GLM),
    (("<tool_call>",), HERMES),
    (("[TOOL_CALLS]", "[CALL_ID]"), MISTRAL_WITH_IDS),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE),
    (("<｜tool▁calls▁begin｜>", "```json"), DEEPSEEK_R1),
    (("<｜tool▁calls▁begin｜>",), DEEPSEEK),
    (("<|start_header_id|>", '"parameters"'), LLAMA),
    (("<|tool_calls_section_begin|>",), KIMI),
    (("List of tools: ", "<|im_start|>"), LFM2),
    (("<function_calls>", "<functions>"), OLMO),
)
_THINKING_SIGNS = (
    ("<|channel|>analysis", HARMONY_THINK, HARMONY_CHANNELS),
    ("<|channel>thought", GEMMA_THINK, GEMMA_CHANNELS),
    ("[/THINK]", MISTRAL_THINK, Channels()),
    ("<response></response>", THINK, GRANITE_CHANNELS),
    ("<|START_THINKING|>", COHERE_THINK, COHERE_CHANNELS),
    (APRIEL_THINK.opening, APRIEL_THINK, Channels()),
    (">>>all", None, FUNCTIONARY_CHANNELS),
    ("think>", THINK, Channels()),
)


def calls_in(template: str) -> CallSyntax | None:
    found = (syntax for signs, syntax in _CALL_SIGNS if all(sign in template for sign in signs))
    return next(found, None)


def thinking_in(template: str) -> tuple[Tags | None, Channels]:
    found = ((tags, channels) for sign, tags, channels in _THINKING_SIGNS if sign in template)
    return next(found, (None, Channels()))
