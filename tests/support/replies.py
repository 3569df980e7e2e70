"""The vendors' templates, the replies that they write, and our reading of those."""

import json
from functools import cache

import pytest
from hypothesis import strategies as st

from wherry.protocol.messages import join_deltas
from wherry.text.jinja_template import JinjaSource, JinjaTemplate
from wherry.text.output import OutputStream

from support.shared import SHARED

FOLDER = SHARED / "data/chat-templates"
HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
QWEN25, QWEN3 = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"
CODER, QWEN35 = "Qwen3-Coder", "Qwen3.5-4B"
LLAMA31, LLAMA32 = "meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"
NEMO, GRANITE = "mistralai-Mistral-Nemo-Instruct-2407", "ibm-granite-granite-3.3-2B-Instruct"
GEMMA4, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
R1 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"

# For each template that writes calls: the texts between which it writes the model's last reply.
REPLY_BOUNDS = {
    **dict.fromkeys([HERMES, QWEN25, QWEN3, CODER, QWEN35], ("start|>assistant\n", "<|im_end|>")),
    **dict.fromkeys([LLAMA31, LLAMA32], ("assistant<|end_header_id|>\n\n", "<|eot_id|>")),
    NEMO: ("[/INST]", "</s>"),
    GEMMA4: ("<|turn>model\n", "<|tool_response>"),
    GPT_OSS: ("<|end|><|start|>assistant", "<|call|>"),
    R1: ("<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
}
TYPES = {"text": "string", "n": "integer", "x": "number", "on": "boolean", "more": "object"}
SCHEMA = {
    "properties": {name: {"type": kind} for name, kind in TYPES.items()}
    | {"maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}},
    "$defs": {"word": {"type": "string"}},
}
TOOLS = {"say": SCHEMA, "say_more": SCHEMA}
TEXTS = st.lists(
    st.sampled_from(
        [*'{}[]",:\\ \n\t<>é🦊', "a<b", "12", "true", "say", "<tool_call>", "</think>"]
    ),
    max_size=8,
).map("".join)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    TEXTS | st.integers() | NUMBERS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abé"), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "n": st.integers(),
        "x": NUMBERS,
        "on": st.booleans(),
        "more": st.fixed_dictionaries({"k": VALUES}),
        "maybe": TEXTS | st.none(),
    },
)
CALLS = st.lists(st.tuples(st.sampled_from(list(TOOLS)), ARGUMENTS), min_size=1, max_size=2)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def vendor(name, start="<s>"):
    return JinjaTemplate(JinjaSource(source(name), start, "</s>"))


def by_transformers(name, messages, tools=None, add_generation_prompt=True, text=None, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered, _ = render_jinja_template(
        [messages],
        tools=tools,
        chat_template=text or source(name),
        add_generation_prompt=add_generation_prompt,
        **{"bos_token": "<s>", "eos_token": "</s>"} | variables,
    )
    return rendered[0]


def tool(name, schema):
    function = {"name": name, "description": f"Does {name}.", "parameters": schema}
    return {"type": "function", "function": function}


def call(name, arguments, id="abcdefghi"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def written_reply(name, calls, thinking=""):
    """What a model writes for these calls, by its vendor's template."""
    answer = {"role": "assistant", "content": "", "tool_calls": [call(*each) for each in calls]}
    answer |= {"reasoning_content": thinking, "thinking": thinking} if thinking else {}
    text = by_transformers(name, [{"role": "user", "content": "?"}, answer], [], False)
    opening, closing = REPLY_BOUNDS[name]
    return text.split(opening, 1)[1].split(closing)[0]


def cuts(text):
    """A byte at a time, and in two at every byte."""
    data = text.encode()
    yield [bytes([byte]) for byte in data]
    yield from ([data[:at], data[at:]] for at in range(len(data) + 1))


def read(reply_format, pieces):
    """The thinking, text and calls. Also checks what a client that streams arguments is sent."""
    stream = OutputStream([], reply_format)
    deltas = [delta for piece in pieces for delta in stream.feed(piece)] + stream.finish()
    whole, streamed, current = join_deltas(deltas), [], []
    for delta in deltas:
        assert not (current and (delta.text or delta.thinking))
        for piece in delta.call_pieces:
            current.append(piece)
            if piece.state != "open":
                assert {each.id for each in current} == {piece.id}
                text, current = "".join(each.text for each in current), []
                if piece.state == "whole":
                    streamed.append((piece.name, json.loads(text)))
                else:
                    with pytest.raises(json.JSONDecodeError):
                        json.loads(text)
    calls = [(each.name, each.arguments) for each in whole.tool_calls]
    assert not current and streamed == calls
    return whole.thinking, whole.text, calls
