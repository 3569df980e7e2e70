"""The kernel language: typed values with operators, pointers, variables and loops.

Running a kernel's Python function writes LLVM IR. So a Python loop unrolls, a Python `if` is
decided once, and only `Function.loop` and `Function.when` leave control flow in the machine code.
Arithmetic wraps and is never reordered or fused, so the source fixes each float result.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Type:
    """A scalar type. `F32[8]` is a vector of eight."""

    kind: Literal["signed", "unsigned", "float", "pointer"]
    bits: int
    lanes: int = 0

    def __getitem__(self, lanes: int) -> Type:
        return replace(self, lanes=lanes)

    @property
    def size(self) -> int:
        return self.bits // 8 * (self.lanes or 1)

    @property
    def suffix(self) -> str:
        """The type as an intrinsic's name spells it."""
        element = f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        if self.kind == "float":
            element = {16: "half", 32: "float", 64: "double"}[self.bits]
        else:
            element = "ptr" if self.kind == "pointer" else f"i{self.bits}"
        return f"<{self.lanes} x {element}>" if self.lanes else element


I8, I16, I32, I64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
BOOL, U8, U16, U32 = (Type("unsigned", bits) for bits in (1, 8, 16, 32))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
POINTER = Type("pointer", 64)


def _arithmetic(signed: str, unsigned: str, real: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        opcode = {"signed": signed, "unsigned": unsigned, "float": real}[left.type.kind]
        return left.function.emit(left.type, f"{opcode} {left}, {left.like(right).name}")

    return apply


def _comparison(test: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        sign = "" if test in ("eq", "ne") else left.type.kind[0]
        opcode = f"fcmp o{test}" if left.type.kind == "float" else f"icmp {sign}{test}"
        return left.function.emit(
            BOOL[left.type.lanes], f"{opcode} {left}, {left.like(right).name}"
        )

    return apply


class Value:
    """A number or a vector. A Python number or a scalar beside a vector fills its lanes."""

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a staged value is not known yet; use Function.when or Value.select")

    __add__ = __radd__ = _arithmetic("add", "add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "mul", "fmul")
    __sub__ = _arithmetic("sub", "sub", "fsub")
    __truediv__ = _arithmetic("", "", "fdiv")
    __floordiv__ = _arithmetic("sdiv", "udiv", "")
    __mod__ = _arithmetic("srem", "urem", "")
    __and__ = _arithmetic("and", "and", "")
    __or__ = _arithmetic("or", "or", "")
    __xor__ = _arithmetic("xor", "xor", "")
    __lshift__ = _arithmetic("shl", "shl", "")
    __rshift__ = _arithmetic("ashr", "lshr", "")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def __rsub__(self, left: float) -> Value:
        return self.like(left) - self

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}")

    def like(self, other: Operand) -> Value:
        """`other` in this value's type."""
        if not isinstance(other, Value):
            return self.function.constant(self.type, other)
        if self.type.lanes and not other.type.lanes:
            other = other.splat(self.type.lanes)
        if other.type != self.type:
            raise TypeError(f"{other.type!r} where {self.type!r} is needed")
        return other

    def to(self, element: Type) -> Value:
        """The same number in another type, lane by lane. Floats become integers only by `view`."""
        source, target = self.type, element[self.type.lanes]
        if source.kind == "float":
            opcode = "fpext" if target.bits > source.bits else "fptrunc"
        elif target.kind == "float":
            opcode = f"{source.kind[0]}itofp"
        elif target.bits > source.bits:
            opcode = "sext" if source.kind == "signed" else "zext"
        else:
            opcode = "trunc" if target.bits < source.bits else "bitcast"
        return self.function.emit(target, f"{opcode} {self} to {target}")

    def view(self, element: Type) -> Value:
        """The same bits, cut into elements of another type."""
        lanes = self.type.size // element.size
        target = element[lanes if self.type.lanes or lanes > 1 else 0]
        return self.function.emit(target, f"bitcast {self} to {target}")

    def select(self, if_true: Value, if_false: Operand) -> Value:
        text = f"select {self}, {if_true}, {if_true.like(if_false)}"
        return self.function.emit(if_true.type, text)

    def min(self, other: Operand) -> Value:
        """A NaN in this value is kept, here and in `max`."""
        return (self > other).select(self.like(other), self)

    def max(self, other: Operand) -> Value:
        return (self < other).select(self.like(other), self)

    def __getitem__(self, lane: int) -> Value:
        return self.function.emit(self.type[0], f"extractelement {self}, i32 {lane}")

    def splat(self, lanes: int) -> Value:
        return self.function.vector([self]).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """The named lanes, counted on through `more`."""
        order = self.function.constant(I32, lanes)
        text = f"shufflevector {self}, {self if more is None else more}, {order}"
        return self.function.emit(self.type[len(lanes)], text)

    def halved(self, combine: Callable[[Value, Value], Value]) -> Value:
        half = self.type.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half)))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """One scalar from all the lanes, by halves."""
        lanes = self.type.lanes
        if lanes == 1:
            return self[0]
        rest = self.halved(combine).fold(combine)
        return combine(rest, self[lanes - 1]) if lanes % 2 else rest

    def sum(self) -> Value:
        return self.fold(Value.__add__)


