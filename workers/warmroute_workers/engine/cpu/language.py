"""A small language for kernels: Python that, when it runs, writes LLVM's code.

Python's own loops and conditions are therefore unrolled, and only `Code.loop` is a loop in the kernel. A `Value` is
an integer, a float32 or a vector of either. Beside a vector, a single number stands for itself in every lane. LLVM
splits vectors into whatever registers the machine has.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from llvmlite import ir

LANES = 16
Operand: TypeAlias = "Value | float"

_FLOAT, _INT16, _INT32, _INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {torch.float32: _FLOAT, torch.bfloat16: _INT16, torch.int32: _INT32, torch.int64: _INT64}

# 2 ** x for x within a half of zero, to float32's precision. The highest power comes first.
_POWER_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(7, -1, -1)]
_ROUNDER = 1.5 * 2**23
"""Added to a float32, this leaves the nearest integer in the lowest bits."""


def _operator(for_integers: str, for_floats: str = "", *comparison: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        instruction = getattr(left.builder, for_floats if left.element == _FLOAT else for_integers)
        return Value(left.builder, instruction(*comparison, *left.aligned(right)))

    return apply


class Value:
    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element = getattr(raw.type, "element", raw.type)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __and__ = _operator("and_")
    __lt__ = _operator("icmp_signed", "fcmp_ordered", "<")

    def aligned(self, *others: Operand) -> list[Any]:
        """This and `others` for LLVM, all with as many lanes."""
        values = [v if isinstance(v, Value) else Value(self.builder, self.element(v)) for v in (self, *others)]
        return [value.spread(max(value.lanes for value in values)).raw for value in values]

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        alone = self.builder.insert_element(ir.VectorType(self.element, 1)(ir.Undefined), self.raw, _INT32(0))
        return Value(self.builder, alone).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], behind: "Value | None" = None) -> "Value":
        order = ir.VectorType(_INT32, len(lanes))(list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, (behind or self).raw, order))

    def plus_product(self, left: "Value", right: Operand) -> "Value":
        return self._intrinsic("fmuladd", left.aligned(right, self))

    def plus_pair_products(self, left: "Value", right: "Value") -> "Value":
        """Each of their int32 lanes holds two bfloat16s. Only for x86 with AVX-512 bfloat16."""
        # llvmlite has no bfloat16 type, but LLVM takes this instruction with integers too.
        name, operands = "llvm.x86.avx512bf16.dpbf16ps.512", [self.raw, *left.aligned(right)]
        return Value(self.builder, _call(self.builder, name, self.raw.type, operands))

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return Value(self.builder, self.builder.select(condition.raw, *self.aligned(otherwise)))

    def at_most(self, limit: Operand) -> "Value":
        return self.where(self < limit, limit)

    def at_least(self, limit: "Value") -> "Value":
        return self.where(limit < self, limit)

    def across(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined, in every lane."""
        result = self
        for bit in range(self.lanes.bit_length() - 1):
            result = combine(result, result.shuffle([lane ^ (1 << bit) for lane in range(self.lanes)]))
        return result

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt", [self.raw])

    def exp2(self) -> "Value":
        """Two to this power. Zero below -125, and no larger than at 127."""
        power = self.filled(127).where(self.filled(127) < self, self)
        rounded = power + _ROUNDER
        fraction, series = power - (rounded - _ROUNDER), self.filled(_POWER_SERIES[0])
        for coefficient in _POWER_SERIES[1:]:
            series = self.filled(coefficient).plus_product(series, fraction)
        return self.filled(0).where(self < -125, series * ((rounded.as_bits() + 127) << 23).as_float())

    def filled(self, number: float) -> "Value":
        return Value(self.builder, self.aligned(number)[1])

    def to_int32(self) -> "Value":
        return self.cast("trunc", _INT32)

    def as_bits(self) -> "Value":
        return self.cast("bitcast", _INT32)

    def as_float(self) -> "Value":
        return self.cast("bitcast", _FLOAT)

    def cast(self, instruction: str, element: Any) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(self.raw, _vector(element, self.lanes)))

    def _intrinsic(self, name: str, operands: list[Any]) -> "Value":
        kind = operands[0].type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return Value(self.builder, _call(self.builder, f"llvm.{name}.{suffix}", kind, operands))


