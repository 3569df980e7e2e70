"""How each family of byte-level BPE tokenizers cuts text into words before merging."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    # Applied in turn. Each match, and each stretch between two, becomes a piece.
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is taken whole, whatever the merges would make of it.
    prefers_whole_words: bool = False
    # Whether prompts begin with the start token, where the file does not say.
    adds_start: bool = False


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

# The values of `tokenizer.ggml.pre`. An imported checkpoint gets the first name that fits.
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 pixtral": PreTokenizer((_words(_THREE_DIGITS),), True, True),
    "smaug-bpe dbrx": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_words(DIGIT),)),
    "qwen35": PreTokenizer((_words(DIGIT, r"\p{M}"),)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2)),
    "gpt-2 phi-2 mpt olmo jais": PreTokenizer((GPT2,)),
    "tekken": PreTokenizer((_cased_words("", DIGIT),), True, True),
    "gpt-4o llama4": PreTokenizer((_cased_words(f"{_CONTRACTION}?", _THREE_DIGITS),)),
    "deepseek-coder": PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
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
