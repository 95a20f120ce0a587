"""Scalars, vectors and pointers of the function that is being traced."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NewType, TypeAlias

from llvmlite import ir

from topkern._core.processor import VectorUnit

Kind = Literal["f64", "f32", "f16", "b16", "i64", "i32", "i16", "i8", "i1"]


class _BrainFloat(ir.Type):
    """LLVM's BF16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_TYPES: dict[Kind, Any] = {
    "f64": ir.DoubleType(), "f32": ir.FloatType(), "f16": ir.HalfType(), "i64": ir.IntType(64), "i32": ir.IntType(32),
    "i16": ir.IntType(16), "i8": ir.IntType(8), "i1": ir.IntType(1), "b16": _BrainFloat(),
}  # fmt: skip
_KINDS = {str(element): kind for kind, element in _TYPES.items()}
ADDRESS = ir.PointerType()


class _Trace:
    """The compiler fills this in, under its lock."""

    builder: Any
    unit: VectorUnit
    tickets: "Pointer"  # the counter from which `claim` draws
    drawn: Any  # a Var: how many tickets earlier `claim` loops took


trace = _Trace()


def unit() -> VectorUnit:
    return trace.unit


def prefetches_twice() -> bool:
    """AMD's cores drop one that finds their queue of misses full. Asking twice pays only on those with AVX-512."""
    return unit().is_zen and unit().lanes == 16


@functools.cache
def bits(kind: Kind) -> int:
    return int(kind[1:])


@functools.cache
def type_of(kind: Kind, lanes: int = 0) -> Any:
    return ir.VectorType(_TYPES[kind], lanes) if lanes else _TYPES[kind]


def const(x: float | Sequence[float], kind: Kind, lanes: int = 0) -> "Value":
    """Integers wrap, so a mask may be written unsigned."""
    values = tuple(x) if isinstance(x, Sequence) else (x,) * lanes or x
    return _constant(values, kind, repr(values) if kind[0] == "f" else "")


@functools.lru_cache(maxsize=4096)
def _constant(x: float | tuple[float, ...], kind: Kind, spelling: str) -> "Value":
    """Making and printing the same few again took much of a trace's time. `spelling` tells -0.0 from 0.0."""
    if isinstance(x, tuple):
        return Value(ir.Constant(type_of(kind, len(x)), [const(one, kind).node for one in x]))
    if kind[0] == "f":
        return Value(ir.Constant(_TYPES[kind], float(x)))
    if x != int(x):
        raise TypeError(f"{x} is no {kind}")
    half = 1 << bits(kind) - 1
    return Value(ir.Constant(_TYPES[kind], (int(x) + half) % (2 * half) - half))


def alike(*operands: "Operand") -> list["Value"]:
    """Numbers take the values' kind, integers the widest, and scalars are spread over the lanes."""
    values = [x for x in operands if isinstance(x, Value)]
    kind: Kind = "f32" if any(isinstance(x, float) for x in operands) else "i64"
    kind = max((x.kind for x in values), key=bits, default=kind)
    if any(x.kind != kind and "f" in x.kind + kind for x in values):
        raise TypeError(f"cannot combine {' and '.join(x.kind for x in values)}; convert with `to`")
    lanes = max((x.lanes for x in values), default=0)
    return [x.to(kind).splat(lanes) if isinstance(x, Value) else const(x, kind, lanes) for x in operands]


