"""The rules by which each byte-level BPE tokenizer cuts text into words before merging."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    # Applied in turn. Each match, and each stretch between two, becomes a piece.
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is taken whole, whatever the merges would make of it.
    prefers_whole_words: bool = False
    # Whether prompts begin with the start token, where the file does not say.
    adds_start: bool = False
    # The same for the normalizers that a text goes through first.
    normalizers: tuple[str, ...] = ()


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    others = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}{letter}+|{number}|{others}|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_THREE_DIGITS = DIGIT + "{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff"
_THOUSANDS = rf"{_THREE_DIGITS}(?=(?:{DIGIT}{{3}})*(?!{DIGIT}))"
_LLAMA3, _QWEN2 = _words(_THREE_DIGITS), _words(DIGIT)
_GPT4O = _cased_words(f"{_CONTRACTION}?", _THREE_DIGITS)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_LLM = (
    "[\r\n]",
    # The letters that have a case, but for Georgian and mathematical ones.
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}]&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    DIGIT + "+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    f"[{_HAN_AND_KANA}]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_YOUTU = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    f"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|[{_HAN_AND_KANA}]+",
    _cased_words(f"{_CONTRACTION}?", DIGIT),
)
_RAON_WORD = rf"(?:(?![{_HAN_AND_KANA}])\p{{L}}\p{{M}}*)+"
_RAON = (
    rf" ?[{_HAN_AND_KANA}]+| ?{_RAON_WORD}(?: {_RAON_WORD})*|{_THOUSANDS}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)

# The values of `tokenizer.ggml.pre`. An imported checkpoint gets the first name that fits.
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_LLAMA3,), True, True
    ),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": (
        PreTokenizer((_QWEN2,))
    ),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_words(DIGIT, r"\p{M}"),)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (DIGIT, GPT2)
    ),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4 "
    "modern-bert roberta-bpe jina-es jina-de jina-v2-es jina-v2-de jina-v1-en jina-v2-code": (
        PreTokenizer((GPT2,))
    ),
    "tekken pixtral": PreTokenizer((_cased_words("", DIGIT),), True, True),
    "tekken-num3": PreTokenizer((_cased_words("", f"{_THOUSANDS}|{DIGIT}{{1,2}}"),), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "deepseek-coder": PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(_DEEPSEEK_V3),
    "youtu": PreTokenizer(_YOUTU, True),
    "raon": PreTokenizer((_RAON,), normalizers=("NFC",)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(DIGIT + "+")), True),
    "seed-coder": PreTokenizer((_QWEN2.replace(r"]+[\r\n]*", "]+"),)),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "superbpe": PreTokenizer((DIGIT + "+", r"\d{1,3}(?=(?:\d{3})+(?!\d))")),
    "poro-chat bloom gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}\$\+<=>\^~\|`]+", GPT2, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2, DIGIT + "+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names.split()}
# Ollama goes by the architecture, so its files may say "default".
BY_ARCHITECTURE = {
    **dict.fromkeys(("gptoss", "gpt-oss"), "gpt-4o"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    "mistral3": "tekken",
}
