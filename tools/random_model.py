"""Writes a GGUF file with a real model's shapes and random weights, to measure speed and memory."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from gguf import LlamaFileType

from wherry.models import checkpoint_family, draft_head
from wherry.store.tensor_import import imported
from wherry.text.vocabulary import Kind, Vocabulary, byte_alphabet
from wherry.weights.formats import F32, RUNNABLE, BlockFormat, GridFormat
from wherry.weights.gguf_file import GgufFile, open_gguf
from wherry.weights.gguf_writer import Output, write_gguf
from wherry.weights.metadata import Metadata
from wherry.weights.quantize import encode
from wherry.weights.recipes import RECIPES, Recipe, recipe_named
from wherry.weights.tensor import Bytes, Weight, decode

# A tensor's blocks are drawn from this many, since quantizing billions of weights takes minutes.
_POOL_WEIGHTS = 1 << 20


def _shape(model_type: str, *sizes: int, **others: object) -> dict[str, Any]:
    names = (
        *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
        *("max_position_embeddings", "num_attention_heads", "num_key_value_heads", "head_dim"),
    )
    return {"model_type": model_type, **dict(zip(names, sizes, strict=True)), **others}


# As config.json has them, where they differ from what transformers assumes.
SHAPES = {
    "tiny": _shape("llama", 1, 256, 256, 512, 4096, 2, 1, 128),
    "smollm2-1.7b": _shape("llama", 24, 2048, 8192, 49152, 8192, 32, 32, 64),
    "llama3.1-8b": _shape("llama", 32, 4096, 14336, 128256, 131072, 32, 8, 128),
    "qwen3-8b": _shape("qwen3", 36, 4096, 12288, 151936, 40960, 32, 8, 128),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 48, 2048, 6144, 151936, 40960, 32, 4, 128, norm_topk_prob=True
    ),
    "qwen3.5-4b": _shape(
        "qwen3_5_text", 32, 2560, 9216, 248320, 262144, 16, 4, 256, tie_word_embeddings=True
    ),
    "gemma4-e2b": _shape(
        *("gemma4_text", 35, 1536, 6144, 262144, 131072, 8, 1, 256),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "deepseek-v2-lite": _shape(
        *("deepseek_v2", 27, 2048, 10944, 102400, 163840, 16, 16, 64),
        q_lora_rank=None,
        first_k_dense_replace=1,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
    ),
    "glm-4.7-flash": _shape("glm4_moe_lite", 47, 2048, 10240, 154880, 202752, 20, 20, 64),
    "granite-4.0-h-micro": _shape(
        *("granitemoehybrid", 40, 2048, 8192, 100352, 131072, 32, 8, 64),
        layer_types=["linear_attention"] * 5
        + (["full_attention"] + ["linear_attention"] * 9) * 3
        + ["full_attention", *["linear_attention"] * 4],
        shared_intermediate_size=8192,
        num_local_experts=0,
        mamba_n_heads=64,
        mamba_d_state=128,
        tie_word_embeddings=True,
    ),
    "lfm2-1.2b": _shape(
        "lfm2", 16, 2048, 12288, 65536, 128000, 32, 8, 64, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
}


@dataclass(frozen=True, eq=False)
class RandomWeight(Weight):
    def raw(self) -> Bytes:
        if len(self.shape) == 1:
            return encode(np.ones((1, self.columns), np.float32), self.format)
        random = np.random.default_rng(list(self.name.encode()))
        format, spread = self.format, self.columns**-0.5
        if self.name.endswith("ffn_gate_inp.weight"):
            # As in a trained router, some experts are chosen far more often than others.
            spreads = spread / (1 + 4 / 3 * random.permutation(self.rows) / self.rows)
            return encode(
                random.normal(0, spreads, self.shape[::-1]).T.astype(np.float32, order="C"), format
            )
        if isinstance(format, BlockFormat) and format.codes.levels:
            pool = _random_codes(random, format, spread)
        elif isinstance(format, GridFormat):
            pool = _random_entries(random, format, spread)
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


def _random_entries(random: np.random.Generator, format: GridFormat, spread: float) -> Bytes:
    """Random blocks, of which those are kept whose scales happen to suit."""
    blocks = random.integers(0, 256, (1 << 15, format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        spreads = decode(blocks, format).std(1)
    kept: Bytes = blocks[(spreads > spread / 2) & (spreads < 1.5 * spread)]
    return kept


def _recipe(name: str) -> Recipe:
    """One of wherry's mixes, or one format for every matrix."""
    formats = {format.name: format for format in RUNNABLE if format.name not in RECIPES}
    if format := formats.get(name.upper()):
        return Recipe(format.name, LlamaFileType.GUESSED.value, format)
    return recipe_named(name)


def _draft_head(weights: dict[str, Weight], layers: int, width: int) -> dict[str, Weight]:
    """One more layer like the last, and what joins its two inputs."""
    last, own = f"blk.{layers - 1}.", f"blk.{layers}."
    shapes = {n.replace(last, own): w.shape for n, w in weights.items() if n.startswith(last)}
    shapes |= {f"{own}nextn.{n}.weight": (width,) for n in ("enorm", "hnorm", "shared_head_norm")}
    shapes[f"{own}nextn.eh_proj.weight"] = (width, 2 * width)
    return {name: RandomWeight(name, F32, shape, b"") for name, shape in shapes.items()}


def random_file(shape: dict[str, Any], recipe: Recipe, has_head: bool = False) -> GgufFile:
    """transformers gives the tensors' shapes, and the importer their names. None is made yet."""
    config = transformers.AutoConfig.for_model(**shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    sizes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    tensors: dict[str, Weight] = {n: RandomWeight(n, F32, size, b"") for n, size in sizes.items()}
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    settings = Metadata(json.loads(config.to_json_string(use_diff=False)), "the shape")
    family = checkpoint_family(settings)
    conversion = family.convert(settings.with_defaults(family.defaults))
    weights = imported(tensors, family, conversion, "the shape")
    if has_head:
        weights |= _draft_head(weights, config.num_hidden_layers, config.hidden_size)
        conversion = draft_head.counted(conversion, weights)
    for name, weight in weights.items():
        if len(weight.shape) > 1 and not name.endswith(("ssm_a", "ssm_d", "ssm_norm.weight")):
            format = recipe.format_for(name, weight.shape, weights)
            weights[name] = RandomWeight(name, format, weight.shape, b"")
    values = {
        "general.architecture": family.architecture,
        "general.file_type": recipe.file_type,
        **{f"{family.architecture}.{key}": value for key, value in conversion.hparams.items()},
    }
    return GgufFile(Metadata(values, "the shape"), {}, weights)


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


def write_model(
    path: Path,
    shape: dict[str, Any],
    recipe: Recipe,
    lender: Path | None = None,
    has_head: bool = False,
) -> None:
    file = random_file(shape, recipe, has_head)
    values = {**file.metadata.values, **tokenizer_keys(shape["vocab_size"], lender)}
    outputs = [Output(name, weight, weight.format) for name, weight in file.weights.items()]
    write_gguf(path, values, {}, outputs, lambda *_: None)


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
    parser.add_argument("--draft-head", action="store_true", help="for a family that has one")
    given = parser.parse_args()
    shape = SHAPES[given.shape] | ({"num_hidden_layers": given.layers} if given.layers else {})
    write_model(given.out, shape, given.quantize, given.vocabulary, given.draft_head)


if __name__ == "__main__":
    main()