class Array:
    """Memory, with indices that count elements. Bfloat16 is read as float32, and rounded when written."""

    def __init__(self, builder: Any, pointer: Any, dtype: torch.dtype) -> None:
        self._builder, self._pointer, self._dtype, self._element = builder, pointer, dtype, _STORED[dtype]

    def __add__(self, index: Operand) -> "Array":
        offset = index.raw if isinstance(index, Value) else _INT64(index)
        return Array(self._builder, self._builder.gep(self._pointer, [offset], source_etype=self._element), self._dtype)

    def view(self, dtype: torch.dtype) -> "Array":
        return Array(self._builder, self._pointer, dtype)

    def load(self, index: Operand, lanes: int = 1) -> Value:
        kind, pointer = _vector(self._element, lanes), (self + index)._pointer
        value = Value(self._builder, self._builder.load(pointer, align=self._dtype.itemsize, typ=kind))
        return (value.cast("zext", _INT32) << 16).as_float() if self._dtype is torch.bfloat16 else value

    def store(self, index: Operand, value: Value) -> None:
        if self._dtype is torch.bfloat16:
            bits = value.as_bits()
            nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            value = nearest_even.where(bits & 0x7FFFFFFF < 0x7F800001, 0x7FC0).cast("trunc", _INT16)
        self._builder.store(value.raw, (self + index)._pointer, align=self._dtype.itemsize)

    def prefetch(self, index: Operand) -> None:
        """The index may lie outside the array."""
        data_to_read_into_l2 = [_INT32(0), _INT32(2), _INT32(1)]
        _call(self._builder, "llvm.prefetch.p0", ir.VoidType(), [(self + index)._pointer, *data_to_read_into_l2])


class Variable:
    """A value that changes from one turn of a loop to the next."""

    def __init__(self, builder: Any, first: Value) -> None:
        self._builder, self._kind = builder, first.raw.type
        self._cell = _on_stack(builder, self._kind, 1)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._cell, typ=self._kind))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._cell)


class Code:
    """The function being written."""

    def __init__(self, builder: Any, arguments: Array) -> None:
        self._builder, self._arguments, self._taken = builder, arguments, 0

    def integers(self, count: int) -> list[Value]:
        """The next arguments."""
        first, self._taken = self._taken, self._taken + count
        with self._builder.goto_entry_block():
            return [self._arguments.load(number) for number in range(first, self._taken)]

    def arrays(self, dtype: torch.dtype, count: int) -> list[Array]:
        """The next arguments, which are addresses."""
        pointers = [self._builder.inttoptr(address.raw, ir.PointerType()) for address in self.integers(count)]
        return [Array(self._builder, pointer, dtype) for pointer in pointers]

    def number(self, number: float) -> Value:
        return Value(self._builder, _FLOAT(number))

    def lane_numbers(self) -> Value:
        return Value(self._builder, ir.VectorType(_INT64, LANES)(list(range(LANES))))

    def scratch(self, count: int, dtype: torch.dtype = torch.float32) -> Array:
        return Array(self._builder, _on_stack(self._builder, _STORED[dtype], count), dtype)

    def variable(self, first: Value) -> Variable:
        return Variable(self._builder, first)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        builder = self._builder
        counter = self.variable(start if isinstance(start, Value) else Value(builder, _INT64(start)))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = counter.value
        builder.cbranch((index < stop).raw, body, after)
        builder.position_at_end(body)
        yield index
        counter.value = index + step
        builder.branch(test)
        builder.position_at_end(after)


def _vector(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _on_stack(builder: Any, kind: Any, count: int) -> Any:
    with builder.goto_entry_block():
        cell = builder.alloca(kind, count)
    cell.type, cell.align = ir.PointerType(), 64
    return cell


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), operands)
