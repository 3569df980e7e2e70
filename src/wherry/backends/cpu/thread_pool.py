"""A standing pool of threads that runs command lists with the GIL released.

Every thread walks the whole list, and takes items of each call until none is left. A call ends when
its items are finished, not when every thread has arrived, so a thread that the system has put aside
delays nobody unless it holds items.
"""

import threading
import time
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int64, c_void_p, cast
from itertools import pairwise

import numpy as np

from wherry.backends.cpu import commands as entry_field
from wherry.backends.cpu.commands import ENTRY_BYTES, FINISHED, ITEMS, TAKEN, CommandList
from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.lang import I32, I64, POINTER, Function, Pointer, Value, Variable
from wherry.system.native import Memory, waiting_calls

# The pool's shared words, as byte offsets. The epoch is odd while a list is open to helpers.
_GIVE_WAY, _NAP, _NAP_LENGTH, _THREADS, _COMMANDS, _LENGTH, _AFTER_CALL = range(0, 56, 8)
_EPOCH, _INSIDE, _CONTROL_BYTES = 128, 256, 384

# A waiting thread spins, then offers its core to other programs, and at last sleeps. Between
# steps it holds out long enough to cover the Python that runs there.
_SPINS = 400
_OFFERS_IN_A_STEP = 400
_OFFERS_BETWEEN_STEPS = 4000


class ThreadPool:
    """`threads` counts the caller of `run`, which works too."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.compiler, self.threads = compiler, threads
        self._control = Memory(_CONTROL_BYTES)
        self._control.bytes.view(np.int64)[: _COMMANDS // 8] = (*waiting_calls(), threads)
        self._lead = compiler.compiled(_leader).function(c_void_p, c_void_p, c_int64)
        self._help = compiler.compiled(_helper).function(c_void_p)
        self._drain = compiler.compiled(_drainer).function(c_void_p)
        self._commands: CommandList | None = None
        self._closed = False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=self._serve, args=(alarm,), name="wherry-kernels", daemon=True)
            for alarm in self._alarms
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, commands: CommandList) -> None:
        self._wake()
        if commands is not self._commands:
            # A late helper may still be reading the last command list, which is about to be freed.
            self._drain(self._control.address)
            self._commands = commands
        self._lead(self._control.address, commands.memory.address, len(commands.calls))

    def time(self, commands: CommandList) -> list[int]:
        """Runs the commands, and gives each call's nanoseconds as the leader sees them."""
        times, words = [time.perf_counter_ns()], self._control.bytes.view(np.int64)
        note = CFUNCTYPE(None)(lambda: times.append(time.perf_counter_ns()))
        words[_AFTER_CALL // 8] = cast(note, c_void_p).value or 0
        try:
            self.run(commands)
        finally:
            words[_AFTER_CALL // 8] = 0
        return [end - start for start, end in pairwise(times)]

    def close(self) -> None:
        self._closed = True
        self._wake()
        for helper in self._helpers:
            helper.join()
        self._commands = None

    def _wake(self) -> None:
        for alarm in self._alarms:
            alarm.set()

    def _serve(self, alarm: threading.Event) -> None:
        while not self._closed:
            self._help(self._control.address)
            alarm.wait()
            alarm.clear()


def _leader(isa: Isa) -> Function:
    f = Function("lead", POINTER, POINTER, I64)
    control, commands, length = Pointer(f.parameters[0]), Pointer(f.parameters[1]), f.parameters[2]
    _wait_for_helpers(isa, f, control)
    control.store(commands.address, _COMMANDS)
    control.store(length, _LENGTH)
    for index in f.loop(0, length):
        entry = commands + index * ENTRY_BYTES
        count = entry.follow(entry_field.COUNT).load(I64)
        entry.store(count * entry.load(I64, entry_field.PER_COUNT), ITEMS)
        entry.store(f.index(0), TAKEN)
        entry.store(f.index(0), FINISHED)
    (control + _EPOCH).atomic_add(1)
    _run_commands(isa, f, control, is_leader=True)
    (control + _EPOCH).atomic_add(1)
    return f


def _helper(isa: Isa) -> Function:
    """Joins each command list as it opens, and returns when none has for a while."""
    f = Function("help", POINTER)
    control = Pointer(f.parameters[0])
    played, waited = f.zero(I64), f.zero(I64)
    with f.repeat() as proceed_while:
        proceed_while(waited.value < _SPINS + _OFFERS_BETWEEN_STEPS)
        epoch = (control + _EPOCH).atomic_load()
        with f.when((epoch & 1).equals(1) & epoch.differs(played.value)):
            (control + _INSIDE).atomic_add(1)
            # The leader resets a list only with nobody inside, so from here on this one holds.
            with f.when((control + _EPOCH).atomic_load().equals(epoch)):
                _run_commands(isa, f, control)
            (control + _INSIDE).atomic_add(-1)
            played.value, waited.value = epoch, f.index(0)
        _idle(isa, f, control, waited, _OFFERS_BETWEEN_STEPS)
    return f


def _drainer(isa: Isa) -> Function:
    f = Function("drain", POINTER)
    _wait_for_helpers(isa, f, Pointer(f.parameters[0]))
    return f


def _run_commands(isa: Isa, f: Function, control: Pointer, is_leader: bool = False) -> None:
    commands, threads = control.follow(_COMMANDS), control.load(I64, _THREADS)
    for index in f.loop(0, control.load(I64, _LENGTH)):
        entry = commands + index * ENTRY_BYTES
        items, most = entry.load(I64, ITEMS), entry.load(I64, entry_field.MOST_AT_ONCE)
        with f.repeat() as proceed_while:
            left = items - (entry + TAKEN).atomic_load()
            proceed_while(left > 0)
            # Shares shrink as the work runs out, so that the threads end together.
            share = (2 * left // (3 * threads)).max(1).min(most)
            first = (entry + TAKEN).atomic_add(share)
            proceed_while(first < items)
            last = (first + share).min(items)
            arguments = entry.load(POINTER, entry_field.ARGUMENTS)
            entry.follow(entry_field.CODE).call(arguments, first, last)
            (entry + FINISHED).atomic_add(last - first)
        for earlier in f.loop(entry.load(I64, entry_field.WAIT_FROM), index + 1):
            _wait_for_entry(isa, f, control, commands + earlier * ENTRY_BYTES)
        if is_leader:
            with f.when(control.follow(_AFTER_CALL).is_set()):
                control.follow(_AFTER_CALL).call()


def _wait_for_entry(isa: Isa, f: Function, control: Pointer, entry: Pointer) -> None:
    _wait(isa, f, control, lambda: (entry + FINISHED).atomic_load() < entry.load(I64, ITEMS))


def _wait_for_helpers(isa: Isa, f: Function, control: Pointer) -> None:
    _wait(isa, f, control, lambda: (control + _INSIDE).atomic_load() > 0)


def _wait(isa: Isa, f: Function, control: Pointer, pending: Callable[[], Value]) -> None:
    waited = f.zero(I64)
    with f.repeat() as proceed_while:
        proceed_while(pending())
        _idle(isa, f, control, waited, _OFFERS_IN_A_STEP)


def _idle(isa: Isa, f: Function, control: Pointer, waited: Variable, offers: int) -> None:
    isa.pause(f)
    with f.when((waited.value >= _SPINS) & (waited.value < _SPINS + offers)):
        control.follow(_GIVE_WAY).call()
    with f.when(waited.value >= _SPINS + offers):
        control.follow(_NAP).call(control.load(I64, _NAP_LENGTH).to(I32))
    waited.value += 1