Operand = Value | float
Index = Value | int


class Pointer:
    """An address. Offsets count bytes."""

    def __init__(self, address: Value) -> None:
        self.address = address
        self._function = address.function

    def __add__(self, offset: Index) -> Pointer:
        step = offset if isinstance(offset, Value) else f"i64 {offset}"
        return Pointer(self._function.emit(POINTER, f"getelementptr i8, {self.address}, {step}"))

    def load(self, type: Type, offset: Index = 0) -> Value:
        return self._function.emit(type, f"load {type}, {(self + offset).address}, align 1")

    def store(self, value: Value, offset: Index = 0) -> None:
        self._function.statement(f"store {value}, {(self + offset).address}, align 1")

    def opaque(self) -> Pointer:
        """The same address in a register, of which LLVM knows nothing that it could act on."""
        return Pointer(self._function.emit(POINTER, f'call ptr asm "", "=r,0"({self.address})'))

    def follow(self, offset: Index = 0) -> Pointer:
        return Pointer(self.load(POINTER, offset))

    def is_set(self) -> Value:
        return self._function.emit(BOOL, f"icmp ne {self.address}, null")

    def prefetch(self, offset: Index, *, near: bool = True) -> None:
        """Asks for a cache line, into the nearest cache or the second. Any address is safe."""
        read, locality, data = (self._function.constant(I32, n) for n in (0, 3 if near else 2, 1))
        self._function.call("llvm.prefetch.p0", None, (self + offset).address, read, locality, data)

    def atomic_load(self) -> Value:
        return self._function.emit(I64, f"load atomic i64, {self.address} seq_cst, align 8")

    def atomic_add(self, amount: Index) -> Value:
        """Returns the number that was there before."""
        amount = self._function.index(amount)
        return self._function.emit(I64, f"atomicrmw add {self.address}, {amount} seq_cst")

    def compare_exchange(self, old: Value, new: Value) -> Value:
        """Stores `new` if `old` is there, and tells whether it was."""
        pair = self._function.emit(I64, f"cmpxchg {self.address}, {old}, {new} seq_cst seq_cst")
        return self._function.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")

    def call(self, *arguments: Value) -> None:
        self._function.statement(f"call void {self.address.name}({', '.join(map(str, arguments))})")


