"""The training loop: early stopping, checkpoints and the choice of a device."""

from unittest.mock import patch

import pytest
import torch

from pipeline.config.errors import InputError
from pipeline.methods.mf import Mf
from pipeline.methods.registry import BUILT_IN
from pipeline.training import MAIN, FitContext, loop
from pipeline.training.device import choose_device
from tests.planted import checkerboard, clicks, fitted, settings_of, training_query

DATA, VIEW = checkerboard()
QUERIES = training_query(DATA)


def scores_of(fit):
    return fit.readings[MAIN].score(QUERIES)


def interrupt_in_third_epoch(name, folder, monkeypatch):
    """Begin a fit of five epochs, which leaves its checkpoint in the folder."""
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    context = FitContext(checkpoints=folder, prune=lambda epoch, _: epoch == 3)
    with pytest.raises(loop.Pruned):
        fitted(name, DATA, VIEW, context, epochs=5)


@pytest.mark.parametrize(
    ("curve", "best_epoch"),
    [([0.1, 0.2, 0.5, 0.4, 0.5], 3), ([0.3, 0.1, 0.2, 0.4, 0.2, 0.2], 4)],
)
def test_stops_after_its_patience_and_keeps_the_best_epoch(curve, best_epoch):
    # One more epoch would have been the best of all.
    figures = iter([*curve, 0.9])
    context = FitContext(validator=lambda _: next(figures))
    fit = BUILT_IN["mf"].fit(DATA, settings_of("mf", patience=2), context)

    assert fit.curves["validation"] == curve
    assert fit.chosen["epochs"] == best_epoch
    stopped_at_the_best = fitted("mf", DATA, epochs=best_epoch)
    assert torch.equal(scores_of(fit), scores_of(stopped_at_the_best))


@pytest.mark.parametrize("name", ["dice", "hcr", "cwmi"])
def test_an_interrupted_fit_resumes_from_its_checkpoint_to_the_same_result(name, tmp_path, monkeypatch):
    interrupt_in_third_epoch(name, tmp_path, monkeypatch)
    epochs_run = []

    def note_epoch(epoch, _figure):
        epochs_run.append(epoch)
        return False

    resumed = fitted(name, DATA, VIEW, FitContext(checkpoints=tmp_path, prune=note_epoch), epochs=5)
    unbroken = fitted(name, DATA, VIEW, epochs=5)

    assert epochs_run[0] > 1
    assert resumed.curves == unbroken.curves
    assert torch.equal(scores_of(resumed), scores_of(unbroken))


def test_a_damaged_checkpoint_is_not_resumed(tmp_path, monkeypatch):
    interrupt_in_third_epoch("mf", tmp_path, monkeypatch)
    checkpoint = tmp_path / "checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-400] + bytes(400))

    resumed = fitted("mf", DATA, VIEW, FitContext(checkpoints=tmp_path), epochs=5)
    unbroken = fitted("mf", DATA, VIEW, epochs=5)
    assert resumed.curves == unbroken.curves


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_absent_cuda_is_a_clear_error():
    assert choose_device("auto") == "cpu"
    with pytest.raises(InputError, match="no CUDA device"):
        choose_device("cuda")


@pytest.mark.parametrize(("epochs", "compiled_steps"), [(4, 0), (12, 1)])
def test_a_fit_on_a_small_log_asks_for_its_compiled_step_once_and_only_if_it_lasts(epochs, compiled_steps):
    pairs = {(user, (user + 7 * step) % 500) for user in range(1000) for step in range(40)}
    with patch.object(Mf, "compiled_step", return_value=None) as compiled_step:
        fitted("mf", clicks(pairs, 1000, 500), epochs=epochs, dim=4)
    assert compiled_step.call_count == compiled_steps
