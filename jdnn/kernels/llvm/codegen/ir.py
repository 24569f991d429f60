"""A small writer of LLVM IR: values with operators, structured loops and branches.

It writes text directly. llvmlite's own builder has no bfloat and half-supports opaque pointers, and a kernel's
build time is a budget.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jdnn.kernels.llvm.codegen.index import Atom, Index, IndexLike, Terms

T = TypeVar("T")

_FLOAT_BITS = {"double": 64, "float": 32, "half": 16, "bfloat": 16}


class Type(NamedTuple):
    """A scalar type, or a vector of `lanes` of it."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def element_bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        return f"v{self.lanes}" * bool(self.lanes) + ("f" if self.is_float else "i") + str(self.element_bits)


I1, I8, I32, I64, F32, PTR, VOID = map(Type, ("i1", "i8", "i32", "i64", "float", "ptr", "void"))


def _binary(integer: str, floating: str = "", reflected: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        x, y = self, self.like(other)
        x, y = (y, x) if reflected else (x, y)
        return self.f.emit(self.type, f"{floating if self.type.is_float else integer} {x}, {y.text}")

    return method


def _comparison(integer: str, floating: str) -> Any:
    def method(self: Value, other: Any) -> Value:
        operation = f"fcmp {floating}" if self.type.is_float else f"icmp {integer}"
        return self.f.emit(Type("i1", self.type.lanes), f"{operation} {self}, {self.like(other).text}")

    return method


class Value:
    """A register or a constant. Integers compare as signed and ``>>`` shifts zeros in."""

    __slots__ = ("f", "text", "type")

    def __init__(self, f: Function, type: Type, text: str) -> None:
        self.f, self.type, self.text = f, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, other: Any) -> Value:
        return self.f.value(other, self.type)

    __add__, __sub__, __mul__ = _binary("add", "fadd"), _binary("sub", "fsub"), _binary("mul", "fmul")
    __radd__, __rsub__, __rmul__ = __add__, _binary("sub", "fsub", reflected=True), __mul__
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__, shift_signed = _binary("shl"), _binary("lshr"), _binary("ashr")
    __lt__, __le__, __gt__ = _comparison("slt", "olt"), _comparison("sle", "ole"), _comparison("sgt", "ogt")
    __ge__, __eq__, __ne__ = _comparison("sge", "oge"), _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> Value:
        return self.f.emit(self.type, f"fneg {self}")

    def convert(self, operation: str, element: str) -> Value:
        """Converts each lane with an LLVM cast such as "sext" or "sitofp"."""
        type = Type(element, self.type.lanes)
        return self if type == self.type else self.f.emit(type, f"{operation} {self} to {type}")

    def to(self, element: str) -> Value:
        """The same numbers as floats of any width, or as wider integers. Integers count as signed."""
        if not Type(element).is_float:
            return self.convert("sext", element)
        widens = Type(element).element_bits > self.type.element_bits
        return self.convert("sitofp" if not self.type.is_float else "fpext" if widens else "fptrunc", element)

    def view(self, element: str, scalar: bool = False) -> Value:
        """The same bits as lanes of `element`."""
        lanes = max(self.type.lanes, 1) * self.type.element_bits // Type(element).element_bits
        type = Type(element, 0 if scalar or (lanes == 1 and not self.type.lanes) else lanes)
        return self if type == self.type else self.f.emit(type, f"bitcast {self} to {type}")

    def splat(self, lanes: int) -> Value:
        one = self.f.emit(Type(self.type.element, 1), f"insertelement <1 x {self.type}> poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Picks from this vector's lanes, followed by those of `other`."""
        second = f"{self.type} poison" if other is None else other
        mask = self.f.vector("i32", lanes)
        return self.f.emit(Type(self.type.element, len(lanes)), f"shufflevector {self}, {second}, {mask}")

    def lane(self, i: IndexLike) -> Value:
        return self.f.emit(Type(self.type.element), f"extractelement {self}, {self.f.value(i)}")

    def intrinsic(self, name: str, *others: Any) -> Value:
        """Calls an overloaded intrinsic whose arguments and result all have this type."""
        return self.f.call(f"llvm.{name}.{self.type.suffix}", self.type, self, *map(self.like, others))

    def select(self, x: Any, y: Any) -> Value:
        """`x` where this is true, else `y`. One of them may be a number."""
        x, y = (x, x.like(y)) if isinstance(x, Value) else (y.like(x), y)
        return self.f.emit(x.type, f"select {self}, {x}, {y}")

    def at(self, offset: IndexLike) -> Value:
        """This pointer, `offset` bytes on."""
        offset, f = Index.of(offset), self.f
        pointer = f.once((self.text, offset.terms), lambda: self._moved(offset.terms)) if offset.terms else self
        return f.pure(PTR, f"getelementptr i8, {pointer}, i64 {offset.constant}") if offset.constant else pointer

    def _moved(self, terms: Terms) -> Value:
        """The outer loops' share is one opaque number.

        LLVM's strength reduction would try each way to regroup its terms, which takes longer than all its other passes.
        """
        f, pointer, depth = self.f, self, terms[-1][0].depth
        if outer := tuple(term for term in terms if term[0].depth < depth):
            pointer = f.pure(PTR, f"getelementptr i8, {pointer}, {f.opaque(Index(outer))}")
        return f.pure(PTR, f"getelementptr i8, {pointer}, {f.value(Index(terms[len(outer) :]))}")

    def load(self, type: Type, offset: IndexLike = 0, *, volatile: bool = False) -> Value:
        return self.f.emit(type, f"load {'volatile ' * volatile}{type}, {self.at(offset)}, align 1")

    def store(self, value: Value, offset: IndexLike = 0) -> None:
        self.f.do(f"store {value}, {self.at(offset)}, align 1")


class Variable(NamedTuple):
    """A value that changes in loops and branches. LLVM keeps it in a register."""

    type: Type
    slot: Value

    def get(self) -> Value:
        return self.slot.load(self.type)

    def set(self, value: Value) -> None:
        self.slot.store(value)


class _Scope(NamedTuple):
    """The body of a loop or a branch. Its lines join the enclosing scope's when it ends."""

    lines: list[str]
    known: dict[Hashable, Any]


class Function:
    """One function, written from top to bottom."""

    def __init__(self, module: Module, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.module, self.name, self.result = module, name, result
        self.arguments = [Value(self, type, f"%a{i}") for i, type in enumerate(parameters)]
        self._entry: list[str] = []
        self._names = itertools.count()
        self._scopes = [_Scope([], {})]

    def do(self, instruction: str) -> None:
        self._scopes[-1].lines.append(instruction)

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._names)}"
        self.do(f"{name} = {instruction}")
        return Value(self, type, name)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Emits code without side effects, unless an enclosing scope already has it under this `key`."""
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        value = self._scopes[-1].known[key] = make()
        return value

    def pure(self, type: Type, instruction: str) -> Value:
        return self.once(instruction, lambda: self.emit(type, instruction))

    @contextmanager
    def _within(self, scopes: list[_Scope]) -> Iterator[None]:
        saved, self._scopes = self._scopes, scopes
        yield
        self._scopes = saved

    def at_entry(self) -> AbstractContextManager[None]:
        """What is written inside runs first in the function. It must not branch."""
        return self._within([_Scope(self._entry, {})])

    def allocate(self, type: str) -> Value:
        with self.at_entry():
            return self.emit(PTR, f"alloca {type}, align 64")

    def variable(self, initial: Value) -> Variable:
        variable = Variable(initial.type, self.allocate(str(initial.type)))
        variable.set(initial)
        return variable

    def value(self, x: Any, type: Type = I64) -> Value:
        """A number, an `Index` or a value as a value of `type`."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Index):
            if x.terms:
                scalar = self._index(x).convert("trunc", type.element)
                return scalar.splat(type.lanes) if type.lanes else scalar
            x = x.constant
        text = _literal(x, type)
        return Value(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def vector(self, element: str, lanes: Sequence[Any]) -> Value:
        spell = (
            _vector_literal.__wrapped__ if element in _FLOAT_BITS else _vector_literal
        )  # -0.0 would be taken for 0.0
        return Value(self, Type(element, len(lanes)), spell(element, tuple(lanes)))

    def _index(self, index: Index) -> Value:
        """Each partial sum is computed in the outermost scope that has its terms."""
        total = None
        for atom, factor in index.terms:
            with self._within(self._scopes[: atom.depth]):
                term = self._atom(atom)
                term = term if factor == 1 else self.pure(I64, f"mul {term}, {factor}")
                total = term if total is None else self.pure(I64, f"add {total}, {term.text}")
        assert total is not None
        return self.pure(I64, f"add {total}, {index.constant}") if index.constant else total

    def opaque(self, index: Index) -> Value:
        """`index` in a register, of which LLVM knows nothing. It is computed in the outermost scope that can."""
        with self._within(self._scopes[: index.terms[-1][0].depth]):
            return self.pure(I64, f'call i64 asm "", "=r,0"({self.value(index)}) memory(none) nounwind willreturn')

    def _atom(self, atom: Atom) -> Value:
        if not atom.operands:
            return Value(self, I64, atom.name)
        x, y = map(self.value, atom.operands)
        if atom.name in ("udiv", "urem"):
            return self.pure(I64, f"{atom.name} {x}, {y.text}")
        return self.pure(I64, self._call_text(f"llvm.{atom.name}.i64", I64, (x, y)))

    def index(self, value: Value) -> Index:
        """An i64 that is not negative, as an `Index`."""
        return Index(((Atom(len(self._scopes), value.text), 1),))

    def less(self, x: IndexLike, y: IndexLike) -> Value:
        return self.pure(I1, f"icmp slt {self.value(x)}, {self.value(y).text}")

    def _call_text(self, name: str, result: Type, arguments: Sequence[Value]) -> str:
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(str(a.type) for a in arguments)})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, callee: str | Value, result: Type, *arguments: Value) -> Value:
        if isinstance(callee, str):
            text = self._call_text(callee, result, arguments)
        else:
            text = f"call {result} {callee.text}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, text)
        self.do(text)
        return Value(self, VOID, "")

    def ret(self, value: Value | None = None) -> None:
        self.do("ret void" if value is None else f"ret {value}")
        self.do(f"{self._label()}:")

    def _label(self) -> str:
        return f"b{next(self._names)}"

    @contextmanager
    def _scope(self) -> Iterator[None]:
        scope = _Scope([], {})
        with self._within([*self._scopes, scope]):
            yield
        self._scopes[-1].lines.extend(scope.lines)

    @contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        """``if condition:``, where None stands for a condition known to hold."""
        if condition is None:
            yield
            return
        then, end = self._label(), self._label()
        with self._scope():
            self.do(f"br {condition}, label %{then}, label %{end}\n{then}:")
            yield
        self.do(f"br label %{end}\n{end}:")

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that only `ret` leaves."""
        body = self._label()
        with self._scope():
            self.do(f"br label %{body}\n{body}:")
            yield
        self.do(f"br label %{body}\n{self._label()}:")

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        """``while condition():``"""
        head = self._label()
        with self._scope():
            self.do(f"br label %{head}\n{head}:")
            with self.when(condition()):
                yield
                self.do(f"br label %{head}\n{self._label()}:")

    @contextmanager
    def loop(self, start: IndexLike, stop: IndexLike, step: int = 1) -> Iterator[Index]:
        """``for i in range(start, stop, step):``"""
        start, span = Index.of(start), Index.of(stop) - start
        if not span.terms and 0 < span.constant <= step:
            yield start
            return
        with self.when(None if not span.terms and span.constant > 0 else self.less(0, span)):
            count = self.value((span + (step - 1)) // step)
            before, body, latch, end = (self._label() for _ in range(4))
            with self._scope():
                self.do(f"br label %{before}\n{before}:\nbr label %{body}\n{body}:")
                trip = self.emit(I64, f"phi i64 [0, %{before}], [%next.{body}, %{latch}]")
                yield start + self.index(trip) * step
            self.do(f"br label %{latch}\n{latch}:\n%next.{body} = add nuw nsw {trip}, 1")
            more = Value(self, I64, f"%next.{body}") != count
            self.do(f"br {more}, label %{body}, label %{end}\n{end}:")

    def text(self) -> str:
        last = "ret void" if self.result == VOID else "unreachable"
        head = f"define {self.result} @{self.name}({', '.join(map(str, self.arguments))}) #0 {{"
        return "\n".join([head, *self._entry, *self._scopes[0].lines, last, "}"])


def _literal(x: Any, type: Type) -> str:
    if type.is_float:
        with np.errstate(over="ignore"):
            return f"0x{struct.unpack('<Q', struct.pack('<d', np.float32(x)))[0]:016X}"
    if type == PTR:
        return "null"
    half = 1 << type.element_bits - 1
    return str((int(x) + half) % (2 * half) - half)


@functools.lru_cache(maxsize=1024)
def _vector_literal(element: str, lanes: tuple[Any, ...]) -> str:
    scalar = Type(element)
    return "<" + ", ".join(f"{element} {_literal(x, scalar)}" for x in lanes) + ">"


class Module:
    """Its code may use the instructions of these `features`, by LLVM's names, on registers of so many `lanes`."""

    def __init__(self, features: Sequence[str] = (), lanes: int = 0) -> None:
        self.features, self.lanes = features, lanes
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self.globals: list[str] = []

    def function(self, name: str, result: Type, *parameters: Type) -> Function:
        self.functions.append(Function(self, name, result, parameters))
        return self.functions[-1]

    def __str__(self) -> str:
        defined = {f.name for f in self.functions}
        declared = (text for name, text in self.declarations.items() if name not in defined)
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*self.globals, *declared, *(f.text() for f in self.functions), attributes])
