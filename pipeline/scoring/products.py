"""Multiplying matrices with the library that is faster on this processor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fastest_products() -> Iterator[None]:
    """Torch multiplies with MKL, which on AMD with AVX-512 takes nearly three times as long as oneDNN.

    The public way to oneDNN is to allow it bfloat16. It takes that up only where there is AMX, which AMD lacks.
    """
    features, setting = torch.cpu.get_capabilities(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    # Only AMD has SSE4a, which shows even where a virtual machine hides the processor's name.
    if not (features.get("sse4a") and features.get("avx512_f")) or (before := setting.fp32_precision) == "bf16":
        yield
        return
    try:
        setting.fp32_precision = "bf16"
        if not _keeps_every_digit():
            setting.fp32_precision = before
        yield
    finally:
        setting.fp32_precision = before


def _keeps_every_digit() -> bool:
    fine = torch.full((256, 256), 1 + 2**-20, device="cpu")
    return torch.equal(fine @ torch.eye(256, device="cpu"), fine)
