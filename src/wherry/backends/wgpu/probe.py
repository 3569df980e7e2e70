"""Asks Vulkan or Metal for the GPUs and their memory, which wgpu does not tell.

It needs only the standard library. Run as a program, it prints them as JSON, so that a server loads
no driver, and survives one that crashes.
"""

import json
import platform
import sys
from ctypes import (
    CDLL,
    CFUNCTYPE,
    Structure,
    addressof,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, TypedDict

_NO_DRIVER, _VULKAN_1_1, _DEVICE_LOCAL = -9, 1 << 22 | 1 << 12, 1
_KINDS = {1: "integrated", 2: "discrete", 3: "discrete", 4: "software"}


class Adapter(TypedDict):
    name: str
    kind: str
    # Its PCI number, or 0 on Metal.
    vendor: int
    version: str
    total_bytes: int
    free_bytes: int


def _structure(**fields: Any) -> Any:
    return type("Structure", (Structure,), {"_fields_": list(fields.items())})


_HEAD = {"type": c_uint32, "next": c_void_p}
_Application = _structure(
    **_HEAD, name=c_char_p, version=c_uint32, engine=c_char_p, engine_version=c_uint32, api=c_uint32
)
_Instance = _structure(**_HEAD, flags=c_uint32, application=c_void_p, lists=c_void_p * 4)
_Properties = _structure(
    **dict.fromkeys(("api", "version", "vendor", "device", "kind"), c_uint32),
    name=c_char * 256,
    rest=c_uint64 * 128,
)
_Heap = _structure(size=c_uint64, flags=c_uint32)
_Memory = _structure(**_HEAD, types=c_uint32 * 65, heap_count=c_uint32, heaps=_Heap * 16)
_Budget = _structure(**_HEAD, budgets=c_uint64 * 16, usages=c_uint64 * 16)


class Vulkan:
    def __init__(self, library: str) -> None:
        self._library, instance, count = CDLL(library), c_void_p(), c_uint32(64)
        application = _Application(type=0, api=_VULKAN_1_1)
        wanted = _Instance(type=1, application=addressof(application))
        self._devices: list[c_void_p] = []
        if (status := self._library.vkCreateInstance(byref(wanted), None, byref(instance))) == 0:
            handles = (c_void_p * count.value)()
            # It fails where drivers are installed and none finds a device.
            if self._library.vkEnumeratePhysicalDevices(instance, byref(count), handles) >= 0:
                self._devices = [c_void_p(handle) for handle in handles[: count.value]]
        elif status != _NO_DRIVER:
            raise OSError(f"Vulkan error {status}")

    def adapters(self) -> list[Adapter]:
        return list(map(self._adapter, self._devices))

    def _adapter(self, device: c_void_p) -> Adapter:
        facts, budget = _Properties(), _Budget(type=1000237000)
        memory = _Memory(type=1000059006, next=addressof(budget))
        self._library.vkGetPhysicalDeviceProperties(device, byref(facts))
        self._library.vkGetPhysicalDeviceMemoryProperties2(device, byref(memory))
        heaps = enumerate(memory.heaps[: memory.heap_count])
        total, n = max((heap.size, n) for n, heap in heaps if heap.flags & _DEVICE_LOCAL)
        return {
            "name": facts.name.decode(errors="replace"),
            "kind": _KINDS.get(facts.kind, "integrated"),
            "vendor": facts.vendor,
            "version": f"Vulkan 1.{facts.api >> 12 & 1023}, driver {facts.version:#x}",
            "total_bytes": total,
            # A driver without VK_EXT_memory_budget leaves both at zero.
            "free_bytes": max(0, (budget.budgets[n] or total) - budget.usages[n]),
        }


class Metal:
    def __init__(self, library: str) -> None:
        """Objective-C's runtime is found through Metal, which links to it."""
        self._library = CDLL(library)
        self._library.MTLCopyAllDevices.restype = self._library.sel_registerName.restype = c_void_p
        listed = self._library.MTLCopyAllDevices()
        count = self._send(c_uint64, listed, "count")
        self._devices = [self._send(c_void_p, listed, "objectAtIndex:", n) for n in range(count)]

    def adapters(self) -> list[Adapter]:
        return list(map(self._adapter, self._devices))

    def _adapter(self, device: int) -> Adapter:
        name = self._send(c_char_p, self._send(c_void_p, device, "name"), "UTF8String")
        total = self._send(c_uint64, device, "recommendedMaxWorkingSetSize")
        return {
            "name": name.decode(errors="replace"),
            "kind": "integrated" if self._send(c_bool, device, "hasUnifiedMemory") else "discrete",
            "vendor": 0,
            "version": f"Metal, on Darwin {platform.release()}",
            "total_bytes": total,
            "free_bytes": max(0, total - self._send(c_uint64, device, "currentAllocatedSize")),
        }

    def _send(self, result: Any, receiver: int, selector: str, *numbers: int) -> Any:
        """On ARM, `objc_msgSend` must be called with the method's own prototype."""
        prototype = CFUNCTYPE(result, c_void_p, c_void_p, *[c_uint64] * len(numbers))
        send = prototype(("objc_msgSend", self._library))
        return send(receiver, self._library.sel_registerName(selector.encode()), *numbers)


def connect(library: str) -> Vulkan | Metal:
    return Metal(library) if library.endswith("Metal") else Vulkan(library)


if __name__ == "__main__":
    print(json.dumps(connect(sys.argv[1]).adapters()))
