"""One step of gradient descent, in torch."""

from collections.abc import Iterator
from typing import Any

from torch import Generator, Tensor

from pipeline.training.model import Model
from pipeline.training.optimiser import RowAdam


class Step:
    """Call it with a batch to take a step on it, and to get its loss."""

    def __init__(self, model: Model[Any, Any], optimiser: RowAdam) -> None:
        self._model, self._optimiser = model, optimiser

    def batches(self, generator: Generator) -> Iterator[tuple[int, Any]]:
        return self._model.batches(generator)

    def __call__(self, batch: Any) -> Tensor:
        loss = self._model.loss(batch)
        loss.backward()
        self._optimiser.step()
        return loss.detach()
