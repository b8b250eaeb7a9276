"""A batch's gradients, and the optimiser that applies them."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from pipeline.methods.backbones.unit_length import to_unit_length
from pipeline.training import Batch, lookup
from pipeline.training.optimiser import RowAdam
from tests.planted import batch_of, checkerboard, model_of

DATA, _ = checkerboard()


@pytest.fixture
def small_batch():
    """Three examples over five items, some of which repeat and some of which are unused."""
    items = torch.tensor([[0, 1, 1], [3, 0, 1], [1, 3, 0]])
    return Batch(examples=torch.arange(3), users=torch.arange(3), items=items, item_count=5)


def test_a_batchs_dot_has_the_right_gradients(small_batch):
    users = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    items = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(small_batch.dot, (users, items))


# A catalogue of 5 items is read whole, and one of 50 by the batch's rows.
@pytest.mark.parametrize("item_count", [5, 50])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_batchs_dot_multiplies_each_user_with_their_own_items(small_batch, item_count, is_compiled, monkeypatch):
    monkeypatch.setattr("pipeline.training.batch.can_compile", lambda _device: is_compiled)
    batch = Batch(small_batch.examples, small_batch.users, small_batch.items, item_count)
    users = torch.randn(3, 19)
    table = torch.randn(item_count, 19)
    by_definition = torch.einsum("ed,ecd->ec", users, table[batch.items])
    assert_close(batch.dot(users, batch.item_rows(table)), by_definition)


def test_scaling_to_unit_length_gives_the_values_and_gradients_of_torchs_normalize():
    rows = torch.randn(4, 3, dtype=torch.float64)
    rows[0] = 0
    rows.requires_grad_()
    upstream = torch.randn_like(rows)
    assert_close(to_unit_length(rows), normalize(rows))
    gradient = torch.autograd.grad(to_unit_length(rows), rows, upstream)
    assert_close(gradient, torch.autograd.grad(normalize(rows), rows, upstream))


def test_a_batchs_penalty_has_the_right_gradients(small_batch):
    users = torch.randn(3, 2, requires_grad=True)
    items = torch.randn(5, 2, requires_grad=True)
    # Each of the two negatives is in half of its example's triples.
    item_squares = items[small_batch.items].square().sum(2) * torch.tensor([1, 0.5, 0.5])
    by_definition = (users.square().sum() + item_squares.sum()) / 6

    gradients = torch.autograd.grad(small_batch.penalty(users, items), (users, items))
    assert_close(gradients, torch.autograd.grad(by_definition, (users, items)))


@pytest.mark.parametrize("name", ["mf", "dice", "vbpr", "deepstyle", "amr", "causalrec"])
def test_a_step_has_gradients_for_only_the_users_in_its_batch(name):
    model = model_of(name, DATA)
    model.loss(batch_of(model, 5)).backward()

    user_tables = [table for table in model.parameters() if len(table) == DATA.users]
    assert user_tables
    for table in user_tables:
        assert table.grad.is_sparse
        assert table.grad._nnz() == 5


def test_row_adam_as_on_a_gpu_makes_no_tensor_on_the_default_device():
    table = torch.nn.Parameter(torch.ones(9, 2))
    lookup(table, torch.tensor([0, 3, 3])).sum().backward()
    with torch.device("meta"):
        RowAdam([("table", table)], 0.1, never_wait=True).step()
    assert table[:, 0].tolist() == pytest.approx([0.9, 1, 1, 0.9, 1, 1, 1, 1, 1])


def take_step(table, optimiser, rows):
    loss = (lookup(table, torch.tensor(rows)) - 2).square().sum()
    loss.backward()
    optimiser.step()


# A table of 9 rows is larger than a batch, and so gets sparse gradients. One of 4 gets dense ones.
@pytest.mark.parametrize("never_wait", [False, True])
@pytest.mark.parametrize(("torch_adam", "row_count"), [(torch.optim.SparseAdam, 9), (torch.optim.Adam, 4)])
def test_row_adam_takes_the_steps_of_torchs_adam(torch_adam, row_count, never_wait):
    start = torch.linspace(-1, 1, row_count * 2).view(row_count, 2)
    table = torch.nn.Parameter(start.clone())
    optimiser = RowAdam([("table", table)], 0.1, never_wait=never_wait)
    reference_table = torch.nn.Parameter(start.clone())
    reference_optimiser = torch_adam([reference_table], lr=0.1)

    for rows in ([0, 3, 3, 1], [2, 2, 2, 0], [3, 1, 0, 0]):
        take_step(table, optimiser, rows)
        reference_optimiser.zero_grad()
        take_step(reference_table, reference_optimiser, rows)
    assert_close(table, reference_table)
