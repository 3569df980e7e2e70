"""The meaning of each of Ollama's RENDERER and PARSER names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from wherry.errors import RequestError
from wherry.text.builtin.deepseek import deepseek
from wherry.text.builtin.gemma import gemma4
from wherry.text.builtin.glm import glm
from wherry.text.builtin.harmony import harmony
from wherry.text.builtin.lfm2 import lfm2
from wherry.text.builtin.mistral import ministral
from wherry.text.builtin.olmo import olmo
from wherry.text.builtin.qwen import nemotron, qwen3, qwen3_coder, qwen35, qwen38
from wherry.text.history import continued, paired
from wherry.text.reply import known
from wherry.text.template import Conversation, Features


class Vendor(NamedTuple):
    """The place of a format's own template on Hugging Face, and the tokens that it is given."""

    # It is empty if there is none that offers tools.
    repository: str
    start_token: str = ""
    end_token: str = "<|im_end|>"


@dataclass(frozen=True)
class BuiltinTemplate:
    write: Callable[[Conversation], str]
    features: Features
    vendor: Vendor

    def render(self, conversation: Conversation) -> str:
        return continued(self.write, replace(conversation, messages=paired(conversation.messages)))


_XML_THINKING = Features(known.QWEN_XML, known.THINK)
_GEMMA = Features(known.GEMMA, known.GEMMA_THINK, known.GEMMA_CHANNELS)


def _qwen3(repository: str, *, thinks: bool) -> BuiltinTemplate:
    features = Features(known.HERMES, known.THINK if thinks else None)
    return BuiltinTemplate(partial(qwen3, thinks=thinks), features, Vendor(repository))


def _gemma4(repository: str, *, is_large: bool) -> BuiltinTemplate:
    vendor = Vendor(repository, "<bos>", "<eos>")
    return BuiltinTemplate(partial(gemma4, is_large=is_large), _GEMMA, vendor)


def _lfm2(repository: str, *, thinks: bool) -> BuiltinTemplate:
    features = Features(known.LFM2, known.THINK if thinks else None)
    return BuiltinTemplate(lfm2, features, Vendor(repository, "<|startoftext|>"))


def _olmo(repository: str, *, thinks: bool) -> BuiltinTemplate:
    features = Features(thinking=known.THINK) if thinks else Features(known.OLMO)
    vendor = Vendor(repository, end_token="<|endoftext|>")
    return BuiltinTemplate(partial(olmo, thinks=thinks), features, vendor)


_GEMMA_SMALL = _gemma4("google/gemma-4-E4B-it", is_large=False)
_BOTH = {
    "qwen3-coder": BuiltinTemplate(
        qwen3_coder, Features(known.QWEN_XML), Vendor("Qwen/Qwen3-Coder-30B-A3B-Instruct")
    ),
    "qwen3.5": BuiltinTemplate(qwen35, _XML_THINKING, Vendor("Qwen/Qwen3.5-4B")),
    "ornith": BuiltinTemplate(
        partial(qwen35, keeps_thinking=True),
        _XML_THINKING,
        Vendor("deepreinforce-ai/Ornith-1.0-9B"),
    ),
    "qwen3-vl-instruct": _qwen3("Qwen/Qwen3-VL-8B-Instruct", thinks=False),
    "qwen3-vl-thinking": _qwen3("Qwen/Qwen3-VL-8B-Thinking", thinks=True),
    "gemma4": _GEMMA_SMALL,
    "glm-4.7": BuiltinTemplate(
        glm, Features(known.GLM, known.THINK), Vendor("zai-org/GLM-4.7-Flash")
    ),
    "lfm2": _lfm2("LiquidAI/LFM2-8B-A1B", thinks=False),
    "lfm2-thinking": _lfm2("LiquidAI/LFM2.5-1.2B-Thinking", thinks=True),
    "olmo3": _olmo("allenai/Olmo-3-7B-Instruct", thinks=False),
    "olmo3-think": _olmo("allenai/Olmo-3-7B-Think", thinks=True),
    "nemotron-3-nano": BuiltinTemplate(
        partial(nemotron, thought_end="\n</think>\n"),
        _XML_THINKING,
        Vendor("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ),
    "nemotron-3.5-nano": BuiltinTemplate(
        partial(nemotron, thought_end="</think>"), _XML_THINKING, Vendor("")
    ),
}
RENDERERS = _BOTH | {
    "qwen3.8": BuiltinTemplate(qwen38, _XML_THINKING, Vendor("Qwen/Qwen3.8-27B")),
    "gemma4-small": _GEMMA_SMALL,
    "gemma4-large": _gemma4("google/gemma-4-31B-it", is_large=True),
    "olmo3.1": _olmo("allenai/Olmo-3.1-32B-Instruct", thinks=False),
    "olmo3-32b-think": _olmo("allenai/Olmo-3-32B-Think", thinks=True),
    "deepseek3.1": BuiltinTemplate(deepseek, Features(known.DEEPSEEK, known.THINK), Vendor("")),
}
# Each comes with the prompt that goes with it, for a model that has only a placeholder.
PARSERS: dict[str, BuiltinTemplate | Features] = {
    **_BOTH,
    "qwen3": _qwen3("Qwen/Qwen3-4B-Instruct-2507", thinks=False),
    "qwen3-thinking": _qwen3("Qwen/Qwen3-4B-Thinking-2507", thinks=True),
    "gemma4-no-thinking": replace(_GEMMA_SMALL, features=replace(_GEMMA, thinking=None)),
    "ministral": BuiltinTemplate(
        ministral,
        Features(known.MISTRAL),
        Vendor("mistralai/Ministral-3-8B-Instruct-2512", "<s>", "</s>"),
    ),
    "harmony": BuiltinTemplate(
        harmony,
        Features(known.HARMONY, known.HARMONY_THINK, known.HARMONY_CHANNELS),
        Vendor("openai/gpt-oss-20b", "<|startoftext|>", "<|return|>"),
    ),
    # These have no prompt of ours, and serve beside a model's own template.
    "passthrough": Features(),
    "deepseek3": Features(known.DEEPSEEK, known.THINK),
    "cogito": Features(known.DEEPSEEK_R1, known.THINK),
}


def check_names(renderer: str, parser: str) -> None:
    for keyword, name, table in (("RENDERER", renderer, RENDERERS), ("PARSER", parser, PARSERS)):
        if name and name not in table:
            raise RequestError(
                f"the model's {keyword} {name!r} is not one that wherry has ({', '.join(table)}); "
                "pull the model's GGUF from hf.co, which carries a template"
            )
