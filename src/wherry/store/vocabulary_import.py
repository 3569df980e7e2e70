"""Turns a checkpoint's tokenizer files into GGUF's tokenizer keys."""

import re
from dataclasses import dataclass, field

import msgspec

from wherry.errors import ModelFileError
from wherry.protocol.messages import Json
from wherry.store.checkpoint import Checkpoint
from wherry.store.tokenizer_pipeline import TokenizerPipeline, llama_spacing
from wherry.system.files import decode_text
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


@dataclass
class _Draft:
    """Keys under `tokenizer.ggml`, and the tokens by id."""

    keys: Json
    tokens: dict[int, tuple[str, int]] = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)
    # The tokens that go before and after a text, by their short names.
    frame: dict[str, int] = field(default_factory=dict)
    added: dict[int, Json] = field(default_factory=dict)

    def add(self, token: int, entry: Json) -> None:
        text, self.added[token] = msgspec.convert(entry["content"], str), entry
        if entry.get("special"):
            self.tokens[token] = text, Kind.CONTROL
        else:
            is_marked = self.keys["model"] in ("llama", "gemma4")
            self.tokens[token] = (
                text.replace(SPACE_MARK, " ") if is_marked else text,
                Kind.USER_DEFINED,
            )


def tokenizer_keys(checkpoint: Checkpoint, size: int, architecture: str) -> Json:
    """`size` is the number of rows in the model's embedding table."""
    try:
        return _keys(checkpoint, size, architecture)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(
            f"the tokenizer files of {checkpoint.label} are damaged ({error!r}); fetch them again"
        ) from None


def _keys(checkpoint: Checkpoint, size: int, architecture: str) -> Json:
    config: Json = {
        **checkpoint.optional_json("special_tokens_map.json").values,
        **checkpoint.optional_json("tokenizer_config.json").values,
    }
    checkpoint.require_tokenizer()
    if "tokenizer.json" not in checkpoint:
        draft = _from_sentencepiece(checkpoint, config)
    else:
        document = dict(checkpoint.json("tokenizer.json").values)
        draft = _from_tokenizer_json(document, config, checkpoint.label, architecture == "gemma4")
    # For the other families that name this class, transformers takes tokenizer.json as it is.
    is_llama = checkpoint.optional_json("config.json").text("model_type", "") == "llama"
    names_class = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if names_class and draft.scores and (is_llama or "tokenizer.json" not in checkpoint):
        draft.keys |= llama_spacing(config)
    for token, entry in config.get("added_tokens_decoder", {}).items():
        draft.add(int(token), entry)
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
    if architecture == "bert":
        keys["token_type_count"] = checkpoint.json("config.json").size("type_vocab_size", 2)
    if draft.scores:
        keys["scores"] = [draft.scores.get(n, _NEVER) for n in range(size)]
    for side in ("lstrip", "rstrip"):
        if ids := [n for n, entry in draft.added.items() if entry.get(side)]:
            keys[f"{side}_token_ids"] = ids
    keys |= _named_tokens(checkpoint, config, keys["tokens"], draft.frame)
    template = _chat_template(checkpoint, config)
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return prefixed | ({"tokenizer.chat_template": template} if template else {})


def _from_sentencepiece(checkpoint: Checkpoint, config: Json) -> _Draft:
    # The library takes a while to import, and few checkpoints need it.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(checkpoint.read("tokenizer.model"))
    except DecodeError as error:
        raise ValueError(error) from None
    is_bpe = model.trainer_spec.model_type == TrainerSpec.BPE
    if model.pieces and (model.normalizer_spec.precompiled_charsmap or not is_bpe):
        thing = "a normalizer" if is_bpe else "a model other than BPE"
        raise ModelFileError(
            f"the tokenizer.model of {checkpoint.label} has {thing}, which wherry does not run; "
            "use a GGUF file of the model"
        )
    draft = _Draft(
        {
            "model": "llama",
            "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
            "add_bos_token": bool(config.get("add_bos_token", True)),
            "add_eos_token": bool(config.get("add_eos_token")),
        },
        # Its types have the same numbers as GGUF's.
        {n: (entry.piece, entry.type) for n, entry in enumerate(model.pieces)},
        {n: entry.score for n, entry in enumerate(model.pieces)},
    )
    for text in (added := checkpoint.optional_json("added_tokens.json")).values:
        draft.add(added.integer(text), {"content": text})
    return draft


