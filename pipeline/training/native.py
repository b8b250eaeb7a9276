"""Compiling loops for a CPU, and running them on torch's number of threads.

numba takes seconds to compile each use of NumPy's sorts, masks or assignments to slices, and a new installation waits
for that. So compiled code keeps to plain loops, and leaves the rest to its caller.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")
Floats = NDArray[np.float32]
Numbers = NDArray[np.int64]

_CACHE_LINE = 64
# Sums may be reordered into vector lanes, but NaN keeps its meaning, so that a fit that diverges still shows it.
_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract", "arcp"}, "error_model": "numpy"}
# Less work than this many multiplications is not worth waking a thread for.
_WORTH_A_THREAD = 500_000
_SHARES_PER_THREAD = 4


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # numba's cache notices changes to the function's own file alone, and names its files after the function.
    built_from = repr([*_sources(globals()), *_sources(function.__globals__)])
    function.__qualname__ += f"_{hashlib.sha256(built_from.encode()).hexdigest()[:12]}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        # No folder can be written to, so each process compiles for itself.
        return numba.njit(**_OPTIONS)(function)


def _sources(module: dict[str, Any]) -> Iterator[object]:
    """All that numba builds into a module's loops: its code, its constants, and the same of the parts it imports."""
    yield Path(module["__file__"]).read_bytes() if Path(module["__file__"]).is_file() else None
    for name, value in module.items():
        if is_jitted(value) and value.py_func.__globals__ is not module:
            yield from _sources(value.py_func.__globals__)
        elif all(isinstance(each, int | float | np.number) for each in (value if type(value) is tuple else [value])):
            yield name, value


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a compiled loop. It allocates nothing, so it need not count references to its arrays."""
    return numba.njit(forceinline=True, _nrt=False, **_OPTIONS)(function)


@intrinsic
def _prefetch(_context: Any, _address: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every level of the cache, as data.
        builder.call(call, [builder.inttoptr(arguments[0], cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))])

    return numba.void(numba.intp), emit


@inlined
def prefetch(table: Floats, row: int) -> None:
    """Start to fetch a row that is needed soon. Otherwise most of a step is spent waiting for memory."""
    start = np.intp(table.ctypes.data) + row * table.strides[0]
    for offset in range(0, table.strides[0], _CACHE_LINE):
        _prefetch(start + offset)


def arrays(*values: object) -> list[Any]:
    """Tensors as the NumPy arrays that share their memory, and other values as they are."""
    return [
        each.detach().numpy() if isinstance(each, Tensor) else tuple(arrays(*each)) if isinstance(each, tuple) else each
        for each in values
    ]


def in_parallel(kernel: Callable[..., None], count: int, cost: int, *arguments: object) -> None:
    """Call `kernel(start, end, *arguments)` on ranges that cover `count` rows, which cost this much in all.

    Each row has one writer, so the result does not depend on the number of threads.
    """
    given, threads = arrays(*arguments), min(torch.get_num_threads(), cost // _WORTH_A_THREAD)
    if threads < 2:
        kernel(0, count, *given)
        return
    shares = threads * _SHARES_PER_THREAD
    waiting = iter(range(shares))

    def work() -> None:
        for share in waiting:
            kernel(count * share // shares, count * (share + 1) // shares, *given)

    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    work()
    for helper in helpers:
        helper.result()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made on another thread while the one before it is used."""
    with ThreadPoolExecutor(1) as maker:
        coming = maker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = maker.submit(next, items, None)
            yield item


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since no thread survives a fork. numba's own can abort if two fits use it at once."""
    return ThreadPoolExecutor(os.cpu_count(), "recause-kernel")
