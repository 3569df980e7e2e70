"""Builds the `tokenizers` library's models from a vocabulary. They encode plain text only."""

import base64
from pathlib import Path

import msgspec
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from wherry.errors import ModelFileError
from wherry.system.disk_cache import DiskCache
from wherry.text.pretokenizers import BY_ARCHITECTURE, PRE_TOKENIZERS, PreTokenizer
from wherry.text.vocabulary import SPACE_MARK, Kind, Vocabulary
from wherry.version import VERSION

_LLAMA3_TOKENS = ["<|start_header_id|>", "<|eot_id|>"]
NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")


def build_encoder(vocabulary: Vocabulary, cache_folder: Path | None) -> Tokenizer:
    try:
        if vocabulary.model == "llama":
            return _sentencepiece(vocabulary, cache_folder)
        return {"gpt2": _byte_level, "t5": _unigram, "bert": _wordpiece}[vocabulary.model](
            vocabulary
        )
    except ModelFileError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise vocabulary.settings.damaged(f"its tokenizer cannot be built ({error})") from None


def pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    name = vocabulary.settings.text("pre", "default") or "default"
    if name == "default" and vocabulary.tokens[128006:128010:3] == _LLAMA3_TOKENS:
        name = "llama-bpe"
    name = BY_ARCHITECTURE.get(vocabulary.architecture, name) if name == "default" else name
    if name not in PRE_TOKENIZERS:
        raise ModelFileError(
            f"{vocabulary.settings.source} splits text by the rules of {name!r}, which wherry "
            "does not know; choose a model of a supported family"
        )
    return PRE_TOKENIZERS[name]


def _normalizers(vocabulary: Vocabulary, *usual: str) -> list[normalizers.Normalizer]:
    named = vocabulary.settings.items("normalizer.steps", str, list(usual))
    return [getattr(normalizers, name)() for name in named if name in NORMALIZERS]


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.settings.items("merges", str)]


def _byte_level(vocabulary: Vocabulary) -> Tokenizer:
    rules = pre_tokenizer(vocabulary)
    ids = {token: n for n, token in enumerate(vocabulary.tokens)}
    merges = _listed_merges(vocabulary)
    whole_words = vocabulary.settings.flag("ignore_merges", rules.prefers_whole_words)
    encoder = Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words))
    if steps := _normalizers(vocabulary, *rules.normalizers):
        encoder.normalizer = normalizers.Sequence(steps)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    spell_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell_bytes])
    return encoder


def _sentencepiece(vocabulary: Vocabulary, cache_folder: Path | None) -> Tokenizer:
    """SentencePiece joins the neighbours whose union scores best: BPE with ranked merges."""
    scores = vocabulary.settings.items("scores", float, [0.0] * len(vocabulary))
    ids = {token: n for n, token in enumerate(vocabulary.tokens)}

    def ranked_merges() -> bytes:
        ranked = sorted(
            (-scores[n], n, -cut, token)
            for token, n in ids.items()
            if vocabulary.kinds[n] == Kind.NORMAL
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        return msgspec.json.encode([(token[:-back], token[-back:]) for _, _, back, token in ranked])

    # Files of the other kinds list all that is needed, and build as fast as a copy would load.
    if vocabulary.lists_merges:
        merges = _listed_merges(vocabulary)
    else:
        key = msgspec.json.encode((VERSION, vocabulary.tokens, vocabulary.kinds, scores)).decode()
        cache = cache_folder and DiskCache(cache_folder / "merges")
        listed = cache.get_or_make(key, ranked_merges) if cache else ranked_merges()
        merges = msgspec.json.decode(listed, type=list[tuple[str, str]])
    unknown = vocabulary.tokens[vocabulary.unknown or 0]
    whole_words = vocabulary.settings.flag("ignore_merges", False)
    encoder = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, byte_fallback=True, ignore_merges=whole_words)
    )
    mark_spaces = normalizers.Replace(" ", SPACE_MARK)
    encoder.normalizer = normalizers.Sequence([*_normalizers(vocabulary), mark_spaces])
    if vocabulary.settings.flag("splits_at_spaces", False):
        encoder.pre_tokenizer = pre_tokenizers.Split(SPACE_MARK, "merged_with_next")
    return encoder


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    settings = vocabulary.settings
    listed = zip(vocabulary.tokens, vocabulary.kinds, settings.items("scores", float), strict=False)
    # No text has a space by the time it gets here, so none spells a control token.
    pieces = [(text, score) if kind == Kind.NORMAL else (" ", 0.0) for text, kind, score in listed]
    encoder = Tokenizer(models.Unigram(pieces, vocabulary.unknown or 0))
    steps = _normalizers(vocabulary)
    if table := settings.values.get("tokenizer.ggml.precompiled_charsmap"):
        assert isinstance(table, list | bytes)
        # Ollama has written it in base64, a letter to a string.
        data = (
            base64.b64decode("".join(map(str, table)))
            if isinstance(table[0], str)
            else bytes(table)
        )
        steps.insert(0, normalizers.Precompiled(data))
    encoder.normalizer = normalizers.Sequence(steps)
    scheme = "always" if settings.flag("add_space_prefix", True) else "never"
    splits = [pre_tokenizers.WhitespaceSplit()] * settings.flag("remove_extra_whitespaces", False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    return encoder


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    """GGUF marks the pieces that begin a word, and WordPiece those that continue one."""
    added = set(vocabulary.added.values())
    words = [
        token if n in added else token[1:] if token[:1] == SPACE_MARK else f"##{token}"
        for n, token in enumerate(vocabulary.tokens)
    ]
    ids = {word: n for n, word in enumerate(words)}
    encoder = Tokenizer(models.WordPiece(ids, unk_token=words[vocabulary.unknown or 0]))
    # Most files do not say, and a vocabulary with capitals is one that keeps them.
    settings = vocabulary.settings.under("normalizer")
    lowercase = settings.flag("lowercase", not ("the" in ids and "The" in ids))
    encoder.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("handle_chinese_chars", True),
        strip_accents=settings.flag("strip_accents", lowercase),
        lowercase=lowercase,
    )
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    # They are also found where the text has other case or accents.
    encoder.add_tokens([words[n] for n in sorted(added) if not vocabulary.is_control(n)])
    return encoder
