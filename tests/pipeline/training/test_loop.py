import pytest
import torch
from torch.testing import assert_close

from pipeline.config.errors import InputError
from pipeline.methods.registry import BUILT_IN
from pipeline.training import loop
from pipeline.training.batch import Batch, lookup
from pipeline.training.context import MAIN, FitContext
from pipeline.training.device import choose_device
from pipeline.training.optimiser import RowAdam
from tests.planted import asked, batch_of, checkerboard, fitted, model_of, settings_of

DATA, VIEW = checkerboard()
USERS = asked(DATA)


@pytest.mark.parametrize(("curve", "best"), [([0.1, 0.2, 0.5, 0.4, 0.5], 3), ([0.3, 0.1, 0.2, 0.4, 0.2, 0.2], 4)])
def test_stops_after_its_patience_and_keeps_the_best_epoch(curve, best):
    values = iter([*curve, 0.9])
    fit = BUILT_IN["mf"].fit(DATA, settings_of("mf", patience=2), FitContext(validator=lambda _: next(values)))
    assert (fit.curves["validation"], fit.chosen["epochs"]) == (curve, best)
    assert torch.equal(fit.readings[MAIN].score(USERS), fitted("mf", DATA, epochs=best).readings[MAIN].score(USERS))


@pytest.mark.parametrize("name", ["dice", "hcr", "cwmi"])
def test_an_interrupted_fit_resumes_from_its_checkpoint_to_the_same_result(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(loop.Pruned):
        fitted(name, DATA, VIEW, FitContext(checkpoints=tmp_path, prune=lambda epoch, _: epoch == 3), epochs=5)
    run = []
    resumed = fitted(name, DATA, VIEW, FitContext(checkpoints=tmp_path, prune=lambda e, _: run.append(e)), epochs=5)
    unbroken = fitted(name, DATA, VIEW, epochs=5)
    assert run[0] > 1
    assert resumed.curves == unbroken.curves
    assert torch.equal(resumed.readings[MAIN].score(USERS), unbroken.readings[MAIN].score(USERS))


def test_row_adam_as_on_a_gpu_makes_no_tensor_on_the_default_device():
    table = torch.nn.Parameter(torch.ones(9, 2))
    lookup(table, torch.tensor([0, 3, 3])).sum().backward()
    with torch.device("meta"):
        RowAdam([("table", table)], 0.1, never_wait=True).step()
    assert table[:, 0].tolist() == pytest.approx([0.9, 1, 1, 0.9, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("never_wait", [False, True])
@pytest.mark.parametrize(("theirs", "rows"), [(torch.optim.SparseAdam, 9), (torch.optim.Adam, 4)])
def test_row_adam_takes_the_steps_of_torchs_adam(theirs, rows, never_wait):
    tables = [torch.nn.Parameter(torch.linspace(-1, 1, rows * 2).view(rows, 2)) for _ in range(2)]
    reference = theirs([tables[1]], lr=0.1)
    optimisers = RowAdam([("table", tables[0])], 0.1, never_wait=never_wait), reference
    for batch in ([0, 3, 3, 1], [2, 2, 2, 0], [3, 1, 0, 0]):
        reference.zero_grad()
        for table, optimiser in zip(tables, optimisers, strict=True):
            (lookup(table, torch.tensor(batch)) - 2).square().sum().backward()
            optimiser.step()
    assert_close(*tables)


@pytest.mark.parametrize("name", ["mf", "dice", "vbpr", "deepstyle", "amr", "causalrec"])
def test_a_step_has_gradients_for_only_the_users_in_its_batch(name):
    model = model_of(name, DATA)
    model.loss(batch_of(model, 5)).backward()
    gradients = [table.grad for table in model.parameters() if len(table) == DATA.users]
    assert gradients
    assert all(gradient.is_sparse and gradient._nnz() == 5 for gradient in gradients)


def test_the_batchs_own_products_have_the_right_gradients():
    batch = Batch(torch.arange(3), torch.arange(3), torch.tensor([[0, 1, 1], [3, 0, 1], [1, 3, 0]]), 5)
    users, items = (torch.randn(rows, 2, dtype=torch.float64, requires_grad=True) for rows in (3, 5))
    assert torch.autograd.gradcheck(batch.dot, (users, items))
    users, items = (table.detach().float().requires_grad_() for table in (users, items))
    naive = (users.square().sum() + (items[batch.items].square().sum(2) * torch.tensor([1, 0.5, 0.5])).sum()) / 6
    assert_close(*(torch.autograd.grad(total, (users, items)) for total in (batch.penalty(users, items), naive)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_absent_cuda_is_a_clear_error():
    assert choose_device("auto") == "cpu"
    with pytest.raises(InputError, match="no CUDA device"):
        choose_device("cuda")


def test_a_damaged_checkpoint_is_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(loop.Pruned):
        fitted("mf", DATA, VIEW, FitContext(checkpoints=tmp_path, prune=lambda epoch, _: epoch == 3), epochs=5)
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    resumed = fitted("mf", DATA, VIEW, FitContext(checkpoints=tmp_path), epochs=5)
    assert resumed.curves == fitted("mf", DATA, VIEW, epochs=5).curves
