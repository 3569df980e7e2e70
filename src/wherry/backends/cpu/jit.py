"""Compiles staged functions to machine code, keeps it on disk, and links it into this process."""

import ctypes
import hashlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from wherry import settings
from wherry.backends.cpu.isa import Isa, Target
from wherry.backends.cpu.lang import Function, Kernel
from wherry.files import write_atomically

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 32
_lock = threading.Lock()


@dataclass(frozen=True)
class Code:
    """Machine code. It lives as long as the process, so no thread can outlast it."""

    name: str
    address: int
    arguments: tuple[str, ...]

    def function(self, *parameters: type[Any]) -> Callable[..., None]:
        """Calls to it release the GIL."""
        return ctypes.CFUNCTYPE(None, *parameters)(self.address)


_linked: dict[tuple[object, ...], Code] = {}


def compiled(write: Callable[..., Function], isa: Isa, *details: object) -> Code:
    """The code of `write(isa, *details)`."""
    key = (write, isa, *details)
    with _lock:
        if key not in _linked:
            _linked[key] = _link(write(isa, *details), isa.target)
        return _linked[key]


def assembly(function: Function, target: Target) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return str(_machine(target).emit_assembly(_optimized(function.text(function.name), target)))


def _link(function: Function, target: Target) -> Code:
    identity = repr((function.text(function.name), target, llvm.llvm_version_info))
    symbol = f"{function.name}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    engine = _engine(target)
    if not engine.get_function_address(symbol):
        engine.add_object_file(llvm.ObjectFileRef.from_data(_object(function, symbol, target)))
        engine.finalize_object()
    arguments = tuple(function.arguments) if isinstance(function, Kernel) else ()
    return Code(function.name, engine.get_function_address(symbol), arguments)


def _object(function: Function, symbol: str, target: Target) -> bytes:
    path = settings.cache_folder() / "kernels" / symbol
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    code = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(symbol, code):
        code = _machine(target).emit_object(_optimized(function.text(symbol), target))
        try:
            write_atomically(path, _checksum(symbol, code) + code)
        except OSError as error:
            _log.warning("kernels will be compiled again at the next load: %s", error)
    return code


def _checksum(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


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
