"""Adam whose step costs what the batch touched, whatever the size of the tables."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

BETAS = (0.9, 0.999)
EPSILON = 1e-8


class RowAdam:
    """Adam that updates only the rows in a sparse gradient, and all of a parameter with a dense one.

    torch's `SparseAdam` does the first half, but several times slower, and it waits for the device to count
    distinct rows. We count them only on a CPU, where waiting is free. Elsewhere, or with `never_wait`, every repeat
    of a row gets the row's whole gradient and writes back the same result.
    """

    def __init__(
        self, parameters: Iterable[tuple[str, Tensor]], learning_rate: float, *, never_wait: bool = False
    ) -> None:
        self._parameters = {name: parameter for name, parameter in parameters if parameter.requires_grad}
        self.learning_rate, self._never_wait = learning_rate, never_wait
        self._slots: dict[str, Tensor] = {}
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            self.state[f"square.{name}"] = torch.zeros_like(parameter)
            self.state[f"steps.{name}"] = parameter.new_zeros(())

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and clear them."""
        dense = []
        for name, parameter in self._parameters.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            tables = [parameter, self.state[f"mean.{name}"], self.state[f"square.{name}"]]
            steps = self.state[f"steps.{name}"]
            if not gradient.is_sparse:
                dense.append([*tables, gradient.contiguous(), steps])
                continue
            # torch's manual gives these two as the way to read a sparse tensor without first coalescing it.
            rows, totals = self._totals(name, gradient._indices()[0], gradient._values())
            touched = [table.index_select(0, rows) for table in tables]
            self._update([[*touched, totals, steps]])
            for table, updated in zip(tables, touched, strict=True):
                table.index_copy_(0, rows, updated)
        if dense:
            self._update(dense)

    def moments(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        """The running mean and mean square of its gradient, for a caller that takes the steps itself."""
        name = next(name for name, each in self._parameters.items() if each is parameter)
        return self.state[f"mean.{name}"], self.state[f"square.{name}"]

    def count_step(self) -> int:
        """Count a step that such a caller takes on every parameter, and return its number."""
        return max(int(self.state[f"steps.{name}"].add_(1)) for name in self._parameters)

    def _totals(self, name: str, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to update, and the whole gradient of each."""
        if rows.is_cpu and not self._never_wait:
            rows, places = rows.unique(return_inverse=True)
            return rows, gradients.new_zeros(len(rows), *gradients.shape[1:]).index_add_(0, places, gradients)
        if name not in self._slots:
            self._slots[name] = rows.new_empty(len(self._parameters[name]))
        places = torch.arange(len(rows), device=rows.device)
        first = self._slots[name].scatter_reduce_(0, rows, places, "amin", include_self=False)[rows]
        return rows, torch.zeros_like(gradients).index_add_(0, first, gradients).index_select(0, first)

    def _update(self, rows: list[list[Tensor]]) -> None:
        """Each row has a parameter, its two moments, its gradient and its steps. A call costs more than a small one."""
        parameters, means, squares, gradients, steps = map(list, zip(*rows, strict=True))
        # The functional form, since the `Adam` class imports torch's compiler, which takes seconds.
        adam(
            parameters, gradients, means, squares, [], steps, fused=True,
            lr=self.learning_rate, beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
