"""A factor model's step on a CPU: the step of its torch loss and `RowAdam`, in compiled code."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from pipeline.training import factor_kernels as kernels
from pipeline.training.batch import Batch
from pipeline.training.compiled_sampling import CompiledNegatives
from pipeline.training.model import FactorModel
from pipeline.training.native import in_parallel, one_ahead
from pipeline.training.optimiser import BETAS, RowAdam
from pipeline.training.step import Step

# With fewer examples, a batch is drawn sooner than a thread is woken.
_WORTH_DRAWING_AHEAD = 4096


class CompiledStep(Step):
    """A batch's users must ascend, as those of `batches` do."""

    _model: FactorModel[Any]

    def __init__(self, model: FactorModel[Any], optimiser: RowAdam) -> None:
        super().__init__(model, optimiser)
        model.unclicked = CompiledNegatives(model.unclicked)
        # The kernels always take two factors, so a missing table is one without columns.
        self._nothing = torch.empty(1, 0, device="cpu")
        first, second, *_ = *model.factors, (None, self._nothing)
        self._users, self._items = (first.users, second[0]), (first.items, second[1])
        self._kept = [table.new_empty(0, table.shape[1]) for table in self._items]

    def batches(self, generator: Generator) -> Iterator[tuple[int, Batch]]:
        batches = super().batches(generator)
        is_worth_it = torch.get_num_threads() > 1 and (self._model.settings.batch_size or 0) >= _WORTH_DRAWING_AHEAD
        return one_ahead(batches) if is_worth_it else batches

    def __call__(self, batch: Batch) -> Tensor:
        model, (count, width) = self._model, batch.items.shape
        user_rows, user_starts = kernels.group_users(batch.users.numpy(), model.data.users)
        item_rows, item_starts, *cells = kernels.group_items(batch.items.numpy(), user_starts, model.data.items)
        loss, extras = self._row_loss(batch)
        user_extra, user_sides = self._sides(self._users, torch.from_numpy(user_rows), extras)
        item_extra, item_sides = self._sides(self._items, torch.from_numpy(item_rows), extras)

        # Fresh memory is slow to touch, so the room for the users' rows is kept from step to step.
        if len(self._kept[0]) < len(user_rows):
            self._kept = [each.new_empty(len(user_rows) * 9 // 8, each.shape[1]) for each in self._kept]
        new, blocks = self._items[0].new_empty, math.ceil(len(user_rows) / kernels.USERS_AT_ONCE)
        slopes, of_users, of_items = new(count * width, 2), new(blocks), new(len(item_rows))
        weights = (
            (new(count).fill_(1) if model.weights is None else model.weights[batch.examples]) / count / (width - 1)
        )
        steps = float(self._optimiser.count_step())
        adam = slopes.new_tensor(
            [self._optimiser.learning_rate / (1 - BETAS[0] ** steps), (1 - BETAS[1] ** steps) ** -0.5]
        )
        penalty, cost = model.row_penalty / count, 2 * count * width * sum(table.shape[1] for table in self._items)
        in_parallel(
            kernels.by_user, blocks, cost, (user_rows, user_starts, user_extra), user_sides, self._items,
            self._users[1] is None, (batch.items, weights, model.data.popularity), float(model.alpha), penalty, adam,
            (*self._kept, slopes, of_users),
        )  # fmt: skip
        in_parallel(
            kernels.by_item, len(item_rows), cost, (item_rows, item_starts, item_extra), tuple(cells), item_sides,
            (*self._kept, slopes), penalty, adam, of_items,
        )  # fmt: skip
        return of_users.sum() + of_items.sum() + loss

    def _row_loss(self, batch: Batch) -> tuple[Tensor | float, dict[int, tuple[Tensor, Tensor]]]:
        """The term that stays in torch, and by the `id` of each table the rows that it read and their gradients."""
        read: dict[int, tuple[Tensor, Tensor]] = {}

        def rows_of(table: Tensor, rows: Tensor) -> Tensor:
            read[id(table)] = rows, table.detach().index_select(0, rows).requires_grad_()
            return read[id(table)][1]

        loss = self._model.row_loss(batch, rows_of)
        if not isinstance(loss, Tensor):
            return loss, {}
        gradients = torch.autograd.grad(loss, [values for _, values in read.values()])
        return loss.detach(), {
            key: (read[key][0], each.contiguous()) for key, each in zip(read, gradients, strict=True)
        }

    def _sides(
        self, tables: tuple[Tensor | None, ...], rows: Tensor, extras: dict[int, tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, tuple[tuple[Tensor, ...], ...]]:
        """For each of `rows`, its place among the row loss's gradients or −1; and each table as the kernels take it."""
        places, sides = torch.full_like(rows, -1), []
        for table in tables:
            if table is None or table is self._nothing:
                sides.append((self._nothing,) * 4)
                continue
            totals = self._nothing
            if id(table) in extras:
                ids, totals = extras[id(table)]
                places[torch.searchsorted(rows, ids)] = torch.arange(len(ids), device=rows.device)
            sides.append((table, *self._optimiser.moments(table), totals))
        return places, tuple(sides)
