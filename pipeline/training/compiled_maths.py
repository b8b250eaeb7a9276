"""Arithmetic for compiled loops, in forms that fill a processor's vector lanes.

LLVM cannot know how wide a table is, nor that two rows are apart, and on a row of 64 its checks for both cost more
than the sums. So rows are taken 64 values at a time as one vector, which it fits to any processor.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.training.native import Floats, inlined

_RUN = 64
_VECTOR = ir.VectorType(ir.FloatType(), _RUN)
_FLAGS = ("reassoc", "contract")


def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=4)


@intrinsic
def _dot_of_runs(_context: Any, _x: Any, _y: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, addresses: Any) -> Any:
        products = builder.fmul(*(_load(builder, each) for each in addresses), flags=_FLAGS)
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        add_up = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{_RUN}f32")
        return builder.call(add_up, [ir.FloatType()(-0.0), products], fastmath=_FLAGS)

    return numba.float32(numba.intp, numba.intp), emit


@intrinsic
def _add_run(_context: Any, _total: Any, _weight: Any, _source: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        total, weight, source = arguments
        one = builder.insert_element(_VECTOR(ir.Undefined), weight, cgutils.int32_t(0))
        weights = builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, _RUN)(None))
        terms = builder.fmul(weights, _load(builder, source), flags=_FLAGS)
        sums = builder.fadd(_load(builder, total), terms, flags=_FLAGS)
        builder.store(sums, builder.inttoptr(total, _VECTOR.as_pointer()), align=4)

    return numba.void(numba.intp, numba.float32, numba.intp), emit


@inlined
def _address(table: Floats, row: int, column: int) -> int:
    return int(np.intp(table.ctypes.data) + 4 * (row * table.shape[1] + column))


@inlined
def dot(x: Floats, row: int, y: Floats, other: int) -> np.float32:
    """The product of a row of `x` and one of `y`. Like every table here, both are contiguous."""
    total, at = np.float32(0), 0
    while at + _RUN <= x.shape[1]:
        total += _dot_of_runs(_address(x, row, at), _address(y, other, at))
        at += _RUN
    for rest in range(at, x.shape[1]):
        total += x[row, rest] * y[other, rest]
    return total


@inlined
def add(total: Floats, row: int, weight: np.float32, table: Floats, other: int) -> None:
    """Add a weighted row of `table` to a row of `total`."""
    at = 0
    while at + _RUN <= total.shape[1]:
        _add_run(_address(total, row, at), weight, _address(table, other, at))
        at += _RUN
    for rest in range(at, total.shape[1]):
        total[row, rest] += weight * table[other, rest]


@inlined
def softplus(x: np.float32) -> tuple[np.float32, np.float32]:
    """log(1 + eˣ) and its slope σ(x), from series, since a call to `exp` or `log` takes one value at a time."""
    f, size = np.float32, abs(x)
    # e^|x| is (e^t)^32. Past 32, what is left to add is under 1e-13.
    t = min(size, f(32)) * f(1 / 32)
    grown = f(1) + t * (f(1) + t * (f(1 / 2) + t * (f(1 / 6) + t * (f(1 / 24) + t * (f(1 / 120) + t * f(1 / 720))))))
    for _ in range(5):
        grown *= grown
    # log(1 + e^−|x|) is 2·artanh(s).
    s = f(1) / (f(1) + f(2) * grown)
    q = s * s
    rest = s * (f(2) + q * (f(2 / 3) + q * (f(2 / 5) + q * (f(2 / 7) + q * (f(2 / 9) + q * f(2 / 11))))))
    return (x + size) * f(0.5) + rest, (grown if x > 0 else f(1)) / (f(1) + grown)
