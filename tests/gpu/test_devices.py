"""A GPU gives what a CPU gives. Needs only torch, torch-geometric, NumPy, pydantic, safetensors and pytest.

Each test also runs from the CPU to the CPU, which keeps it working on machines without a GPU.
"""

import pytest
import torch
from torch.testing import assert_close

from pipeline.methods.registry import BUILT_IN
from pipeline.metrics.validator import Validator
from pipeline.scoring.lists.ranking import rank
from pipeline.scoring.model.scorer import Scorer
from pipeline.training.batch import Batch
from pipeline.training.context import MAIN
from tests.planted import BY_GRADIENT, batch_of, checkerboard, fitted, model_of, shaken, training_query

NEEDS_A_CARD = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_CARD)])


def assert_agree(on_cpu, on_device):
    assert_close(on_cpu, on_device, atol=1e-3, rtol=1e-3, check_device=False)


def move_batch(batch, device, items):
    """Return a copy on the device of a tensor, a `Batch`, None, or a named tuple of these."""
    if batch is None:
        return None
    if torch.is_tensor(batch):
        return batch.to(device)
    if isinstance(batch, Batch):
        return Batch(batch.examples.to(device), batch.users.to(device), batch.items.to(device), items)
    parts = [move_batch(part, device, items) for part in batch]
    return type(batch)(*parts)


def dense_gradients(model):
    return [parameter.grad.to_dense() for parameter in model.parameters() if parameter.grad is not None]


@torch.no_grad()
def score_everyone(model):
    scorer = model.freeze()[MAIN]
    return scorer.score(training_query(model.data))


@pytest.mark.parametrize("name", BY_GRADIENT)
def test_loss_gradients_and_scores_agree(name, device):
    cpu_data, _ = checkerboard()
    cpu_model = shaken(model_of(name, cpu_data))
    device_data, _ = checkerboard(device)
    device_model = model_of(name, device_data)
    device_model.load_state_dict(cpu_model.state_dict())
    if hasattr(cpu_model, "group"):
        # k-means starts from the device's own random numbers.
        device_model.group = cpu_model.group.to(device)

    batch = batch_of(cpu_model, 40)
    cpu_loss = cpu_model.loss(batch)
    device_loss = device_model.loss(move_batch(batch, device, cpu_data.items))
    assert_agree(cpu_loss, device_loss)

    cpu_loss.backward()
    device_loss.backward()
    assert_agree(dense_gradients(cpu_model), dense_gradients(device_model))
    assert_agree(score_everyone(cpu_model), score_everyone(device_model))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_model_trained_there_loads_on_a_cpu(name, device, tmp_path):
    if name.startswith(("ease-sparse", "covisit")):
        pytest.importorskip("numba")
    device_data, device_view = checkerboard(device)
    cpu_data, cpu_view = checkerboard()
    trained = fitted(name, device_data, device_view, epochs=2).readings[MAIN]
    trained.save(tmp_path, "model")
    loaded = Scorer.load(tmp_path, "model", "cpu")

    cpu_lists = rank(loaded, training_query(cpu_data), 5)
    device_lists = rank(trained, training_query(device_data), 5)
    assert_agree(cpu_lists.scores, device_lists.scores)

    cpu_ndcg = Validator(cpu_view, "ndcg@5")(loaded)
    device_ndcg = Validator(device_view, "ndcg@5")(trained)
    assert cpu_ndcg == pytest.approx(device_ndcg, abs=0.03)
