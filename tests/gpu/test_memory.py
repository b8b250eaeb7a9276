"""What only a real card can show."""

import pytest
import torch

from pipeline.methods import ease
from pipeline.training.sparse import csr

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def test_eases_gram_matrix_needs_no_memory_for_each_pair_of_a_users_clicks():
    """These five million clicks make five billion pairs, which would take 20 GB at a float each."""
    users, items = 5000, 1000
    with torch.device("cuda"):
        x = csr(torch.arange(users + 1) * items, torch.arange(items).repeat(users), torch.ones(users * items), items)
    torch.cuda.reset_peak_memory_stats()
    assert (ease._gram(x) == users).all()
    assert torch.cuda.max_memory_allocated() < 2e9
