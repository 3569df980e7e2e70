"""Finding GPUs for wgpu, through stand-ins for Vulkan's loader and for Metal."""

import shutil
import subprocess

import msgspec
import pytest

from wherry.backends.cuda import driver as cuda
from wherry.backends.devices import DeviceError, Speed
from wherry.backends.drivers import discover
from wherry.backends.wgpu import driver
from wherry.backends.wgpu.kernels.shader import Features
from wherry.backends.wgpu.tiles import Choices, Findings, MatvecTile, Tiles
from wherry.errors import WherryError

from support.stepping import engine_config

# The offsets are those of vulkan_core.h's structures on a 64-bit system.
VULKAN = r"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
static const char *listed(void) { return getenv("ADAPTERS"); }
int vkCreateInstance(void *info, void *allocator, void **instance) {
  if (*listed() == '!') abort();
  return *listed() ? 0 : -9;
}
int vkEnumeratePhysicalDevices(void *instance, uint32_t *count, intptr_t *devices) {
  for (*count = 0; listed()[*count]; ++*count) devices[*count] = listed()[*count];
  return 0;
}
void vkGetPhysicalDeviceProperties(intptr_t d, uint32_t *facts) {
  facts[0] = 1 << 22 | 3 << 12, facts[1] = 7, facts[2] = d == 'n' ? 0x10de : 0x1002;
  facts[4] = d == 'i' ? 1 : d == 's' ? 4 : 2;
  strcpy((char *)(facts + 5),
    d == 'i' ? "Iris Xe" : d == 's' ? "llvmpipe" : d == 'n' ? "NVIDIA GTX 1080" : "Radeon RX 7600");
}
void vkGetPhysicalDeviceMemoryProperties2(intptr_t d, char *memory) {
  uint64_t *heaps = (uint64_t *)(memory + 280), *budget = *(uint64_t **)(memory + 8) + 2;
  *(uint32_t *)(memory + 276) = 3;
  heaps[0] = 32e9, heaps[1] = 0, heaps[2] = 8e9, heaps[3] = 1, heaps[4] = 256e6, heaps[5] = 1;
  if (d != 'n') budget[1] = 7e9, budget[16 + 1] = 1e9;
}
"""
METAL = r"""
#include <stdint.h>
#include <string.h>
void *MTLCopyAllDevices(void) { return (void *)0x100000000; }
char *sel_registerName(const char *name) { return strdup(name); }
uint64_t objc_msgSend(uint64_t self, const char *selector, uint64_t index) {
  #define ANSWER(to, name, value) if (self == to && !strcmp(selector, name)) return value;
  ANSWER(0x100000000, "count", 1) ANSWER(0x100000000, "objectAtIndex:", 0x200000000 + index)
  ANSWER(0x200000000, "name", 3) ANSWER(3, "UTF8String", (uint64_t)"Apple M2")
  ANSWER(0x200000000, "recommendedMaxWorkingSetSize", 11e9)
  ANSWER(0x200000000, "hasUnifiedMemory", 1) ANSWER(0x200000000, "currentAllocatedSize", 65536)
  __builtin_trap();
}
"""
SPEEDS = Speed(2e11, 2e12, 1e-5), Speed(3e10, 2e11, 2e-6)
CHOICES = Choices(Features(True, False), Tiles(MatvecTile(1, 256, 2, True)))


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-ins need a C compiler")
    folder = tmp_path_factory.mktemp("libraries")
    for name, source in (("vulkan.so", VULKAN), ("Metal", METAL)):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source.encode(), check=True)
    return folder


class Machine:
    """Its surveys give `findings`, and are counted."""

    def __init__(self, monkeypatch):
        self.findings, self.surveys, self._patch = (
            Findings({"rows": True}, CHOICES, SPEEDS),
            0,
            monkeypatch,
        )
        probed = driver.probed

        def probing(program, type, *rest):
            if type is not Findings:
                return probed(program, type, *rest)
            self.surveys += 1
            if isinstance(self.findings, Exception):
                raise self.findings
            return self.findings

        monkeypatch.setattr(driver, "probed", probing)

    def gpus(self, adapters, **env):
        with self._patch.context() as patch:
            for name, value in (env | {"ADAPTERS": adapters}).items():
                patch.setenv(name, value)
            memory, self.notes = discover(engine_config())
        return list(memory.gpus)

    def names(self, adapters, **env):
        return [gpu.name for gpu in self.gpus(adapters, **env)]


@pytest.fixture
def machine(libraries, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", str(libraries / "vulkan.so"))
    monkeypatch.setattr(driver, "_adapters_once", driver._adapters)
    monkeypatch.setattr(driver, "_surveys", {})
    monkeypatch.setattr(cuda, "_DRIVER", "no such library")
    monkeypatch.setenv("WHERRY_CACHE", str(tmp_path))
    for name in ("WHERRY_BACKEND", "CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return Machine(monkeypatch)


def test_the_best_kind_of_adapter_is_used_and_a_software_one_only_on_demand(machine):
    first, second = machine.gpus("saia")
    assert (first.id, first.name, first.twin, second.twin) == ("wgpu:0", "Radeon RX 7600", 0, 1)
    assert (first.total_bytes, first.free_bytes, first.is_unified) == (8 * 10**9, 6 * 10**9, False)
    assert first.version == "Vulkan 1.3, driver 0x7" and first.speeds == SPEEDS
    assert msgspec.json.decode(first.choices, type=Choices) == CHOICES
    (integrated,) = machine.gpus("si")
    assert integrated.name == "Iris Xe" and integrated.is_unified and not integrated.is_required
    assert machine.gpus("s") == machine.gpus("") == machine.notes == []
    (software,), (slow,) = (machine.gpus(listed, WHERRY_BACKEND="wgpu") for listed in ("s", "si"))
    assert software.is_required and software.is_software and slow.is_required and not slow.speeds
    with pytest.raises(WherryError, match="WHERRY_BACKEND is wgpu, but no Metal or Vulkan adapter"):
        machine.gpus("", WHERRY_BACKEND="wgpu")


def test_hidden_gpus_are_left_alone(machine):
    assert machine.names("ai", GGML_VK_VISIBLE_DEVICES="1") == ["Iris Xe"]
    assert machine.names("ai", GGML_VK_VISIBLE_DEVICES="-1") == []
    assert machine.gpus("n")[0].free_bytes == 8 * 10**9
    assert machine.names("n", CUDA_VISIBLE_DEVICES="") == []


def test_a_gpu_that_cuda_cannot_use_is_used_with_no_complaint(machine, monkeypatch):
    def too_old(_):
        raise DeviceError("the NVIDIA GTX 1080 is too old to be used")

    monkeypatch.setattr(cuda.CudaDriver, "discover", too_old)
    assert machine.names("n") == ["NVIDIA GTX 1080"] and not machine.notes


def test_a_mac(machine, libraries, monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", str(libraries / "Metal"))
    (gpu,) = machine.gpus("")
    assert (gpu.name, gpu.total_bytes, gpu.is_unified) == ("Apple M2", 11 * 10**9, True)


def test_a_survey_is_made_once_and_outlasts_the_process(machine):
    for _ in range(2):
        assert machine.gpus("a") == machine.gpus("a") != []
        driver._surveys.clear()
    assert machine.surveys == 1


@pytest.mark.parametrize(
    ("findings", "cause", "surveys"),
    [
        (Findings({"rows": True, "Q4_K": False}), r"it failed its self-check \(Q4_K\)", 1),
        (DeviceError("its self-check crashed"), "its self-check crashed", 2),
    ],
)
def test_an_adapter_that_fails_is_left_out_with_the_reason(machine, findings, cause, surveys):
    machine.findings = findings
    assert machine.gpus("a") == [] and "Radeon RX 7600 is not used" in machine.notes[0]
    with pytest.raises(WherryError, match=cause):
        machine.gpus("a", WHERRY_BACKEND="wgpu")
    driver._surveys.clear()
    assert machine.gpus("a") == [] and machine.surveys == surveys


def test_a_driver_that_crashes_is_named(machine):
    assert machine.gpus("!") == [] and "the GPU's driver failed (it crashed" in machine.notes[0]


def test_a_card_without_the_extra_gets_a_hint(machine, monkeypatch):
    monkeypatch.setattr(driver, "find_spec", lambda name: None)
    assert machine.gpus("a") == [] and 'pip install ".[wgpu]"' in machine.notes[0]
    assert machine.gpus("i") == machine.notes == []
