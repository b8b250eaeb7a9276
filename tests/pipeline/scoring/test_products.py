import pytest
import torch
from torch.profiler import profile

from pipeline.scoring import products
from pipeline.scoring.products import with_every_item

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(products, "_mkl_is_slow_here", lambda: True)


def drawn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("queries", "items", "by_onednn"),
    [
        pytest.param(drawn(300, 64), drawn(5003, 64), True, id="a chunk of users"),
        pytest.param(drawn(100, 3, 64), drawn(5003, 64), True, id="several interests each"),
        pytest.param(drawn(300, 128)[:, 64:], drawn(5003, 128)[:, :64], True, id="one part of each vector"),
        pytest.param(drawn(1, 64), drawn(5003, 64), False, id="one request"),
        pytest.param(drawn(0, 64), drawn(5003, 64), False, id="no users"),
        pytest.param(drawn(300, 64).double(), drawn(5003, 64).double(), False, id="doubles"),
        pytest.param(drawn(300, 64), drawn(5003, 64).requires_grad_(), False, id="with gradients"),
    ],
)
def test_either_library_gives_the_dot_products(queries, items, by_onednn):
    with profile() as calls:
        scores = with_every_item(queries, items)

    torch.testing.assert_close(scores.double(), queries.double() @ items.double().T, atol=1e-4, rtol=0)
    assert scores.is_contiguous()
    assert any("linear_pointwise" in call.name for call in calls.events()) == by_onednn


def test_items_with_the_same_vector_tie_exactly_wherever_they_lie():
    scores = with_every_item(drawn(300, 64), drawn(1, 64).expand(5003, -1))

    assert (scores == scores[:, :1]).all()