class Variable:
    """A value that changes from one round of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._slot = initial.function.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        if value.type != self._type:
            raise TypeError(f"{value.type!r} where {self._type!r} is needed")
        self._slot.store(value)


class Function:
    """A function being written. It returns nothing."""

    def __init__(self, name: str, *parameters: Type) -> None:
        self.name = name
        self.parameters = [Value(self, type, f"%p{n}") for n, type in enumerate(parameters)]
        self._stack: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._names = 0

    def text(self, symbol: str) -> str:
        head = f"define void @{symbol}({', '.join(map(str, self.parameters))}) nounwind {{"
        lines = [*self._declarations.values(), head, *self._stack, *self._body, "ret void", "}"]
        return "\n".join(lines)

    def statement(self, text: str) -> None:
        self._body.append(text)

    def emit(self, type: Type, text: str) -> Value:
        name = self._fresh("%v")
        self._body.append(f"{name} = {text}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float | Sequence[float]) -> Value:
        """A number in every lane, or a vector of the given numbers."""
        if isinstance(number, Sequence):
            lanes = ", ".join(f"{type[0]} {_literal(type, n)}" for n in number)
            return Value(self, type[len(number)], f"<{lanes}>")
        literal = _literal(type, number)
        return Value(self, type, f"splat ({type[0]} {literal})" if type.lanes else literal)

    def index(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def zero(self, type: Type) -> Variable:
        return Variable(self.constant(type, 0))

    def vector(self, scalars: Sequence[Value]) -> Value:
        vector = Value(self, scalars[0].type[len(scalars)], "poison")
        for lane, scalar in enumerate(scalars):
            vector = self.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def stack(self, type: Type, count: int = 1) -> Pointer:
        """Room for `count` values, private to the calling thread."""
        name = self._fresh("%s")
        alignment = ", align 64" if count > 1 else ""
        self._stack.append(f"{name} = alloca {type}, i32 {count}{alignment}")
        return Pointer(Value(self, POINTER, name))

    def table(self, data: bytes) -> Pointer:
        """Constant bytes, which are stored with the code."""
        name, text = f"@table{zlib.crc32(data)}", "".join(f"\\{byte:02x}" for byte in data)
        self._declarations[name] = (
            f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'
        )
        return Pointer(Value(self, POINTER, name))

    def call(self, intrinsic: str, result: Type | None, *arguments: Value) -> Value:
        types = ", ".join(str(argument.type) for argument in arguments)
        self._declarations[intrinsic] = f"declare {result or 'void'} @{intrinsic}({types})"
        text = f"call {result or 'void'} @{intrinsic}({', '.join(map(str, arguments))})"
        if result is None:
            self.statement(text)
            return self.constant(BOOL, 0)
        return self.emit(result, text)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._fresh("b"), self._fresh("b")
        self._body += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self._body += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It gives a function that goes on only while its argument holds."""
        top, after = self._fresh("b"), self._fresh("b")

        def proceed_while(condition: Value) -> None:
            onward = self._fresh("b")
            self._body += [f"br {condition}, label %{onward}, label %{after}", f"{onward}:"]

        self._body += [f"br label %{top}", f"{top}:"]
        yield proceed_while
        self._body += [f"br label %{top}", f"{after}:"]

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """A loop, used like `range`. The Python body runs once, and the machine's many times."""
        counter = Variable(self.index(start))
        with self.when(counter.value < stop), self.repeat() as proceed_while:
            yield counter.value
            counter.value += step
            proceed_while(counter.value < stop)

    def strips(self, count: int, lanes: int) -> Iterator[tuple[Value, int]]:
        """Yields (start, lanes) for a loop over whole vectors, then for a shorter one if needed."""
        whole = count // lanes * lanes
        if whole:
            yield from ((start, lanes) for start in self.loop(0, whole, lanes))
        if count > whole:
            yield self.index(whole), count - whole

    def cases(self, number: Value, most: int) -> Iterator[int]:
        """A branch for each value from 1 to `most`, in which Python knows that value."""
        for case in range(1, most + 1):
            with self.when(number.equals(case)):
                yield case

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


def _literal(type: Type, number: float) -> str:
    if type.kind != "float":
        return str(int(number))
    if type.bits == 32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


class Kernel(Function):
    """A function for items `first` to `last` of a job.

    Its arguments are named, and 8 bytes each.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, POINTER, I64, I64)
        record, self.first, self.last = self.parameters
        self._record = Pointer(record)
        self.arguments: list[str] = []

    def items(self) -> Iterator[Value]:
        return self.loop(self.first, self.last)

    def pointers(self, *names: str) -> list[Pointer]:
        return [Pointer(self._argument(name, POINTER)) for name in names]

    def integers(self, *names: str) -> list[Value]:
        return [self._argument(name, I64) for name in names]

    def real(self, name: str) -> Value:
        return self._argument(name, F64).to(F32)

    def _argument(self, name: str, type: Type) -> Value:
        self.arguments.append(name)
        return self._record.load(type, 8 * (len(self.arguments) - 1))
