"""The compiled step against its definition: the torch loss and `RowAdam`."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.training import compiled_step, native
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
