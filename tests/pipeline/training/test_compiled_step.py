"""The compiled step against its definition: the torch loss and `RowAdam`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.methods.backbones.compiled_dcor import DistanceCorrelation
from pipeline.methods.dice import discrepancy
from pipeline.training import compiled_maths, compiled_step, native
from pipeline.training.compiled_step import CompiledStep
from pipeline.training.loop import run_epoch, step_of
from pipeline.training.optimiser import RowAdam
from pipeline.training.step import Step
from tests.planted import checkerboard, model_of, shaken

DATA, _ = checkerboard()
FORMS = [
    ("mf", {}),
    ("mf", {"item_bias": False, "negatives": 3}),
    ("ips", {}),
    ("mf-pnsm", {}),
    ("dice", {"beta": 0.5}),
    # Rows with a whole run of 64 values and some left over.
    ("dice", {"beta": 0.5, "dim": 140}),
    ("mf", {"dim": 131}),
    ("dice", {"beta": 0.5, "discrepancy": "l2", "down": "half"}),
]


def trainee(name, **changes):
    model = shaken(model_of(name, DATA, **changes))
    return model, RowAdam(model.named_parameters(), 0.01)


# Batches smaller than both tables, between them, and larger than both.
@pytest.mark.parametrize("size", [7, 30, 100])
@pytest.mark.parametrize(("name", "changes"), FORMS)
def test_draws_the_same_batches_and_takes_the_same_steps(name, changes, size):
    (ours, our_adam), (theirs, their_adam) = (trainee(name, batch_size=size, **changes) for _ in range(2))
    step = step_of(ours, our_adam)
    assert isinstance(step, CompiledStep)
    epochs = [model.batches(torch.Generator().manual_seed(0)) for model in (ours, theirs)]
    for _, (_, batch), (_, same) in zip(range(4), *epochs, strict=False):
        assert torch.equal(batch.items, same.items)
        assert_close(step(batch), Step(theirs, their_adam)(same))
    # Adam hides a gradient's scale from the weights, but not from its own moments.
    assert_close(our_adam.state, their_adam.state, atol=1e-7, rtol=1e-3)
    assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


def test_the_number_of_threads_changes_nothing(monkeypatch):
    monkeypatch.setattr(native, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(compiled_step, "_WORTH_DRAWING_AHEAD", 1)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        model, optimiser = trainee("dice")
        run_epoch(model, step_of(model, optimiser), 0, 0)
        results.append(model.state_dict())
    assert_close(*results, atol=0, rtol=0)


def test_a_graph_backbone_keeps_the_torch_step():
    assert not isinstance(step_of(*trainee("dice", backbone="lightgcn")), CompiledStep)


@pytest.mark.parametrize("x", [-1e4, -40, -9.5, -1, -1e-3, 0, 0.3, 4, 20, 33, 1e4, np.nan])
def test_the_series_give_softplus_and_its_slope(x):
    found = torch.tensor(compiled_maths.softplus(np.float32(x)))
    exact = torch.tensor(float(x))
    assert_close(found, torch.stack([exact.logaddexp(torch.zeros(())), exact.sigmoid()]), equal_nan=True)


@pytest.mark.parametrize(("rows", "width"), [(2, 4), (3, 4), (50, 3), (128, 64)])
def test_the_compiled_distance_correlation_is_torchs(rows, width):
    x, y = (
        each.requires_grad_()
        for each in torch.randn(2, rows, width, generator=torch.Generator().manual_seed(0)).unbind()
    )
    ours, theirs = DistanceCorrelation.apply(x, y), discrepancy("dcor", x, y, torch.ones(rows, dtype=torch.bool))
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(3 * each, (x, y)) for each in (ours, theirs)), atol=2e-5, rtol=1e-3)
