"""What each of Ollama's RENDERER and PARSER names means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from wherry.errors import RequestError
from wherry.text.builtin.gemma import gemma4
from wherry.text.builtin.harmony import harmony
from wherry.text.builtin.mistral import ministral
from wherry.text.builtin.qwen import qwen3, qwen3_coder, qwen35, qwen38
from wherry.text.history import continued, paired
from wherry.text.reply import known
from wherry.text.template import Conversation, Features


@dataclass(frozen=True)
class BuiltinTemplate:
    write: Callable[[Conversation], str]
    features: Features

    def render(self, conversation: Conversation) -> str:
        return continued(self.write, replace(conversation, messages=paired(conversation.messages)))


_XML_THINKING = Features(known.QWEN_XML, known.THINK)
_GEMMA = Features(known.GEMMA, known.GEMMA_THINK, known.GEMMA_CHANNELS)
_QWEN = BuiltinTemplate(partial(qwen3, thinks=False), Features(known.HERMES))
_QWEN_THINKING = BuiltinTemplate(partial(qwen3, thinks=True), Features(known.HERMES, known.THINK))
_GEMMA_SMALL = BuiltinTemplate(partial(gemma4, is_large=False), _GEMMA)

_BOTH = {
    "qwen3-coder": BuiltinTemplate(qwen3_coder, Features(known.QWEN_XML)),
    "qwen3.5": BuiltinTemplate(qwen35, _XML_THINKING),
    "ornith": BuiltinTemplate(partial(qwen35, keeps_thinking=True), _XML_THINKING),
    "qwen3-vl-instruct": _QWEN,
    "qwen3-vl-thinking": _QWEN_THINKING,
    "gemma4": _GEMMA_SMALL,
}
RENDERERS = _BOTH | {
    "qwen3.8": BuiltinTemplate(qwen38, _XML_THINKING),
    "gemma4-small": _GEMMA_SMALL,
    "gemma4-large": BuiltinTemplate(partial(gemma4, is_large=True), _GEMMA),
}
# Each comes with the prompt that goes with it, for a model that has only a placeholder.
PARSERS: dict[str, BuiltinTemplate | Features] = {
    **_BOTH,
    "qwen3": _QWEN,
    "qwen3-thinking": _QWEN_THINKING,
    "gemma4-no-thinking": replace(_GEMMA_SMALL, features=replace(_GEMMA, thinking=None)),
    "ministral": BuiltinTemplate(ministral, Features(known.MISTRAL)),
    "harmony": BuiltinTemplate(
        harmony, Features(known.HARMONY, known.HARMONY_THINK, known.HARMONY_CHANNELS)
    ),
    # These have no prompt of ours, and serve beside a model's own template.
    "passthrough": Features(),
    "deepseek3": Features(known.DEEPSEEK, known.THINK),
    "cogito": Features(known.DEEPSEEK_R1, known.THINK),
    "nemotron-3-nano": _XML_THINKING,
    "nemotron-3.5-nano": _XML_THINKING,
    "olmo3-think": Features(thinking=known.THINK),
}


def check_names(renderer: str, parser: str) -> None:
    for keyword, name, table in (("RENDERER", renderer, RENDERERS), ("PARSER", parser, PARSERS)):
        if name and name not in table:
            raise RequestError(
                f"the model's {keyword} {name!r} is not one that wherry has ({', '.join(table)}); "
                "pull the model's GGUF from hf.co, which carries a template"
            )
