"""Every kernel, compiled for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.gpus import DESCRIBED

KERNELS = {
    *(
        "rope_table",
        "paged_attention",
        "elementwise",
        "causal_conv1d",
        "topk_partial",
        "gated_delta_net",
        "moe_combine",
        "embed",
    ),
    *("merge_splits", "norm", "matmul", "topk_merge", "store_kv", "route", "sort_by_expert"),
    *("lora_down", "lora_up"),
}
WITH_TENSOR_CORES = "matmul", "paged_attention", "lora_down", "lora_up"


@pytest.mark.compiles
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("gpu", DESCRIBED, ids=lambda gpu: f"sm_{gpu.capability}")
@pytest.mark.parametrize(
    ("subject", "names"),
    [("every_format", {"embed", "matmul"}), ("every_kernel", KERNELS)],
)
def test_they_fit_in_shared_memory_and_spill_nothing(gpu, subject, names, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "support.compiling", str(gpu.capability), subject],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    kernels = [kernel for line in done.stdout.splitlines() for kernel in json.loads(line)]
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["shared"] <= gpu.shared_bytes and not kernel["stack"], kernel
        assert not kernel["traps"], kernel
        assert kernel["uses_tensor_cores"] == (kernel["name"] in WITH_TENSOR_CORES), kernel
