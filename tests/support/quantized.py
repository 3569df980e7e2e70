"""Quantizes a saved checkpoint with PyTorch, in the layouts that publishers use.

A layout takes a matrix, and gives the tensors to save and the values that they stand for.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import random_checkpoint

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_WEIGHTS = {"num_bits": 8, "type": "float"}
NVFP4_WEIGHTS = {"num_bits": 4, "type": "float", "group_size": 16}


def fp8(tile, scale_name="weight_scale", stored=lambda scales: scales, dtype=torch.float32):
    """None in `tile` is the matrix's whole side."""

    def quantize(matrix):
        height, width = (side or whole for side, whole in zip(tile, matrix.shape, strict=True))
        peaks = torch.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0]
        scales = (peaks / 200).to(dtype)
        spread = torch.kron(scales.float(), torch.ones(height, width))
        spread = spread[: matrix.shape[0], : matrix.shape[1]]
        codes = (matrix / spread).to(E4M3)
        tensors = {"weight": codes, scale_name: stored(scales), "input_scale": torch.tensor(0.3)}
        return tensors, codes.float() * spread

    return quantize


def modelopt_nvfp4(matrix):
    overall = matrix.abs().max() / (6 * 448)
    groups = matrix.reshape(len(matrix), -1, 16)
    scales = (groups.abs().amax(-1) / 6 / overall).to(E4M3)
    steps = scales.float()[..., None]
    codes = ((groups / steps / overall)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8).flatten(1)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}
    return tensors | {"input_scale": torch.tensor(0.3)}, (E2M1[codes] * steps * overall).flatten(1)


def compressed_nvfp4(matrix):
    tensors, values = modelopt_nvfp4(matrix)
    return {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": 1 / tensors["weight_scale_2"][None],
        "input_global_scale": torch.tensor([3.0]),
    }, values


def compressed(layout, *schemes, **more):
    groups = {f"group_{n}": {"weights": scheme} for n, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups} | more


def declare(folder, settings):
    """Settings under "quantization" are ModelOpt's, which has a file of its own."""
    if "quantization" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def quantized_checkpoint(folder, settings, layout, mlp_layout=None, model_type="llama", **sizes):
    """Returns the model, with the values that the quantized files stand for."""
    # The widths leave blocks of 128 cut short at both edges.
    usual = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2}
    model = random_checkpoint(folder, model_type, **usual | sizes)
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            # Rows of unlike sizes show a scale that has gone to the wrong one.
            uneven = module.weight.data * torch.rand(module.out_features, 1).add(0.1) / 2
            own_layout = mlp_layout if mlp_layout and ".mlp." in name else layout
            parts, module.weight.data = own_layout(uneven)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{kind}": part for kind, part in parts.items()}
        elif name.endswith("self_attn"):
            tensors |= {f"{name}.{kind}": torch.tensor(0.1) for kind in ("k_scale", "v_scale")}
    (folder / "model.safetensors").unlink()
    # A matrix and its scales need not share a shard.
    for shard in range(2):
        own = {name: tensors[name] for name in sorted(tensors)[shard::2]}
        save_file(own, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    declare(folder, settings)
    return model
