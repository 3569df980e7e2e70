"""A model's tokens, as its GGUF header lists them."""

from enum import IntEnum
from functools import cached_property

from wherry.errors import ModelFileError
from wherry.weights.metadata import Metadata

SPACE_MARK = "▁"
# Many files name only one end token, though the model ends its turn with another.
_TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|flush|>", "<|calls|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "<｜end▁of▁sentence｜>", "<end_of_utterance>"),
)
# These end an infill. They are known by their spelling only where the file does not name them.
_INFILL_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_KEEPING_SPACE = ("<unk>", "<s>", "<|endoftext|>")


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_alphabet() -> list[str]:
    """The visible character by which byte-level BPE spells each byte."""
    is_visible = [33 <= byte <= 126 or (byte >= 161 and byte != 173) for byte in range(256)]
    return [
        chr(byte if is_visible[byte] else 256 + is_visible[:byte].count(False))
        for byte in range(256)
    ]


_BYTE_OF = {character: bytes([byte]) for byte, character in enumerate(byte_alphabet())}
_BYTE_NAMED = {f"<0X{byte:02X}>": bytes([byte]) for byte in range(256)}


class Vocabulary:
    def __init__(self, metadata: Metadata, rows: int | None = None) -> None:
        """Added tokens beyond the `rows` that the model has, such as for images, are left out."""
        self.architecture = metadata.text("general.architecture", "")
        self._name = metadata.text("general.name", "").lower()
        self.settings = settings = metadata.under("tokenizer.ggml")
        self.model = settings.text("model")
        # Gemma 4's is SentencePiece's kind, but with merges in place of scores.
        self.lists_merges = "gemma4" in (self.model, settings.text("pre", ""))
        self.model = "llama" if self.lists_merges else self.model
        if self.model not in ("gpt2", "llama", "bert", "t5"):
            raise ModelFileError(
                f"{metadata.source} has a tokenizer of the kind {self.model!r}; choose a model "
                "with byte-level BPE, SentencePiece, Unigram or WordPiece"
            )
        self.tokens = settings.items("tokens", str)
        self.kinds = settings.items("token_type", int, [Kind.NORMAL.value] * len(self.tokens))
        if len(self.kinds) != len(self.tokens):
            raise settings.damaged("it lists more or fewer token types than tokens")
        if rows is not None and Kind.NORMAL in self.kinds[rows:]:
            raise metadata.damaged("its tokenizer has more tokens than its weights")
        self.tokens, self.kinds = self.tokens[:rows], self.kinds[:rows]
        if self.model == "llama":
            self._respell()
        is_bert = self.model == "bert"
        self.start = self.named("cls" if is_bert and "cls_token_id" in settings else "bos")
        # The key is misspelt in the format itself.
        self.end = self.named(
            "seperator" if is_bert and "seperator_token_id" in settings else "eos"
        )
        self.unknown = self.named("unknown")

    def _respell(self) -> None:
        """Files differ in how they type bytes, and in how they spell spaces in added tokens."""
        for n, token in enumerate(self.tokens):
            if self.kinds[n] == Kind.USER_DEFINED:
                self.tokens[n] = token.replace(" ", SPACE_MARK)
            elif token.startswith("<0x") and token.upper() in _BYTE_NAMED:
                self.kinds[n] = Kind.BYTE.value

    def __len__(self) -> int:
        return len(self.tokens)

    def named(self, name: str) -> int | None:
        token = self.settings.integer(f"{name}_token_id", -1)
        return token if 0 <= token < len(self) else None

    @cached_property
    def added(self) -> dict[str, int]:
        """Tokens that are matched whole, before the rest of a text is split."""
        kinds = {Kind.UNKNOWN.value, Kind.CONTROL.value, Kind.USER_DEFINED.value}
        return {
            self.piece(n).decode(): n
            for n, kind in enumerate(self.kinds)
            if kind in kinds and self.tokens[n]
        }

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ends = [self.named(name) for name in ("eos", "eot", "eom")]
        ends += self.settings.items("eos_token_ids", int, [])
        # Some vocabularies have it as a tag of HTML.
        ends += [n for n in [self.added.get("</s>")] if n is not None and self.is_control(n)]
        # Some files type them as plain text.
        spellings = {*_TURN_ENDS, *(text for texts in _INFILL_ENDS.values() for text in texts)}
        spelt = {text: n for n, text in enumerate(self.tokens) if text in spellings}
        ends += map(spelt.get, _TURN_ENDS)
        for name, texts in _INFILL_ENDS.items():
            is_named = (token := self.named(name)) is not None
            ends += [token] if is_named else map(spelt.get, texts)
        # In Harmony this ends only one channel of a reply, though some files list it.
        channel_end = spelt.get("<|end|>") if spelt.keys() & {"<|call|>", "<|calls|>"} else None
        named = (token for token in ends if token is not None and token != channel_end)
        return frozenset(token for token in named if 0 <= token < len(self))

    @cached_property
    def suppressed(self) -> list[int]:
        """Tokens that are never chosen."""
        return [n for n in self.settings.items("suppress_tokens", int, []) if 0 <= n < len(self)]

    def swallowing(self, side: str) -> set[int]:
        """The added tokens that take the white space on that side: lstrip or rstrip."""
        if side == "rstrip" and ("phi-3" in self._name or "phi3" in self._name):
            return {n for text, n in self.added.items() if text not in _KEEPING_SPACE}
        return set(self.settings.items(f"{side}_token_ids", int, []))

    def is_control(self, token: int) -> bool:
        return self.kinds[token] in (Kind.CONTROL, Kind.UNKNOWN)

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to the output. They may be part of a character."""
        # A model's output may be padded beyond its vocabulary.
        if token >= len(self) or self.kinds[token] == Kind.UNUSED:
            return b""
        text, kind = self.tokens[token], self.kinds[token]
        if kind == Kind.BYTE and self.model == "llama":
            return _BYTE_NAMED.get(text.upper()) or text.encode()
        is_spaced = kind == Kind.USER_DEFINED and self.model == "llama"
        if kind not in (Kind.NORMAL, Kind.BYTE) and not is_spaced:
            return text.encode()
        if self.model == "gpt2":
            return b"".join([_BYTE_OF.get(character) or character.encode() for character in text])
        return text.replace(SPACE_MARK, " ").encode()


def check_same_tokens(draft: Metadata, model: Metadata) -> None:
    """Models of one family differ in a few added tokens, which only cost some draft tokens."""
    ours, theirs = (file.items("tokenizer.ggml.tokens", str) for file in (draft, model))
    alike = sum(a == b for a, b in zip(ours, theirs, strict=False))
    if alike < 0.95 * max(len(ours), len(theirs)):
        raise ModelFileError(
            f"{draft.source} has other tokens than {model.source}; choose a small model of the "
            "same family"
        )
