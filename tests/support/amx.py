"""AMX's instructions in NumPy, with the faults that Intel's manual gives for them."""

import ctypes
import struct
import threading
from dataclasses import replace

import numpy as np

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.matmul.units import UNITS, Amx
from wherry.backends.cpu.lang import I64, POINTER, Pointer
from wherry.backends.cpu.processor import chosen_isa

NAMES = ("ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbssd")


class Tiles(threading.local):
    """A thread's registers. There are none until they are configured."""

    registers = None

    def ldtilecfg(self, address, *_):
        config = ctypes.string_at(address, 64)
        assert config[0] == 1 and not any(config[1:16] + config[32:48] + config[56:])
        shapes = list(zip(config[48:56], struct.unpack("<8H", config[16:32]), strict=True))
        assert all(0 < rows <= 16 and 0 < width <= 64 and width % 4 == 0 for rows, width in shapes)
        self.registers = [np.zeros(shape, np.int8) for shape in shapes]

    def tilerelease(self, *_):
        self.registers = None

    def tilezero(self, tile, *_):
        self.registers[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        for n, row in enumerate(self.registers[tile]):
            ctypes.memmove(row.ctypes.data, address + n * stride, len(row))

    def tilestored64(self, tile, address, stride):
        for n, row in enumerate(self.registers[tile]):
            ctypes.memmove(address + n * stride, row.ctypes.data, len(row))

    def tdpbssd(self, *tiles):
        sums, left, right = (self.registers[tile] for tile in tiles)
        assert len({*tiles}) == 3 and sums.shape == (len(left), right.shape[1])
        assert left.shape[1] == 4 * len(right)
        left, right = (x.reshape(len(x), -1, 4).astype(np.int32) for x in (left, right))
        sums.view(np.int32)[:] += np.einsum("mkb,knb->mn", left, right)


class Emulator:
    def __init__(self):
        self.faults, self.multiplies, self._tiles = [], 0, Tiles()

    def __call__(self, number, *operands):
        self.multiplies += NAMES[number] == "tdpbssd"
        try:
            getattr(self._tiles, NAMES[number])(*operands)
        except Exception as fault:  # It could not pass through the kernel that called.
            self.faults.append((NAMES[number], fault))


emulator = Emulator()
_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(emulator)
_ADDRESS = ctypes.cast(_CALLBACK, ctypes.c_void_p).value


class EmulatedAmx(Amx):
    def _instruction(self, name, *operands):
        k = self._k
        words = [
            k.emit(I64, f"ptrtoint {x.address} to i64") if isinstance(x, Pointer) else k.index(x)
            for x in (NAMES.index(name), *operands, 0, 0, 0)[:4]
        ]
        Pointer(k.emit(POINTER, f"inttoptr i64 {_ADDRESS} to ptr")).call(*words)


def emulated_amx(monkeypatch):
    """An instruction set of AMX's width, which runs on any processor."""
    monkeypatch.setitem(UNITS, "amx", EmulatedAmx)
    host = chosen_isa()
    # The emulator's address is a part of the code, and so of the name that it is cached under.
    isa = Isa(
        f"amx at {_ADDRESS}", host.target, 16, 32, has_fma=host.has_fma, has_half=host.has_half
    )
    return replace(isa, matrix_unit="amx")
