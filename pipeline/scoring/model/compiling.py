"""Compiling loops with numba, which is imported only when one of them first runs.

Each loop takes a fraction of a second to compile, as long as it keeps to plain indexing and makes no array of its own.
It is compiled again for each new layout of its arguments, so callers give it contiguous arrays of fixed types.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
from torch import Tensor

# numba's cache is made of pickles, which must not be written into a registered model's copy of this package.
_IS_INSTALLED = __name__.startswith("pipeline.")


def compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a loop that calls no other compiled one, and reads no constant of another file."""

    @cache
    def compile_loop() -> Callable[..., Any]:
        import numba

        try:
            return numba.njit(loop, cache=_IS_INSTALLED, nogil=True, error_model="numpy")
        except RuntimeError:
            # No folder can be written to, so each process compiles for itself.
            return numba.njit(loop, nogil=True, error_model="numpy")

    @wraps(loop)
    def run_loop(*arguments: Any) -> Any:
        return compile_loop()(*arguments)

    return run_loop


def to_array(values: Tensor) -> np.ndarray:
    """Return a tensor of any device as a contiguous array. It is not copied if it is one already."""
    return np.ascontiguousarray(values.cpu().numpy())
