import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from wherry.backends.reference import ReferenceBackend
from wherry.errors import ModelFileError, RequestError
from wherry.store.checkpoint import Checkpoint
from wherry.store.convert import convert_checkpoint
from wherry.weights.gguf_file import open_gguf
from wherry.weights.recipes import quantization_level

from support.checkpoints import VOCABULARY, converted, transformers_logits
from support.quantized import (
    E4M3,
    FP8_WEIGHTS,
    NVFP4_WEIGHTS,
    compressed,
    compressed_nvfp4,
    declare,
    fp8,
    modelopt_nvfp4,
    quantized_checkpoint,
)
from support.stepping import all_outputs, cpu_outputs, graph_of, relative_error

WHOLE, ROW, BLOCK = (None, None), (1, None), (128, 128)
FINE_GRAINED = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def modelopt(algorithm, **more):
    return {"quantization": {"quant_algo": algorithm} | more}


LAYOUTS = {
    "compressed, per tensor": (compressed("naive-quantized", FP8_WEIGHTS), fp8(WHOLE)),
    "compressed, per channel": (
        compressed("float-quantized", FP8_WEIGHTS),
        fp8(ROW, dtype=torch.bfloat16),
    ),
    "compressed, in groups": (
        compressed("float-quantized", FP8_WEIGHTS | {"group_size": 64}),
        fp8((1, 64)),
    ),
    "compressed, in blocks": (
        compressed("float-quantized", FP8_WEIGHTS | {"block_structure": [128, 128]}),
        fp8(BLOCK),
    ),
    "compressed, NVFP4": (compressed("nvfp4-pack-quantized", NVFP4_WEIGHTS), compressed_nvfp4),
    "fine-grained": (FINE_GRAINED, fp8(BLOCK, "weight_scale_inv")),
    "fine-grained, powers of two": (
        FINE_GRAINED,
        fp8(BLOCK, "weight_scale_inv", dtype=torch.float8_e8m0fnu),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, fp8(ROW)),
    "modelopt, per tensor": (modelopt("FP8"), fp8(WHOLE, stored=torch.squeeze)),
    "modelopt, per channel": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        fp8(ROW, stored=torch.squeeze),
    ),
    "modelopt, in blocks": (
        modelopt("FP8_PB_WO"),
        fp8(BLOCK, stored=lambda scales: scales[:, None, :, None]),
    ),
    "modelopt, NVFP4": (modelopt("NVFP4", group_size=16), modelopt_nvfp4),
}
MIXED = modelopt(
    "MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}
)
MATRIX = torch.randn(200, 320, generator=torch.Generator().manual_seed(0))


def opened(folder):
    return Checkpoint({path.name: path for path in folder.iterdir()}, "the model")


def bare_checkpoint(folder, settings, tensors, module="m."):
    (folder / "config.json").write_text("{}")
    declare(folder, settings)
    save_file({module + kind: t for kind, t in tensors.items()}, folder / "model.safetensors")
    return opened(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_do_not_change(layout, tmp_path):
    settings, quantize = LAYOUTS[layout]
    tensors, wanted = quantize(MATRIX * torch.linspace(0.01, 1, 200)[:, None])
    weights = bare_checkpoint(tmp_path, settings, tensors).weights()
    matrix = weights.pop("m.weight")
    assert matrix.format.name == ("NVFP4" if "NVFP4" in layout else "FP8")
    factor = weights.pop("m.scale").floats() if "NVFP4" in layout else 1
    assert not weights
    # The reciprocal of a reciprocal may be off in its last bit.
    tolerance = 3e-7 if quantize is compressed_nvfp4 else 0
    np.testing.assert_allclose(matrix.floats() * factor, wanted, rtol=tolerance)


@pytest.mark.parametrize(
    ("layout", "level", "sizes"),
    [
        (LAYOUTS["fine-grained"], "FP8", {"attention_bias": True}),
        (LAYOUTS["compressed, per channel"], "FP8", {"model_type": "qwen2"}),
        (LAYOUTS["compressed, NVFP4"], "NVFP4", {"attention_bias": True}),
        ((MIXED, fp8(WHOLE), modelopt_nvfp4), "NVFP4", {"tie_word_embeddings": True}),
    ],
)
def test_logits_match_transformers(layout, level, sizes, tmp_path):
    model = quantized_checkpoint(tmp_path, *layout, **sizes)
    statuses, path = [], tmp_path / "model.gguf"
    convert_checkpoint(opened(tmp_path), None, path, statuses.append)
    assert "leaving out 18 activation and cache scales" in statuses[0].status
    file, graph = open_gguf(path), graph_of(path)
    assert quantization_level(file) == file.weights["blk.0.ffn_up.weight"].format.name == level
    assert file.weights["token_embd.weight"].format.name == "F32"
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, 40).tolist()
    wanted = transformers_logits(model, tokens)
    assert relative_error(all_outputs(ReferenceBackend(graph), graph, tokens), wanted) < 3e-3
    # NVFP4's kernels round activations to bytes.
    assert relative_error(cpu_outputs(graph, tokens), wanted) < (3e-3 if level == "FP8" else 4e-2)


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    quantized_checkpoint(tmp_path, *LAYOUTS["fine-grained"])
    plain, named = (converted(tmp_path, tmp_path / f"{r}.gguf", r) for r in (None, "FP8"))
    assert plain.read_bytes() == named.read_bytes()
    with pytest.raises(RequestError, match=r"already FP8.*leave out Q4_K_M"):
        converted(tmp_path, tmp_path / "again.gguf", "Q4_K_M")