def _binary(integer: str, real: str = "", reflected: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def apply(a: "Value", other: "Operand") -> "Value":
        a, b = alike(other, a) if reflected else alike(a, other)
        if not (name := real if a.is_float else integer):
            raise TypeError(f"{integer or real} does not take {a.kind}")
        return Value(getattr(trace.builder, name)(a.node, b.node))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(a: "Value", other: Any) -> "Value":
        a, b = alike(a, other)
        name = "icmp_signed" if not a.is_float else "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        return Value(getattr(trace.builder, name)(symbol, a.node, b.node))

    return apply


class Value:
    """A scalar, whose `lanes` is 0, or a vector. Integers are signed, but `//` and `%` take no negative ones."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.lanes: int = getattr(node.type, "count", 0)
        self.kind: Kind = _KINDS[str(node.type.element if self.lanes else node.type)]

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__, __mod__ = _binary("udiv"), _binary("udiv", reflected=True), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__, shift_in_zeros = _binary("shl"), _binary("ashr"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(trace.builder.fneg(self.node)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known while tracing; use `when`, `where`, `&` and `|`")

    @property
    def is_float(self) -> bool:
        return self.kind[0] == "f"

    def to(self, kind: Kind, unsigned: bool = False) -> "Value":
        """The same number as another kind. Floats are cut toward zero to integers, and must fit."""
        if kind == self.kind:
            return self
        wider = bits(kind) > bits(self.kind)
        if self.is_float:
            name = "fptosi" if kind[0] == "i" else "fpext" if wider else "fptrunc"
        elif kind[0] == "f":
            name = "uitofp" if unsigned or self.kind == "i1" else "sitofp"
        else:
            name = "trunc" if not wider else "zext" if unsigned or self.kind == "i1" else "sext"
        return Value(getattr(trace.builder, name)(self.node, type_of(kind, self.lanes)))

    def view(self, kind: Kind) -> "Value":
        """The same bits as another kind, in as many lanes as they fill."""
        lanes = max(self.lanes, 1) * bits(self.kind) // bits(kind)
        return Value(trace.builder.bitcast(self.node, type_of(kind, lanes if lanes > 1 else 0)))

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if self.lanes:
            raise TypeError(f"cannot combine vectors of {self.lanes} and {lanes} lanes")
        nothing = ir.Constant(type_of(self.kind, 1), ir.Undefined)
        return Value(trace.builder.insert_element(nothing, self.node, const(0, "i32").node)).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """These lanes of this vector followed by `other`."""
        second = self if other is None else other
        return Value(trace.builder.shuffle_vector(self.node, second.node, const(list(lanes), "i32").node))

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def join(self, other: "Value") -> "Value":
        return self.shuffle(range(2 * self.lanes), other)

    def lane(self, index: "Operand") -> "Value":
        return Value(trace.builder.extract_element(self.node, alike(index)[0].node))


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int
Int = NewType("Int", Value)
Float = NewType("Float", Value)


def call(name: str, result: Any, *nodes: Any) -> Any:
    """Call an intrinsic or an outside function, declaring it if need be."""
    module = trace.builder.module
    signature = ir.FunctionType(result, [node.type for node in nodes])
    return trace.builder.call(module.globals.get(name) or ir.Function(module, signature, name), nodes)


class Pointer:
    """An address of elements of one kind. Offsets are in elements and 64 bits wide. No alignment is assumed."""

    def __init__(self, node: Any, kind: Kind) -> None:
        self.node, self.kind = node, kind

    @staticmethod
    def at(address: Value, kind: Kind) -> "Pointer":
        return Pointer(trace.builder.inttoptr(address.node, ADDRESS), kind)

    @property
    def address(self) -> Value:
        return Value(trace.builder.ptrtoint(self.node, type_of("i64")))

    def __add__(self, offset: Index) -> "Pointer":
        steps = alike(offset)[0].to("i64")
        return type(self)(trace.builder.gep(self.node, [steps.node], source_etype=type_of(self.kind)), self.kind)

    def view(self, kind: Kind) -> "Pointer":
        return Pointer(self.node, kind)

    def load(self, lanes: int = 0) -> Value:
        return Value(trace.builder.load(self.node, typ=type_of(self.kind, lanes), align=1))

    def store(self, x: Operand) -> None:
        value = x if isinstance(x, Value) else const(x, self.kind)
        if value.kind != self.kind:
            raise TypeError(f"cannot store {value.kind} as {self.kind}; convert with `to` or `view`")
        trace.builder.store(value.node, self.node, align=1)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, x: Operand) -> None:
        (self + offset).store(x)

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in the cache of that level. Any address is safe."""
        call("llvm.prefetch.p0", ir.VoidType(), self.node, *(const(x, "i32").node for x in (0, 4 - level, 1)))

    def prefetch_stream(self) -> None:
        """For a line among many that are read soon. AMD's cores drop a burst of requests sooner for L2 than for L1."""
        self.prefetch(1 if unit().is_zen else 2)
