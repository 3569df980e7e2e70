"""Small GGUF files, written with the gguf package."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from wherry.text.vocabulary import byte_alphabet
from wherry.weights.formats import FP8

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ["<|im_start|>", "<|im_end|>", "<s>"]
# As in Qwen3, the tags of thinking are added tokens but not control tokens.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The control tokens of other families, for a script or a vocabulary that needs them.
MARKERS = [
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"),
    *("<|return|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<turn|>", "<|python_tag|>", "<|eot_id|>", "[TOOL_CALLS]", "[ARGS]"),
]
KINDS = dict.fromkeys(CONTROL + MARKERS, 3) | dict.fromkeys(TAGS, 4)


def random_rows(random, kind, rows, columns):
    """Stored bytes, in which every code and every group's scale takes any value."""
    if kind == FP8.type_id:
        codes = random.choice(np.setdiff1d(range(256), [127, 255]), (rows * columns // 64, 64))
        scales = random.uniform(0.5, 2, (len(codes), 1)).astype(np.float32) / 100 / columns**0.5
        return np.hstack([codes.astype(np.uint8), scales.view(np.uint8)]).reshape(rows, -1)
    kind = Kind(kind)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    if block == 1:
        floats = random.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        return gguf.quantize(floats, kind).view(np.uint8).reshape(rows, -1)
    limit = 100 if kind == Kind.NVFP4 else 8
    count, kept = rows * columns // block, []
    # Most random bytes make a block's float scales huge, tiny or no number. The rest are kept.
    while sum(map(len, kept)) < min(count, 512):
        blocks = random.integers(0, 256, (8192, size), np.uint8)
        if kind == Kind.TQ2_0:  # Its fourth code is never written.
            blocks[:, :64] &= ~((blocks[:, :64] & 0x55) << 1)
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.dequantize(blocks, kind)).max(1) * columns**0.5
        kept.append(blocks[(peaks > 0.5) & (peaks < limit)])
    return random.choice(np.concatenate(kept), count).reshape(rows, -1)


def decoded(stored, type_id):
    """By the gguf package, or for the format that it lacks by PyTorch."""
    if type_id != FP8.type_id:
        return gguf.dequantize(stored, Kind(type_id))
    import torch

    blocks = stored.reshape(-1, 68)
    values = torch.tensor(blocks[:, :64]).view(torch.float8_e4m3fn).float().numpy()
    return (values * blocks[:, 64:].view(np.float32)).reshape(len(stored), -1)


def write_llama(path, tensors, keys, pieces=(), architecture="llama"):
    """`tensors` holds floats or (bytes, kind). The tokens are `pieces`, bytes, then CONTROL."""
    writer = gguf.GGUFWriter(path, architecture)
    alphabet = byte_alphabet()
    tokens = ["".join(alphabet[byte] for byte in piece) for piece in pieces] + alphabet + CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "\u0100\u0100"])
    writer.add_token_types([KINDS.get(token, 1) for token in tokens] + [1])
    writer.add_token_merges(["\u0100 \u0100"])
    writer.add_eos_token_id(len(tokens) - 2)
    writer.add_bos_token_id(len(tokens) - 1)
    defaults = {"tokenizer.chat_template": CHATML, "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in (defaults | keys).items():
        if value is not None:
            name = (
                key
                if key.startswith(("tokenizer.", "general.", "split."))
                else f"{architecture}.{key}"
            )
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor.astype(np.float32), None)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _layer_shapes(width, hidden, query, key):
    return {
        "attn_q": (query, width),
        "attn_k": (key, width),
        "attn_v": (key, width),
        "attn_output": (width, query),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }


def random_llama(path, kind=Kind.Q8_0, width=256, heads=(4, 2), seed=0, **keys):
    random, size = np.random.default_rng(seed), width // heads[0]
    shapes = {"token_embd": (260, width)}
    norms = ["output_norm"]
    for layer in range(2):
        named = _layer_shapes(width, 2 * width, width, heads[1] * size)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in named.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    tensors = {name: (random_rows(random, kind, *shape), kind) for name, shape in shapes.items()}
    tensors |= {name: random.normal(1, 0.2, width) for name in norms}
    sizes = {
        "block_count": 2,
        "context_length": 1024,
        "embedding_length": width,
        "attention.head_count": heads[0],
        "attention.head_count_kv": heads[1],
    }
    architecture = keys.pop("architecture", "llama")
    return write_llama(path, tensors, sizes | keys, architecture=architecture)


def split(path, folder, tensors_each=8):
    """The parts of the file, by the gguf package."""
    whole = gguf.GGUFReader(path)
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / "m-Q8_0.gguf", "llama", split_max_tensors=tensors_each)
    for key, field in whole.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("m-Q8_0-*"))


def scripted_llama(path, script, loops=False, **keys):
    """A real model that answers any prompt with one token for each piece of the script.

    Its layers add nothing, so its output head alone picks each token from the one before.
    """
    pieces = [piece if isinstance(piece, bytes) else piece.encode() for piece in script]
    count, width = len(pieces), (len(pieces) // 32 + 1) * 32
    embeddings, head = np.zeros((2, count + 260, width))
    embeddings[np.arange(count), np.arange(count) + 1] = embeddings[count:, 0] = 1
    head[np.arange(count), np.arange(count)] = head[0 if loops else count + 257, count] = 20
    shapes = _layer_shapes(width, 32, width, width)
    tensors = {f"blk.0.{name}": np.zeros(shape) for name, shape in shapes.items()}
    tensors |= {
        name: np.ones(width) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    }
    sizes = {
        "block_count": 1,
        "context_length": 4096,
        "embedding_length": width,
        "attention.head_count": 1,
    }
    return write_llama(
        path, tensors | {"token_embd": embeddings, "output": head}, sizes | keys, pieces
    )
