"""Finding GPUs, through a stand-in for NVIDIA's driver."""

import shutil
import subprocess

import pytest

from wherry.backends.cuda import driver
from wherry.backends.devices import DeviceInfo
from wherry.backends.drivers import discover
from wherry.backends.wgpu import driver as portable
from wherry.errors import WherryError

from support.stepping import engine_config

DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; }
static int real(int device) { return visible()[2 * device] - '0'; }
int cuInit(int flags) { return getenv("BROKEN") ? 803 : *visible() ? 0 : 100; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = (strlen(visible()) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = real(index); return 0; }
int cuDeviceGetName(char *name, int size, int d) {
  strcpy(name, d ? "GTX 1080" : "RTX 3060");
  return 0;
}
int cuDeviceTotalMem_v2(size_t *total, int d) { *total = 12000000000; return 0; }
int cuDeviceGetAttribute(int *value, int which, int d) {
  *value = which == 75 ? (d ? 6 : 8) : which == 76 ? (d ? 1 : 6) : which == 16 ? 28 : 101376;
  if (which == 18) *value = !!getenv("INTEGRATED");
  return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int d) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int d) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 11000000000; return 0; }
"""


def usable_gpus():
    memory, notes = discover(engine_config())
    return list(memory.gpus), notes


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("the stand-in needs a C compiler")
    library = tmp_path / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=DRIVER.encode(), check=True)
    monkeypatch.setattr(driver, "_DRIVER", str(library))
    monkeypatch.setattr(portable, "_adapters_once", list)
    monkeypatch.setattr(driver, "_probed_once", driver._probed)
    for name in ("WHERRY_BACKEND", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def test_a_gpu_is_used_with_no_settings_and_an_old_one_is_named(monkeypatch):
    found, notes = usable_gpus()
    facts = "cuda", 0, "RTX 3060", 12 * 10**9, 11 * 10**9, False, 86, 28, 101376
    assert found == [DeviceInfo(*facts, version="CUDA 12.8", losses_allowed=1)]
    assert len(notes) == 1 and "GTX 1080 is too old" in notes[0]
    monkeypatch.setenv("OLLAMA_GPU_OVERHEAD", "1500000000")
    assert usable_gpus()[0][0].free_bytes == 9_500_000_000
    monkeypatch.setenv("INTEGRATED", "1")
    assert usable_gpus()[0][0].is_unified
    monkeypatch.setenv("WHERRY_BACKEND", "cpu")
    assert usable_gpus() == ([], [])


def test_only_visible_gpus_count(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert [(gpu.index, gpu.name) for gpu in usable_gpus()[0]] == [(1, "RTX 3060")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert usable_gpus() == ([], [])
    monkeypatch.setenv("WHERRY_BACKEND", "cuda")
    with pytest.raises(WherryError, match="no NVIDIA GPU is visible"):
        usable_gpus()


def test_a_gpu_without_the_extra_gets_a_hint(monkeypatch):
    monkeypatch.setattr(driver, "find_spec", lambda name: None)
    found, (hint,) = usable_gpus()
    assert not found and "RTX 3060 is not used" in hint and 'pip install ".[cuda]"' in hint


def test_a_broken_driver_is_named(monkeypatch):
    monkeypatch.setenv("BROKEN", "1")
    assert usable_gpus() == (
        [],
        ["NVIDIA's driver failed (CUDA error 803); check nvidia-smi"],
    )
