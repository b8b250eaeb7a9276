"""A list of lists, held as two tensors."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .frozen import Frozen

PADDING = -1


@dataclass(frozen=True, eq=False)
class Ragged(Frozen):
    """Row `r` holds `values[offsets[r]:offsets[r + 1]]`."""

    offsets: Tensor
    values: Tensor

    @classmethod
    def from_pairs(cls, rows: Tensor, values: Tensor, count: int) -> Self:
        """Group `values` into `count` rows, keeping their order within each."""
        ordered, order = rows.sort(stable=True)
        return cls(torch.searchsorted(ordered, torch.arange(count + 1, device=rows.device)), values[order])

    def lengths(self, rows: Tensor) -> Tensor:
        return self.offsets[rows + 1] - self.offsets[rows]

    def places(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where in `values` each value of these rows is, beside the position in `rows` that it belongs to."""
        lengths = self.lengths(rows)
        position = torch.repeat_interleave(lengths)
        shift = self.offsets[rows] - (lengths.cumsum(0) - lengths)
        return position, torch.arange(len(position), device=rows.device) + shift.index_select(0, position)

    def pairs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Every value of these rows, beside the position in `rows` that it belongs to."""
        position, places = self.places(rows)
        return position, self.values[places]

    def take(self, rows: Tensor) -> Self:
        """These rows, in this order."""
        return self.from_pairs(*self.pairs(rows), len(rows))

    def sum_of(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """For each row, the sum of the table's rows that it names, each times its weight if there are any."""
        return embedding_bag(self.values, table, self.offsets[:-1], per_sample_weights=weights, mode="sum")

    def padded(self, rows: Tensor) -> Tensor:
        """These rows as a matrix, filled out with `PADDING`."""
        lengths = self.lengths(rows)
        columns = torch.arange(max(1, int(lengths.max())), device=rows.device)
        if not len(self.values):
            return columns.new_full((len(rows), len(columns)), PADDING)
        at = (self.offsets[rows, None] + columns).clamp(max=len(self.values) - 1)
        return self.values[at].masked_fill(columns >= lengths[:, None], PADDING)

    def holds(self, rows: Tensor, values: Tensor) -> Tensor:
        """Whether row `rows[q]` holds `values[q, c]`, for every q and c."""
        position, held = self.pairs(rows)
        asked = torch.arange(len(rows), device=rows.device)[:, None]
        keys = torch.cat([(position << 32) + held, held.new_full((1,), 2**62)]).sort().values
        wanted = (asked << 32) + values
        return keys[torch.searchsorted(keys, wanted)] == wanted
