"""Measures the two things that bound a step: how fast memory is read, and bytes multiplied."""

import time

from wherry.backends.cpu.commands import Argument, Call, CommandList, Count, Work
from wherry.backends.cpu.isa import Codes, Isa
from wherry.backends.cpu.jit import Code
from wherry.backends.cpu.lang import I32, Kernel
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.devices import Roofline
from wherry.system import machine
from wherry.system.native import Memory

# Larger than any processor's caches.
_READ_BYTES = 1 << 30
_ITEM_BYTES, _LINE = 1 << 20, 64
_CHAINS, _ROUNDS, _MULTIPLY_ITEMS = 12, 10_000, 2000
_TRIES = 7


def measure_roofline(pool: ThreadPool) -> Roofline:
    """Gives the best of several tries."""
    memory = Memory(min(_READ_BYTES, machine.available_memory() // 2))
    memory.bytes.fill(1)
    items = len(memory.bytes) // _ITEM_BYTES

    def rate(code: Code, items: int, **arguments: Argument) -> float:
        commands, times = (
            CommandList([Call(code, Work(Count(items)), Memory(_LINE), arguments)]),
            [],
        )
        for _ in range(_TRIES):
            start = time.perf_counter()
            pool.run(commands)
            times.append(time.perf_counter() - start)
        return items / min(times)

    compiled, lanes = pool.compiler.compiled, pool.compiler.isa.lanes
    reads = (rate(compiled(_read, streams), items, source=memory) for streams in (1, 2, 4))
    products = rate(compiled(_multiply), _MULTIPLY_ITEMS, source=memory)
    return Roofline(max(reads) * _ITEM_BYTES, products * _ROUNDS * _CHAINS * 4 * lanes)


def _read(isa: Isa, streams: int) -> Kernel:
    """Some processors read faster from several places at once."""
    k = Kernel("read")
    out, source = k.pointers("out", "source")
    total, length = k.zero(I32[_LINE // 4]), (k.last - k.first) * (_ITEM_BYTES // streams)
    for at in k.loop(0, length, _LINE):
        for stream in range(streams):
            line = source + k.first * _ITEM_BYTES + length * stream + at
            total.value += line.load(total.value.type)
    out.store(total.value)
    return k


def _multiply(isa: Isa) -> Kernel:
    """The fewest instructions that a matmul of small weights can take."""
    k = Kernel("multiply")
    out, source = k.pointers("out", "source")
    type, codes = I32[isa.lanes], Codes(32, 15, 0)
    totals, activations = [k.zero(type) for _ in range(_CHAINS)], source.load(type)
    for _ in k.loop(k.first * _ROUNDS, k.last * _ROUNDS):
        for n, total in enumerate(totals):
            # Weights that change keep the compiler from taking products out of the loop.
            weights = totals[(n + 1) % _CHAINS].value
            total.value = isa.add_products(codes, total.value, weights, activations)
    for total in totals:
        out.store(out.load(type) + total.value)
    return k
