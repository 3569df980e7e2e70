"""Writes a GGUF file with a real model's shapes and random weights, to measure speed and memory."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import LlamaFileType

from wherry.text.vocabulary import Kind, Vocabulary, byte_alphabet
from wherry.weights.formats import RUNNABLE, BlockFormat
from wherry.weights.gguf_file import open_gguf
from wherry.weights.gguf_writer import Output, write_gguf
from wherry.weights.quantize import encode
from wherry.weights.recipes import RECIPES, Recipe, recipe_named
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
    "tiny": Shape("llama", 1, 256, 256, 512, 4096, 10000.0, 2, 1, 128),
    "smollm2-1.7b": Shape("llama", 24, 2048, 8192, 49152, 8192, 130000.0, 32, 32, 64),
    "llama3.1-8b": Shape("llama", 32, 4096, 14336, 128256, 131072, 500000.0),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 151936, 40960, 1000000.0),
}


@dataclass(frozen=True, eq=False)
class RandomWeight(Weight):
    def raw(self) -> Bytes:
        if len(self.shape) == 1:
            return encode(np.ones((1, self.columns), np.float32), self.format)
        random = np.random.default_rng(list(self.name.encode()))
        format, spread = self.format, self.columns**-0.5
        if isinstance(format, BlockFormat) and format.codes.levels:
            pool = _random_codes(random, format, spread)
        else:
            floats = random.normal(0, spread, (_POOL_WEIGHTS // 256, 256))
            pool = encode(floats.astype(np.float32), format)
        drawn = random.integers(0, len(pool), math.prod(self.shape) // 256)
        return pool[drawn].reshape(self.rows, -1)


def _random_codes(random: np.random.Generator, format: BlockFormat, spread: float) -> Bytes:
    """For the formats that wherry reads but cannot write."""
    blocks = random.integers(0, 256, (_POOL_WEIGHTS // format.block, format.block_bytes), np.uint8)
    # Random scales of groups have a spread of about 18.
    step = spread / float(np.std(format.codes.levels)) / (18 if format.group_scales else 1)
    for real in format.scales:
        stored: dict[str, np.generic] = {
            "float16": np.float16(step),
            "e8m0": np.uint8(128 + round(math.log2(step))),
            "e4m3": np.uint8(max(1, round(step * 1024))),
        }
        blocks[:, real.byte : real.byte + real.size] = list(stored[real.kind].tobytes())
    return blocks.reshape(-1, format.row_bytes(256))


def _recipe(name: str) -> Recipe:
    """One of wherry's mixes, or one format for every matrix."""
    formats = {format.name: format for format in RUNNABLE if format.name not in RECIPES}
    if format := formats.get(name.upper()):
        return Recipe(format.name, LlamaFileType.GUESSED.value, format)
    return recipe_named(name)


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
    parser.add_argument(
        "--quantize", default="q4_K_M", type=_recipe, help="a mix, or any one format"
    )
    parser.add_argument("--layers", type=int, help="fewer, for a quicker run")
    parser.add_argument(
        "--vocabulary",
        type=Path,
        help="a GGUF file whose tokenizer to use, so that a word is a token",
    )
    given = parser.parse_args()
    shape = SHAPES[given.shape]
    write_model(
        given.out,
        shape._replace(layers=given.layers or shape.layers),
        given.quantize,
        given.vocabulary,
    )


if __name__ == "__main__":
    main()
