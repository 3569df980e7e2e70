"""A standing pool of threads that runs command lists with the GIL released.

Every thread walks the whole list. A call's items are divided among *shards*, each with a few
threads and counters of its own, so that no cache line is written by all. A thread takes items from
its own shard, and then from the others. A call ends when its items are finished, not when every
thread has arrived, so one that the system has preempted delays nobody unless it holds items.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, c_int64, c_void_p, cast
from itertools import pairwise

import numpy as np

from wherry.backends.cpu import commands as entry_field
from wherry.backends.cpu.commands import ENTRY_BYTES, CommandList
from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.lang import I32, I64, POINTER, Function, Pointer, Value, Variable
from wherry.system.native import Memory
from wherry.system.platforms import PLATFORM
from wherry.units import ceil_div

# The pool's shared words, as byte offsets. The epoch is odd while a list is open to helpers.
_GIVE_WAY, _NAP, _NAP_LENGTH, _WAKE, _THREADS, _COMMANDS, _LENGTH, _AFTER_CALL = range(0, 64, 8)
# Where threads are woken: how many nap, and the word on which they do.
_NAPPING, _SIGNAL = 64, 72
_EPOCH, _INSIDE, _SHARDS = 128, 256, 384
# A shard's words, each alone in a pair of cache lines. The claim has the number of a call in its
# upper half, and in its lower how many of the shard's items of that call are taken. The other
# counts the items that its threads have finished, of all calls. So nothing is reset between calls.
_CLAIM, _FINISHED, _SHARD_BYTES = 0, 128, 256
_SHARD_THREADS = 4
_CLOSED = 1 << 62

# A waiting thread spins, then offers its core to other programs, and at last sleeps. Between
# steps it holds out long enough to cover the Python that runs there.
_SPINS = 400
_OFFERS_IN_A_STEP = 400
_OFFERS_BETWEEN_STEPS = 4000


class ThreadPool:
    """The caller of `run` works too, and counts as a thread. Others start when first wanted."""

    def __init__(self, compiler: Compiler, sizes: Sequence[int]) -> None:
        """`sizes` are the numbers of threads that a run may ask for. The first is the usual one."""
        self.compiler, self.sizes, self.threads = compiler, sizes, sizes[0]
        self._lead = compiler.compiled(_leader).function(c_void_p, c_void_p, c_int64, c_int64)
        self._help = compiler.compiled(_helper).function(c_void_p, c_int64)
        self._drain = compiler.compiled(_drainer).function(c_void_p)
        self._control = Memory(_SHARDS + ceil_div(max(sizes), _SHARD_THREADS) * _SHARD_BYTES)
        self._control.bytes.view(np.int64)[: _THREADS // 8] = PLATFORM.waiting_calls()
        self._commands: CommandList | None = None
        self._closed = False
        self._alarms: list[threading.Event] = []
        self._helpers: list[threading.Thread] = []

    def run(self, commands: CommandList, threads: int | None = None) -> None:
        threads = min(threads or self.threads, max(self.sizes))
        self._wake(threads - 1)
        if commands is not self._commands:
            # A late helper may still be reading the last command list, which is about to be freed.
            self._drain(self._control.address)
            self._commands = commands
        self._lead(self._control.address, commands.memory.address, len(commands.calls), threads)

    def time(self, commands: CommandList, threads: int | None = None) -> list[int]:
        """Runs the commands, and gives each call's nanoseconds as the leader sees them."""
        times, words = [time.perf_counter_ns()], self._control.bytes.view(np.int64)
        note = CFUNCTYPE(None)(lambda: times.append(time.perf_counter_ns()))
        words[_AFTER_CALL // 8] = cast(note, c_void_p).value or 0
        try:
            self.run(commands, threads)
        finally:
            words[_AFTER_CALL // 8] = 0
        return [end - start for start, end in pairwise(times)]

    def close(self) -> None:
        self._closed = True
        self._wake(len(self._helpers))
        for helper in self._helpers:
            helper.join()
        self._commands = None

    def _wake(self, helpers: int) -> None:
        while len(self._helpers) < helpers:
            self._alarms.append(alarm := threading.Event())
            own = alarm, len(self._alarms)
            helper = threading.Thread(None, self._serve, "wherry-kernels", own, daemon=True)
            helper.start()
            self._helpers.append(helper)
        for alarm in self._alarms[:helpers]:
            # It stays set while its helper is at work, and setting it takes a lock.
            if not alarm.is_set():
                alarm.set()

    def _serve(self, alarm: threading.Event, number: int) -> None:
        while not self._closed:
            self._help(self._control.address, number)
            alarm.wait()
            alarm.clear()


def _leader(isa: Isa) -> Function:
    f = Function("lead", POINTER, POINTER, I64, I64)
    control = Pointer(f.parameters[0])
    _wait_for_helpers(isa, f, control)
    for value, place in zip(f.parameters[1:], (_COMMANDS, _LENGTH, _THREADS), strict=True):
        control.store(value, place)
    for shard in _each_shard(f, control):
        shard.store(f.index(0), _CLAIM)
        shard.store(f.index(0), _FINISHED)
    (control + _EPOCH).atomic_add(1)
    _run_commands(isa, f, control, f.index(0), is_leader=True)
    # A late helper may read the next step's counts, and must then find nothing to take or await.
    for shard in _each_shard(f, control):
        (shard + _CLAIM).atomic_add(_CLOSED)
    (control + _SHARDS + _FINISHED).atomic_add(_CLOSED)
    (control + _EPOCH).atomic_add(1)
    _wake_nappers(isa, f, control)
    return f


def _helper(isa: Isa) -> Function:
    """Joins each command list that wants it, and returns when none has for a while."""
    f = Function("help", POINTER, I64)
    control, number = Pointer(f.parameters[0]), f.parameters[1]
    joined, waited = f.zero(I64), f.zero(I64)

    def is_wanted() -> Value:
        return number < (control + _THREADS).atomic_load()

    with f.repeat() as proceed_while:
        proceed_while(waited.value < _SPINS + _OFFERS_BETWEEN_STEPS)
        epoch = (control + _EPOCH).atomic_load()
        with f.when((epoch & 1).equals(1) & epoch.differs(joined.value)):
            proceed_while(is_wanted())
            (control + _INSIDE).atomic_add(1)
            # The leader begins a list only with nobody inside, so from here on this one holds.
            with f.when((control + _EPOCH).atomic_load().equals(epoch)):
                _run_commands(isa, f, control, number)
            (control + _INSIDE).atomic_add(-1)
            _wake_nappers(isa, f, control)
            joined.value, waited.value = epoch, f.index(0)
        _idle(isa, f, control, waited)
    return f


def _drainer(isa: Isa) -> Function:
    f = Function("drain", POINTER)
    _wait_for_helpers(isa, f, Pointer(f.parameters[0]))
    return f


def _shard_count(control: Pointer) -> Value:
    return (control.load(I64, _THREADS) + (_SHARD_THREADS - 1)) // _SHARD_THREADS


def _each_shard(f: Function, control: Pointer) -> Iterator[Pointer]:
    return (control + _SHARDS + n * _SHARD_BYTES for n in f.loop(0, _shard_count(control)))


def _run_commands(
    isa: Isa, f: Function, control: Pointer, number: Value, is_leader: bool = False
) -> None:
    commands, threads = control.follow(_COMMANDS), control.load(I64, _THREADS)
    shards, own, all_items = _shard_count(control), number // _SHARD_THREADS, f.zero(I64)
    for index in f.loop(0, control.load(I64, _LENGTH)):
        entry = commands + index * ENTRY_BYTES
        items = entry.follow(entry_field.COUNT).load(I64) * entry.load(I64, entry_field.PER_COUNT)
        done = f.zero(I64)
        all_items.value += items
        for turn in f.loop(own, (items > 0).select(own + shards, 0)):
            shard = turn % shards
            start, stop = (
                items * ((shard + n) * _SHARD_THREADS).min(threads) // threads for n in (0, 1)
            )
            claim = control + _SHARDS + shard * _SHARD_BYTES + _CLAIM
            for first, last in _shares(f, entry, claim, index, stop - start, threads):
                _run_items(f, entry, start + first, start + last)
                done.value += last - first
        with f.when(done.value > 0):
            (control + _SHARDS + own * _SHARD_BYTES + _FINISHED).atomic_add(done.value)
            _wake_nappers(isa, f, control)
        with f.when(entry.load(I64, entry_field.WAITS).differs(0)):
            _wait(isa, f, control, lambda: _finished(f, control) < all_items.value)
        if is_leader:
            with f.when(control.follow(_AFTER_CALL).is_set()):
                control.follow(_AFTER_CALL).call()


def _shares(
    f: Function, entry: Pointer, claim: Pointer, index: Value, items: Value, threads: Value
) -> Iterator[tuple[Value, Value]]:
    """Claims runs of a shard's items until none is left."""
    with f.when(items > 0), f.repeat() as proceed_while:
        word = claim.atomic_load()
        # The claim of an earlier call counts as none taken, and that of a later one as all.
        taken = (word - (index << 32)).max(0)
        proceed_while(taken < items)
        # Shares shrink as the work runs out, so that the threads end together.
        share = 2 * (items - taken) // (3 * threads.min(_SHARD_THREADS))
        least, most = (entry.load(I64, at) for at in (entry_field.LEAST, entry_field.MOST))
        last = (taken + (share.min(most) // least).max(1) * least).min(items)
        with f.when(claim.compare_exchange(word, (index << 32) + last)):
            yield taken, last


def _run_items(f: Function, entry: Pointer, first: Value, last: Value) -> None:
    """Each item goes through all of the fused calls while it is in the L1 cache."""
    fused = entry.load(I64, entry_field.FUSED)
    step = (fused > 1).select(f.index(1), last - first)
    for item in f.loop(first, last, step):
        for call in (entry + n * ENTRY_BYTES for n in f.loop(0, fused)):
            arguments = call.load(POINTER, entry_field.ARGUMENTS)
            call.follow(entry_field.CODE).call(arguments, item, item + step)


def _finished(f: Function, control: Pointer) -> Value:
    total = f.zero(I64)
    for shard in _each_shard(f, control):
        total.value += (shard + _FINISHED).atomic_load()
    return total.value


def _wait_for_helpers(isa: Isa, f: Function, control: Pointer) -> None:
    _wait(isa, f, control, lambda: (control + _INSIDE).atomic_load() > 0)


def _wait(isa: Isa, f: Function, control: Pointer, pending: Callable[[], Value]) -> None:
    waited = f.zero(I64)
    with f.repeat() as proceed_while:
        proceed_while(pending())
        _idle(isa, f, control, waited)
        with f.when(waited.value > _SPINS + _OFFERS_IN_A_STEP):
            _nap(isa, f, control, pending)


def _idle(isa: Isa, f: Function, control: Pointer, waited: Variable) -> None:
    isa.pause(f)
    with f.when(waited.value >= _SPINS):
        control.follow(_GIVE_WAY).call()
    waited.value += 1


def _nap(isa: Isa, f: Function, control: Pointer, pending: Callable[[], Value]) -> None:
    nap, length = control.follow(_NAP), control.load(I64, _NAP_LENGTH).to(I32)
    if not _is_woken(isa):
        nap.call(length)
        return
    signal, seen = control + _SIGNAL, f.stack(I64)
    (control + _NAPPING).atomic_add(1)
    seen.store(signal.atomic_load())
    # Whoever makes progress from here on changes the signal, so no wake is lost.
    with f.when(pending()):
        nap.call(signal.address, seen.address, f.index(8), length)
    (control + _NAPPING).atomic_add(-1)


def _wake_nappers(isa: Isa, f: Function, control: Pointer) -> None:
    if _is_woken(isa):
        with f.when((control + _NAPPING).atomic_load() > 0):
            (control + _SIGNAL).atomic_add(1)
            control.follow(_WAKE).call((control + _SIGNAL).address)


def _is_woken(isa: Isa) -> bool:
    return "windows" in isa.target.triple
