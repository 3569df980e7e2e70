"""Turns a checkpoint's tokenizer files into GGUF's tokenizer keys."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from wherry.errors import ModelFileError
from wherry.files import decode_text
from wherry.messages import Json
from wherry.store.checkpoint import Checkpoint
from wherry.store.sentencepiece import read_sentencepiece
from wherry.text.pretokenizers import DIGIT, GPT2, PRE_TOKENIZERS
from wherry.text.vocabulary import SPACE_MARK, Kind

_NAMED = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
    "cls": "cls",
}
# The score of a piece that no merge makes.
_NEVER = -1e9
_JINJA = "chat_template.jinja"
# With these, tokenizer.json counts as it is. BERT's own classes build theirs from their config.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_BERT_SETTINGS = {
    "lowercase": ("do_lower_case", True),
    "strip_accents": ("strip_accents", None),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
}


@dataclass
class _Draft:
    """Keys under `tokenizer.ggml`, and the tokens by id."""

    keys: Json
    tokens: dict[int, tuple[str, int]] = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)

    def add(self, token: int, entry: Json) -> None:
        self.tokens[token] = (
            msgspec.convert(entry["content"], str),
            Kind.CONTROL if entry.get("special") else Kind.USER_DEFINED,
        )


def tokenizer_keys(checkpoint: Checkpoint, size: int, architecture: str) -> Json:
    """`size` is the number of rows in the model's embedding table."""
    try:
        return _keys(checkpoint, size, architecture == "gemma4")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(
            f"the tokenizer files of {checkpoint.label} are damaged ({error!r}); fetch them again"
        ) from None


def _keys(checkpoint: Checkpoint, size: int, keeps_merges: bool) -> Json:
    config: Json = {
        **checkpoint.optional_json("special_tokens_map.json").values,
        **checkpoint.optional_json("tokenizer_config.json").values,
    }
    if "tokenizer.model" in checkpoint and "tokenizer.json" not in checkpoint:
        draft = _from_sentencepiece(checkpoint, config)
    else:
        document = dict(checkpoint.json("tokenizer.json").values)
        draft = _from_tokenizer_json(document, checkpoint.label, keeps_merges)
        if draft.keys["model"] == "bert":
            draft.keys |= _bert_normalizer(document, config, checkpoint.label)
    if checkpoint.optional_json("sentence_bert_config.json").flag("do_lower_case", False):
        if draft.keys["model"] != "bert":
            raise ModelFileError(
                f"{checkpoint.label} has do_lower_case, which wherry applies only with WordPiece; "
                "turn it off in a copy, and send texts in lower case"
            )
        draft.keys["normalizer.lowercase"] = True
    # Some list a token for images that the text model has no row for.
    if any(n >= size and kind == Kind.NORMAL for n, (_, kind) in draft.tokens.items()):
        raise ModelFileError(
            f"the tokenizer of {checkpoint.label} has {max(draft.tokens) + 1} tokens and its "
            f"weights only {size}; use the tokenizer that the model was trained with"
        )
    entries = [draft.tokens.get(n, (f"[PAD{n}]", Kind.UNUSED)) for n in range(size)]
    keys: Json = draft.keys | {
        "tokens": [e[0] for e in entries],
        "token_type": [int(e[1]) for e in entries],
    }
    if draft.scores:
        keys["scores"] = [draft.scores.get(n, _NEVER) for n in range(size)]
    keys |= _named_tokens(checkpoint, config, keys["tokens"])
    template = _chat_template(checkpoint, config)
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return prefixed | ({"tokenizer.chat_template": template} if template else {})


def _from_sentencepiece(checkpoint: Checkpoint, config: Json) -> _Draft:
    pieces = read_sentencepiece(checkpoint.read("tokenizer.model"))
    draft = _Draft(
        {
            "model": "llama",
            "add_space_prefix": pieces.adds_space,
            "add_bos_token": bool(config.get("add_bos_token", True)),
        },
        dict(enumerate(zip(pieces.tokens, pieces.kinds, strict=True))),
        dict(enumerate(pieces.scores)),
    )
    for text in (added := checkpoint.optional_json("added_tokens.json")).values:
        draft.add(added.integer(text), {"content": text})
    for token, entry in config.get("added_tokens_decoder", {}).items():
        draft.add(int(token), entry)
    return draft


def _from_tokenizer_json(document: Json, label: str, keeps_merges: bool) -> _Draft:
    model = document["model"]
    steps = [*_steps(document.get("normalizer")), *_steps(document.get("pre_tokenizer"))]
    merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
    if "max_input_chars_per_word" in model:
        draft = _wordpiece(model["vocab"])
    elif merges and any(step["type"] == "ByteLevel" for step in steps):
        pre = _pre_tokenizer_name(steps, bool(model.get("ignore_merges")), label)
        keys = {"model": "gpt2", "pre": pre, "merges": [" ".join(merge) for merge in merges]}
        draft = _Draft(keys, {n: (text, Kind.NORMAL) for text, n in model["vocab"].items()})
    elif model.get("byte_fallback") and merges:
        draft = _sentencepiece_from_merges(model["vocab"], merges, steps)
        if keeps_merges:
            draft.keys |= {"model": "gemma4", "merges": [" ".join(merge) for merge in merges]}
    else:
        raise ModelFileError(
            f"{label} has a tokenizer of a kind that wherry does not know; choose a model with "
            "byte-level BPE, SentencePiece BPE or WordPiece"
        )
    for entry in document.get("added_tokens", []):
        draft.add(entry["id"], entry)
    layouts = [
        step["single"] for step in _steps(document.get("post_processor")) if "single" in step
    ]
    for name, end in (("bos", 0), ("eos", -1)):
        draft.keys[f"add_{name}_token"] = any("SpecialToken" in layout[end] for layout in layouts)
    return draft


