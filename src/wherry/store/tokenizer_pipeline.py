"""Reads the steps of a tokenizer.json around its model. Each is honoured, or refused by name."""

import base64
from collections.abc import Iterator
from typing import Any

from wherry.errors import ModelFileError
from wherry.protocol.messages import Json
from wherry.text.encoders import NORMALIZERS
from wherry.text.pretokenizers import DIGIT, GPT2, PRE_TOKENIZERS
from wherry.text.vocabulary import SPACE_MARK

# With these, tokenizer.json counts as it is. BERT's own classes build theirs from their config.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_BERT_SETTINGS = {
    "lowercase": ("do_lower_case", True),
    "strip_accents": ("strip_accents", None),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
}


class TokenizerPipeline:
    """The steps of a tokenizer.json. The methods give keys under `tokenizer.ggml`."""

    def __init__(self, document: Json, config: Json, label: str) -> None:
        self._model, self._config, self._label = document["model"], config, label
        self._steps = [*_steps(document.get("normalizer")), *_steps(document.get("pre_tokenizer"))]
        self._after = list(_steps(document.get("post_processor")))

    @property
    def is_byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in self._steps)

    def refusal(self, thing: str) -> ModelFileError:
        return ModelFileError(
            f"the tokenizer of {self._label} has {thing}, and so goes by rules that wherry does "
            "not know; use a GGUF file of the model"
        )

    def byte_level(self) -> Json:
        patterns = [pattern for step in self._steps if (pattern := self._pattern(step))]
        fitting = {n: rules for n, rules in PRE_TOKENIZERS.items() if [*rules.patterns] == patterns}
        if not fitting:
            raise self.refusal(f"the patterns {patterns}")
        keys = self._for_bpe()
        name = min(fitting, key=lambda n: fitting[n].prefers_whole_words != keys["ignore_merges"])
        return keys | {"pre": name}

    def sentencepiece(self) -> Json:
        keys = self._for_bpe() | {"add_space_prefix": False}
        for step in self._steps:
            match step:
                case {"type": "Prepend", "prepend": "▁"}:
                    keys["add_space_prefix"] = True
                case {"type": "Metaspace", "replacement": "▁"}:
                    usual = "always" if step.get("add_prefix_space", True) else "never"
                    keys |= _metaspace(step.get("prepend_scheme", usual), step.get("split", True))
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    pass
                case {"type": "Split", "pattern": {"String": " "}} if self._marks_spaces(step):
                    pass
                case {"type": kind} if kind not in NORMALIZERS:
                    raise self.refusal(f"the step {kind}")
        return keys

    def unigram(self) -> Json:
        if self._model.get("byte_fallback"):
            raise self.refusal("Unigram with byte_fallback")
        keys = self._for_bpe() | {"remove_extra_whitespaces": False}
        for step in self._steps:
            match step:
                case {"type": "Precompiled", "precompiled_charsmap": str(table)}:
                    keys["precompiled_charsmap"] = base64.b64decode(table)
                case {"type": "Metaspace", "replacement": "▁"} if step.get("split", True):
                    is_off = step.get("prepend_scheme") == "never"
                    keys["add_space_prefix"] = step.get("add_prefix_space", not is_off)
                case {"type": "WhitespaceSplit" | "Strip"} | {"pattern": {"Regex": " {2,}"}}:
                    keys["remove_extra_whitespaces"] = True
                case {"type": kind} if kind not in NORMALIZERS:
                    raise self.refusal(f"the step {kind}")
        if "add_space_prefix" not in keys:
            raise self.refusal("Unigram without Metaspace")
        del keys["ignore_merges"]
        return keys

    def wordpiece(self) -> Json:
        if (prefix := self._model.get("continuing_subword_prefix", "##")) != "##":
            raise self.refusal(f"the continuing_subword_prefix {prefix!r}")
        if self._config.get("tokenizer_class") in _PLAIN_CLASSES:
            kinds = [step["type"] for step in self._steps]
            if kinds != ["BertNormalizer", "BertPreTokenizer"] or not self._steps[0]["clean_text"]:
                raise self.refusal(f"WordPiece with the steps {kinds}")
            found = {name: self._steps[0][name] for name in _BERT_SETTINGS}
        else:
            found = {name: self._config.get(*setting) for name, setting in _BERT_SETTINGS.items()}
        if found["strip_accents"] is None:
            found["strip_accents"] = found["lowercase"]
        return {f"normalizer.{name}": bool(value) for name, value in found.items()}

    def frame(self) -> dict[str, int]:
        """The tokens that go before and after a text, as bos and eos."""
        frame: dict[str, int] = {}
        for step in self._after:
            if "cls" in step:
                frame |= {"bos": step["cls"][1], "eos": step["sep"][1]}
            side = "bos"
            for part in step.get("single", ()):
                if "SpecialToken" not in part:
                    side = "eos"
                    continue
                first, *others = step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
                if others or side in frame:
                    raise self.refusal("a post-processor that adds several tokens at one end")
                frame[side] = first
        return frame

    def _for_bpe(self) -> Json:
        for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self._model.get(setting):
                raise self.refusal(f"BPE with a {setting}")
        steps = [step["type"] for step in self._steps if step["type"] in NORMALIZERS]
        keys: Json = {"normalizer.steps": steps} if steps else {}
        return keys | {"ignore_merges": bool(self._model.get("ignore_merges"))}

    def _pattern(self, step: Json) -> str | None:
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
                step["behavior"],
                step["invert"],
            ) in (("Isolated", False), ("Removed", True)):
                return pattern
            case {"type": "Digits"}:
                return DIGIT if step["individual_digits"] else DIGIT + "+"
            case {"type": "ByteLevel"} if step.get("add_prefix_space"):
                raise self.refusal("add_prefix_space in its step ByteLevel")
            case {"type": "ByteLevel"}:
                return GPT2 if step.get("use_regex", True) else None
        if step["type"] not in NORMALIZERS:
            raise self.refusal(f"the step {step['type']}")
        return None

    def _marks_spaces(self, split: Json) -> bool:
        """True if no space is left to split at, as in Gemma's files."""
        earlier = self._steps[: self._steps.index(split)]
        return any(step.get("content") == SPACE_MARK for step in earlier)


def llama_spacing(config: Json) -> Json:
    """The spacing that the class LlamaTokenizer gives a text, which goes by its config alone."""
    scheme = "always" if config.get("legacy") else "first"
    return _metaspace("never" if config.get("add_prefix_space") is False else scheme, False)


def _metaspace(scheme: str, splits: bool) -> Json:
    return {
        "add_space_prefix": scheme != "never",
        "space_prefix_scheme": scheme,
        "splits_at_spaces": splits,
    }


def _steps(part: Any) -> Iterator[Json]:
    """A tokenizer.json stage, with its sequences flattened."""
    if part and part["type"] == "Sequence":
        for inner in next(value for value in part.values() if isinstance(value, list)):
            yield from _steps(inner)
    elif part:
        yield part
