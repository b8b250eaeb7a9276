"""The product of queries with every item's vector, by the library that is faster on this processor."""

from functools import cache

import torch
from torch import Tensor

# oneDNN compiles a kernel for each new shape, which takes about a millisecond.
_FEWEST_MULTIPLICATIONS = 2**26
# With fewer queries or factors, the time goes to memory and wider instructions gain nothing.
_SHORTEST_SIDE = 20


def with_every_item(queries: Tensor, items: Tensor) -> Tensor:
    """`queries @ items.T`, for queries (Q, d) or (Q, K, d) and items (I, d)."""
    if _mkl_is_slow_here() and _suits_onednn(queries, items):
        return torch.ops.mkldnn._linear_pointwise(queries.contiguous(), items.contiguous(), None, "none", [], "")
    return queries @ items.T


@cache
def _mkl_is_slow_here() -> bool:
    """Torch multiplies with MKL, which is the faster on Intel but takes over twice oneDNN's time on AMD with AVX-512.

    Only AMD has SSE4a, which shows even where a virtual machine hides the processor's name.
    """
    features = torch.cpu.get_capabilities()
    amd_with_avx512 = bool(features.get("sse4a") and features.get("avx512_f"))
    return amd_with_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _suits_onednn(queries: Tensor, items: Tensor) -> bool:
    return (
        all(side.is_cpu and side.dtype == torch.float32 and not side.requires_grad for side in (queries, items))
        and min(queries.shape[:-1].numel(), queries.shape[-1]) >= _SHORTEST_SIDE
        and queries.numel() * len(items) >= _FEWEST_MULTIPLICATIONS
    )