def test_mxfp4_experts_match_transformers(tmp_path):
    torch.manual_seed(0)
    tensors = {}
    for name, rows in (("gate_up_proj", 500), ("down_proj", 7)):
        tensors[f"{name}_blocks"] = torch.randint(256, (3, rows, 5, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(100, 140, (3, rows, 5), dtype=torch.uint8)
    weights = bare_checkpoint(tmp_path, {"quant_method": "mxfp4"}, tensors).weights()
    assert set(weights) == {"m.gate_up_proj.weight", "m.down_proj.weight"}
    for name in ("gate_up_proj", "down_proj"):
        parts = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        wanted = convert_moe_packed_tensors(*parts, dtype=torch.float32).transpose(1, 2)
        experts = weights[f"m.{name}.weight"]
        assert experts.format.name == "MXFP4"
        np.testing.assert_array_equal(experts.floats(), wanted.numpy(), strict=True)
        stored = gguf.dequantize(experts.raw(), gguf.GGMLQuantizationType.MXFP4)
        np.testing.assert_array_equal(stored, wanted.flatten(0, 1))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "does not name"),
        (FINE_GRAINED | {"fmt": "e5m2"}, "e5m2"),
        (FINE_GRAINED | {"weight_block_size": [1, 32]}, "1 by 32"),
        (compressed("pack-quantized", {"num_bits": 4, "type": "int"}), "int4"),
        (compressed("mxfp4-pack-quantized", NVFP4_WEIGHTS | {"group_size": 32}), "groups of 32"),
        (compressed("float-quantized", FP8_WEIGHTS | {"symmetric": False}), "zero points"),
        (compressed("dense", FP8_WEIGHTS), "'dense'"),
        (compressed("dense", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed("dense", transform_config={"config_groups": {}}), "rotations"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "groups of 32"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W8A16"}}), "W8A16"),
    ],
)
def test_the_config_alone_shows_an_unsupported_scheme(settings, named, tmp_path):
    with pytest.raises(ModelFileError, match=f"{named}.*cannot read; use"):
        bare_checkpoint(tmp_path, settings, {}).quantization()


def test_a_quantized_cache_leaves_the_weights_floats(tmp_path):
    tensors = {"weight": MATRIX, "k_scale": torch.ones(1)}
    checkpoint = bare_checkpoint(tmp_path, modelopt(None, kv_cache_quant_algo="FP8"), tensors)
    assert not checkpoint.quantization().formats
    assert (list(checkpoint.weights()), checkpoint.activation_scales()) == (
        ["m.weight"],
        ["m.k_scale"],
    )


@pytest.mark.parametrize(
    ("layout", "changes", "problem"),
    [
        ("fbgemm", {"weight_scale": None}, "lacks the tensor m.weight_scale"),
        ("fbgemm", {"weight_scale": torch.ones(2, 3)}, r"shape \[2, 3\]"),
        ("fbgemm", {"weight_scale": torch.tensor(torch.inf)}, "weight_scale holds impossible"),
        ("fbgemm", {"weight": (MATRIX * torch.nan).to(E4M3)}, "weight holds impossible"),
        ("fbgemm", {"weight": torch.ones(200, 96).to(E4M3)}, "96 columns"),
        ("fbgemm", {"weight_zero_point": torch.ones(1).to(E4M3)}, "is not zero"),
        ("fine-grained", {"weight_scale_inv": torch.ones(3, 2)}, r"shape \[3, 2\]"),
        ("modelopt, NVFP4", {"weight_scale": torch.ones(200, 20)}, "is F32, not F8_E4M3"),
        ("modelopt, NVFP4", {"weight_scale": torch.ones(200, 10).to(E4M3)}, "shape"),
        ("modelopt, NVFP4", {"weight_scale": (-torch.ones(200, 20)).to(E4M3)}, "impossible"),
        ("modelopt, NVFP4", {"weight_scale_2": torch.ones(2)}, r"shape \[2\]"),
        ("compressed, NVFP4", {"weight_global_scale": torch.zeros(1)}, "impossible"),
    ],
)
def test_unusable_tensors_are_named(layout, changes, problem, tmp_path):
    settings, quantize = LAYOUTS[layout]
    tensors = {kind: t for kind, t in (quantize(MATRIX)[0] | changes).items() if t is not None}
    with pytest.raises(ModelFileError, match=problem):
        bare_checkpoint(tmp_path, settings, tensors).weights()["m.weight"].raw()


def test_nvfp4_embeddings_are_refused(tmp_path):
    tensors, _ = modelopt_nvfp4(MATRIX)
    with pytest.raises(ModelFileError, match="leaves its embeddings unquantized"):
        bare_checkpoint(tmp_path, modelopt("NVFP4"), tensors, "model.embed_tokens.").weights()
