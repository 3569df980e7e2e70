"""Writes a GGUF file with a real model's shapes and random weights, to measure speed and memory."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wherry.text.vocabulary import Kind, Vocabulary, byte_alphabet
from wherry.weights.gguf_file import open_gguf
from wherry.weights.gguf_writer import Output, write_gguf
from wherry.weights.quantize import encode
from wherry.weights.recipes import Recipe, recipe_named
from wherry.weights.tensor import Bytes, Weight

# A tensor's blocks are drawn from this many, since quantizing billions of weights takes minutes.
_POOL_WEIGHTS = 1 << 20


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    hidden: int
    vocabulary: int
    context: int
    rope_base: float
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128


SHAPES = {
    "llama3.1-8b": Shape("llama", 32, 4096, 14336, 128256, 131072, 500000.0),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 151936, 40960, 1000000.0),
}


@dataclass(frozen=True, eq=False)
class RandomWeight(Weight):
    def raw(self) -> Bytes:
        if len(self.shape) == 1:
            return encode(np.ones((1, self.columns), np.float32), self.format)
        random = np.random.default_rng(list(self.name.encode()))
        floats = random.normal(0, self.columns**-0.5, (_POOL_WEIGHTS // 256, 256))
        pool = encode(floats.astype(np.float32), self.format)
        drawn = random.integers(0, len(pool), math.prod(self.shape) // 256)
        return pool[drawn].reshape(self.rows, -1)


def tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, queries, keys = (
        shape.width,
        shape.heads * shape.head_size,
        shape.key_heads * shape.head_size,
    )
    layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (shape.hidden, width),
        "ffn_up": (shape.hidden, width),
        "ffn_down": (width, shape.hidden),
    }
    if shape.architecture == "qwen3":
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_size,))
    table = (shape.vocabulary, width)
    shapes = {"token_embd": table, "output_norm": (width,), "output": table}
    shapes |= {f"blk.{n}.{name}": size for n in range(shape.layers) for name, size in layer.items()}
    return {f"{name}.weight": size for name, size in shapes.items()}


def tokenizer_keys(size: int, lender: Path | None) -> dict[str, object]:
    """Bytes, or the lender's tokens, filled up to `size` with words that no text is split into."""
    tokens = [*byte_alphabet(), "ĠĠ", "<|endoftext|>"]
    kinds = [Kind.NORMAL.value] * 257 + [Kind.CONTROL.value]
    keys: dict[str, object] = {
        "model": "gpt2",
        "pre": "gpt-2",
        "merges": ["Ġ Ġ"],
        "eos_token_id": 257,
    }
    if lender:
        vocabulary = Vocabulary(open_gguf(lender).metadata)
        if vocabulary.model != "gpt2" or len(vocabulary) > size:
            raise SystemExit(f"{lender} must have a byte-level vocabulary of at most {size} tokens")
        tokens, kinds, settings = vocabulary.tokens, vocabulary.kinds, vocabulary.settings
        keys |= {"pre": settings.text("pre"), "merges": settings.items("merges", str)}
        keys["eos_token_id"] = vocabulary.end or 0
    keys["tokens"] = tokens + [f"Ġw{n}" for n in range(len(tokens), size)]
    keys["token_type"] = kinds + [Kind.NORMAL.value] * (size - len(tokens))
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write_model(path: Path, shape: Shape, recipe: Recipe, lender: Path | None = None) -> None:
    settings = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.key_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": shape.head_size,
        "rope.freq_base": shape.rope_base,
    }
    values = {
        "general.architecture": shape.architecture,
        "general.file_type": recipe.file_type,
        **{f"{shape.architecture}.{key}": value for key, value in settings.items()},
        **tokenizer_keys(shape.vocabulary, lender),
    }
    shapes = tensor_shapes(shape)
    weights = (RandomWeight(n, recipe.format_for(n, s, shapes), s, b"") for n, s in shapes.items())
    write_gguf(path, values, {}, [Output(w.name, w, w.format) for w in weights], lambda *_: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--quantize", default="q4_K_M", type=recipe_named)
    parser.add_argument(
        "--vocabulary",
        type=Path,
        help="a GGUF file whose tokenizer to use, so that a word is a token",
    )
    given = parser.parse_args()
    write_model(given.out, SHAPES[given.shape], given.quantize, given.vocabulary)


if __name__ == "__main__":
    main()