def _wordpiece(ids: dict[str, int]) -> _Draft:
    def spelled(word: str) -> str:
        if re.fullmatch(r"\[.+\]", word):
            return word
        return word[2:] if word.startswith("##") else SPACE_MARK + word

    tokens: dict[int, tuple[str, int]] = {n: (spelled(w), Kind.NORMAL) for w, n in ids.items()}
    return _Draft({"model": "bert", "pre": "default", "token_type_count": 2}, tokens)


def _bert_normalizer(document: Json, config: Json, label: str) -> Json:
    if config.get("tokenizer_class") in _PLAIN_CLASSES:
        steps = [*_steps(document.get("normalizer")), *_steps(document.get("pre_tokenizer"))]
        kinds = [step["type"] for step in steps]
        if kinds != ["BertNormalizer", "BertPreTokenizer"] or not steps[0]["clean_text"]:
            raise ModelFileError(
                f"{label} prepares text with {kinds}, and wherry runs WordPiece only with BERT's "
                "own rules; choose another model"
            )
        found = {name: steps[0][name] for name in _BERT_SETTINGS}
    else:
        found = {name: config.get(*setting) for name, setting in _BERT_SETTINGS.items()}
    if found["strip_accents"] is None:
        found["strip_accents"] = found["lowercase"]
    return {f"normalizer.{name}": bool(value) for name, value in found.items()}


def _sentencepiece_from_merges(
    ids: dict[str, int], merges: list[list[str]], steps: list[Json]
) -> _Draft:
    adds_space = any(
        step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always")
        for step in steps
    )
    draft = _Draft({"model": "llama", "add_space_prefix": adds_space})
    for text, n in ids.items():
        draft.tokens[n] = text, Kind.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Kind.NORMAL
    for rank, merge in enumerate(merges):
        draft.scores.setdefault(ids["".join(merge)], -float(rank))
    return draft


def _steps(part: Any) -> Iterator[Json]:
    """A tokenizer.json stage, with its sequences flattened."""
    if part and part["type"] == "Sequence":
        for inner in next(value for value in part.values() if isinstance(value, list)):
            yield from _steps(inner)
    elif part:
        yield part


def _pre_tokenizer_name(steps: list[Json], prefers_whole_words: bool, label: str) -> str:
    patterns = []
    for step in steps:
        if step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits":
            patterns.append(DIGIT if step["individual_digits"] else DIGIT + "+")
        elif step["type"] == "ByteLevel" and step.get("use_regex", True):
            patterns.append(GPT2)
        elif step["type"] not in ("ByteLevel", "NFC"):
            patterns.append(step["type"])
    fitting = {
        name: rules for name, rules in PRE_TOKENIZERS.items() if list(rules.patterns) == patterns
    }
    if not fitting:
        raise ModelFileError(
            f"{label} splits text by rules that wherry does not know; use a GGUF file of the model"
        )
    return min(fitting, key=lambda name: fitting[name].prefers_whole_words != prefers_whole_words)


def _named_tokens(checkpoint: Checkpoint, config: Json, tokens: list[str]) -> Json:
    model_configs = [
        checkpoint.optional_json(n).values for n in ("config.json", "generation_config.json")
    ]
    model_configs.append(checkpoint.optional_json("config.json").nested("text_config").values)
    keys: Json = {}
    for short, name in _NAMED.items():
        entry = config.get(f"{short}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        listed = [c.get(f"{short}_token_id") for c in model_configs]
        found: list[object] = [tokens.index(text)] if text in tokens else []
        found += [n for item in listed for n in (item if isinstance(item, list) else [item])]
        ids = [n for n in dict.fromkeys(found) if isinstance(n, int) and 0 <= n < len(tokens)]
        if ids:
            keys[f"{name}_token_id"] = ids[0]
        if short == "eos" and len(ids) > 1:
            keys["eos_token_ids"] = ids
    return keys


def _chat_template(checkpoint: Checkpoint, config: Json) -> str:
    if _JINJA in checkpoint:
        return decode_text(checkpoint.read(_JINJA), f"{_JINJA} of {checkpoint.label}")
    template = checkpoint.optional_json("chat_template.json").text("chat_template", "")
    template = template or config.get("chat_template") or ""
    if isinstance(template, list):
        named = {entry["name"]: entry["template"] for entry in template}
        return str(named.get("default", template[0]["template"]))
    return str(template)
