"""Compiles staged functions to machine code, keeps it on disk, and links it into this process."""

import ctypes
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from wherry.backends.cpu.isa import Isa, Target
from wherry.backends.cpu.lang import Function, Kernel
from wherry.protocol.phases import timed
from wherry.system.disk_cache import DiskCache, source_digest

_KERNEL_SOURCES = (
    "backends/cpu/**/*.py",
    "backends/batch.py",
    "graph/adapters.py",
    "graph/ops.py",
    "weights/formats.py",
    "protocol/step.py",
    "units.py",
)
_lock = threading.Lock()


@dataclass(frozen=True)
class Code:
    """Machine code. It lives as long as the process, so no thread can outlast it."""

    name: str
    address: int
    arguments: tuple[str, ...]

    def function(self, *parameters: type[Any]) -> Callable[..., None]:
        """The code as a Python callable, which releases the GIL."""
        return ctypes.CFUNCTYPE(None, *parameters)(self.address)


_linked: dict[tuple[object, ...], Code] = {}


class Compiler:
    def __init__(self, isa: Isa, cache_folder: Path) -> None:
        self.isa, self._cache = isa, DiskCache(cache_folder / "kernels")

    def compiled(self, write: Callable[..., Function], *details: object) -> Code:
        """The code of `write(isa, *details)`. Each detail's `repr` must tell it from any other."""
        isa = self.isa
        if (key := (write, isa, *details)) in _linked:
            return _linked[key]
        with timed("compile"), _lock:
            if key not in _linked:
                # Writing a kernel out takes longer than loading it, so its source stands for it.
                identity = (write.__module__, write.__name__, isa, details, kernel_sources())
                symbol = f"kernel_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
                stored = self._cache.get_or_make(
                    symbol, lambda: _compile(write(isa, *details), symbol, isa.target)
                )
                _linked[key] = _link(stored, symbol, isa.target)
            return _linked[key]


def kernel_sources() -> str:
    """A text that changes whenever a kernel's code may."""
    return f"{llvm.llvm_version_info} {source_digest(_KERNEL_SOURCES)}"


def assembly(function: Function, target: Target) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return str(_machine(target).emit_assembly(_optimized(function.text(function.name), target)))


def _compile(function: Function, symbol: str, target: Target) -> bytes:
    """A line with the function's name and its arguments' names, and then the object code."""
    names = [function.name, *(function.arguments if isinstance(function, Kernel) else ())]
    code: bytes = _machine(target).emit_object(_optimized(function.text(symbol), target))
    return " ".join(names).encode() + b"\n" + code


def _link(stored: bytes, symbol: str, target: Target) -> Code:
    line, _, code = stored.partition(b"\n")
    name, *arguments = line.decode().split()
    engine = _engine(target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Code(name, engine.get_function_address(symbol), tuple(arguments))


def _optimized(text: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The kernels are already vectorized and unrolled: more passes only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _new_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


_machine = cache(_new_machine)


@cache
def _engine(target: Target) -> Any:
    # An engine owns its machine, so it gets one of its own.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target))