def _from_tokenizer_json(document: Json, config: Json, label: str, keeps_merges: bool) -> _Draft:
    model, pipeline = document["model"], TokenizerPipeline(document, config, label)
    merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
    if "max_input_chars_per_word" in model:
        draft = _wordpiece(model["vocab"])
        draft.keys |= pipeline.wordpiece()
    elif "unk_id" in model:
        draft = _Draft({"model": "t5", "pre": "default"} | pipeline.unigram())
        for n, (text, score) in enumerate(model["vocab"]):
            draft.tokens[n], draft.scores[n] = (text, Kind.NORMAL), float(score)
        draft.keys["unknown_token_id"] = model["unk_id"]
    elif merges and pipeline.is_byte_level:
        keys = {"model": "gpt2", "merges": [" ".join(merge) for merge in merges]}
        tokens = {n: (text, Kind.NORMAL.value) for text, n in model["vocab"].items()}
        draft = _Draft(keys | pipeline.byte_level(), tokens)
    elif model.get("byte_fallback") and merges:
        draft = _sentencepiece_from_merges(model["vocab"], merges)
        draft.keys |= pipeline.sentencepiece()
        if keeps_merges:
            draft.keys |= {"model": "gemma4", "merges": [" ".join(merge) for merge in merges]}
    else:
        raise ModelFileError(
            f"{label} has a tokenizer of a kind that wherry does not know; choose a model with "
            "byte-level BPE, SentencePiece BPE, Unigram or WordPiece"
        )
    for entry in document.get("added_tokens", []):
        if entry.get("single_word") and not entry.get("special"):
            raise pipeline.refusal(f"single_word on the token {entry['content']!r}")
        draft.add(entry["id"], entry)
    draft.frame = pipeline.frame()
    draft.keys |= {f"add_{end}_token": end in draft.frame for end in ("bos", "eos")}
    if draft.keys["model"] == "bert":
        draft.frame = {{"bos": "cls", "eos": "sep"}[end]: n for end, n in draft.frame.items()}
    return draft


def _wordpiece(ids: dict[str, int]) -> _Draft:
    def spelled(word: str) -> str:
        if re.fullmatch(r"\[.+\]", word):
            return word
        return word[2:] if word.startswith("##") else SPACE_MARK + word

    tokens: dict[int, tuple[str, int]] = {n: (spelled(w), Kind.NORMAL) for w, n in ids.items()}
    return _Draft({"model": "bert", "pre": "default"}, tokens)


def _sentencepiece_from_merges(ids: dict[str, int], merges: list[list[str]]) -> _Draft:
    draft = _Draft({"model": "llama"})
    for text, n in ids.items():
        draft.tokens[n] = text, Kind.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Kind.NORMAL
    for rank, merge in enumerate(merges):
        draft.scores.setdefault(ids["".join(merge)], -float(rank))
    return draft


def _named_tokens(
    checkpoint: Checkpoint, config: Json, tokens: list[str], frame: dict[str, int]
) -> Json:
    model_configs = [
        checkpoint.optional_json(n).values for n in ("config.json", "generation_config.json")
    ]
    model_configs.append(checkpoint.optional_json("config.json").nested("text_config").values)
    keys: Json = {}
    for short, name in _NAMED.items():
        entry = config.get(f"{short}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        listed = [c.get(f"{short}_token_id") for c in model_configs]
        found: list[object] = [frame.get(short)]
        found += [tokens.index(text)] if text in tokens else []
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
