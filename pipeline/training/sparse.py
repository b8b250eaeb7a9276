"""Sparse matrices in compressed rows."""

import warnings

import torch
from torch import Tensor

warnings.filterwarnings("ignore", message="Sparse CSR tensor support is in beta")


def csr(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    """Each row's `columns` must ascend without repeats. That is checked if torch's checks are on, as in the tests."""
    checked = torch.sparse.check_sparse_tensor_invariants.is_enabled()
    shape = (len(offsets) - 1, width)
    return torch.sparse_csr_tensor(offsets, columns, values, shape, device=values.device, check_invariants=checked)
