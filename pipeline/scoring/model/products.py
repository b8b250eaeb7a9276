"""Multiplying large matrices on a CPU, where torch's usual library, MKL, is slow on AMD's processors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# A product with at least this many rows is made in blocks of columns.
_MANY_ROWS = 256
_COLUMNS_AT_ONCE = 512
# A product of this many cells repays the rounding of its inputs.
_MANY_CELLS = 2**21
# The side of the square matrices that test the precision of a product.
_TRIAL_SIZE = 256
# With more keys, the weights of attention take too much memory to be held whole.
_MAX_KEYS_AT_ONCE = 128


def times_transposed(rows: Tensor, columns: Tensor) -> Tensor:
    """Return `rows @ columns.T`.

    On AMD, MKL takes up to twice as long over one wide product as over its blocks of columns. So a large product on a
    CPU is made block by block, unless it needs gradients.
    """
    needs_gradients = rows.requires_grad or columns.requires_grad
    if not rows.is_cpu or rows.dim() != 2 or needs_gradients or len(rows) < _MANY_ROWS:
        return rows @ columns.T
    product = rows.new_empty(len(rows), len(columns))
    column_blocks = columns.split(_COLUMNS_AT_ONCE)
    product_blocks = product.split(_COLUMNS_AT_ONCE, dim=1)
    for column_block, product_block in zip(column_blocks, product_blocks, strict=True):
        torch.mm(rows, column_block.T, out=product_block)
    return product


def dot_product_attention(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor) -> Tensor:
    """Return scaled dot-product attention, in which every query must see at least one key.

    Under `use_fastest_products`, torch's own calls oneDNN for each small block, which takes up to eight times as long
    as two batched products.
    """
    uses_onednn = queries.is_cpu and torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    if not uses_onednn or keys.shape[-2] > _MAX_KEYS_AT_ONCE:
        return scaled_dot_product_attention(queries, keys, values, is_visible)
    logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    # Adding is several times as fast as `masked_fill`, and costs nothing in the backward pass.
    penalties = ~is_visible * torch.finfo(logits.dtype).min
    return (logits + penalties).softmax(-1) @ values


def is_faster_in_bfloat16(rows: Tensor, columns: Tensor) -> bool:
    """Return whether `rows @ columns.T` is large, and on a CPU that has instructions for bfloat16 products."""
    is_large = len(rows) * len(columns) >= _MANY_CELLS
    return is_large and rows.is_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def use_fastest_products() -> Iterator[None]:
    """Have torch multiply with oneDNN inside the block, on the processors where that is faster and just as exact.

    On AMD with AVX-512, MKL takes nearly three times as long as oneDNN. The only public way to make torch use oneDNN
    is to allow bfloat16 products. oneDNN really computes in bfloat16 only on processors with AMX, which AMD's lack,
    and a trial product checks that. The setting applies to the whole process, and is restored after the block.
    """
    matmul_settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if not _is_amd_with_avx512() or matmul_settings.fp32_precision == "bf16":
        yield
        return
    previous_precision = matmul_settings.fp32_precision
    try:
        matmul_settings.fp32_precision = "bf16"
        if not _products_keep_every_digit():
            matmul_settings.fp32_precision = previous_precision
        yield
    finally:
        matmul_settings.fp32_precision = previous_precision


def _is_amd_with_avx512() -> bool:
    capabilities = torch.cpu.get_capabilities()
    # Only AMD has SSE4a, which shows even where a virtual machine hides the processor's name.
    return bool(capabilities.get("sse4a") and capabilities.get("avx512_f"))


def _products_keep_every_digit() -> bool:
    """Return whether products keep float32's precision, by multiplying a number that bfloat16 would round to 1."""
    nearly_ones = torch.full((_TRIAL_SIZE, _TRIAL_SIZE), 1 + 2**-20, device="cpu")
    identity = torch.eye(_TRIAL_SIZE, device="cpu")
    return torch.equal(nearly_ones @ identity, nearly_ones)
