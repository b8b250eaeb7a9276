"""A list of lists, held as two tensors."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..names import PADDING
from .frozen import Frozen

# Up to this many values, `Ragged.rows` is cached. For a whole log, that cache would take too much memory.
_FEW_VALUES = 2**20
_FEW_ROWS = 64
_SHORT_LISTS = 1000
# Larger than any key of `pair_keys`.
_PAST_ALL_KEYS = 2**62


def as_integers(numbers: list[int], device: torch.device) -> Tensor:
    """Return a list of whole numbers as a tensor. NumPy reads a list several times as fast as torch does."""
    integers = torch.from_numpy(np.array(numbers, dtype=np.int64))
    return integers if device.type == "cpu" else integers.to(device)


def pair_keys(rows: Tensor, values: Tensor) -> Tensor:
    """Pack each pair of whole numbers into one, which sorts by row and then by value. Values must be under 2³²."""
    return (rows << 32) + values


def stable_order(numbers: np.ndarray) -> np.ndarray:
    """Return the stable `argsort` of 64-bit whole numbers from 0 to 2³¹, many times as fast as NumPy's own."""
    keys = (numbers << 32) + np.arange(len(numbers))
    return np.sort(keys) & (2**32 - 1)


def expand_spans(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """List the whole numbers of several spans, end to end.

    With starts [10, 20] and lengths [2, 3], this returns [0, 0, 1, 1, 1] and [10, 11, 20, 21, 22].

    Returns:
        The index of each number's span, and the numbers.
    """
    span_index = torch.repeat_interleave(lengths)
    starts_in_output = lengths.cumsum(0) - lengths
    shifts = starts - starts_in_output
    numbers = torch.arange(len(span_index), device=starts.device) + shifts.index_select(0, span_index)
    return span_index, numbers


class Ragged(Frozen, stored_as="Ragged"):
    """A list of lists of whole numbers, laid out like the rows of a sparse (CSR) matrix.

    Most often a row is a user, and its values are items. Row `r` holds `values[offsets[r]:offsets[r + 1]]`. So the
    lists [[7, 2], [], [5]] have:

        offsets  [0, 2, 2, 3]
        values   [7, 2, 5]
        sizes    [2, 0, 1]
        rows     [0, 0, 2]

    Whatever else is known of each value, such as a weight, goes in a tensor of its own, in the order of `values`.
    Methods that take row numbers also take `PADDING`, as a row that holds nothing.

    Attributes:
        offsets: (rows + 1,) Where each row starts in `values`, and then where the last one ends.
        values: The values of all the rows, end to end.
    """

    offsets: Tensor
    values: Tensor

    @classmethod
    def from_lists(cls, lists: Iterable[Iterable[int]], device: torch.device) -> Self:
        """Make a row of each Python list."""
        offsets = [0]
        values: list[int] = []
        for row in lists:
            values.extend(row)
            offsets.append(len(values))
        return cls(offsets=as_integers(offsets, device), values=as_integers(values, device))

    @classmethod
    def from_pairs(cls, rows: Tensor, values: Tensor, count: int) -> Self:
        """Group `values` into `count` rows, given the row of each. Within a row they keep their order."""
        sorted_rows, order = rows.sort(stable=True)
        return cls.from_sorted(sorted_rows, values[order], count)

    @classmethod
    def from_distinct_pairs(cls, rows: Tensor, values: Tensor, count: int) -> Self:
        """Do as `from_pairs`, with each row's values once each and in rising order."""
        keys = pair_keys(rows, values).unique()
        return cls.from_sorted(rows=keys >> 32, values=keys % 2**32, count=count)

    @classmethod
    def from_sorted(cls, rows: Tensor, values: Tensor, count: int) -> Self:
        """Do as `from_pairs`, where `rows` is already sorted. The values are not copied."""
        offsets = torch.searchsorted(rows, torch.arange(count + 1, device=rows.device))
        return cls(offsets, values)

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> Self:
        """Make a row of each row of a matrix."""
        rows, width = matrix.shape
        offsets = torch.arange(rows + 1, device=matrix.device) * width
        return cls(offsets, matrix.flatten())

    def to_lists(self) -> list[list[int]]:
        """Return each row as a Python list."""
        values = self.values.tolist()
        return [values[start:end] for start, end in pairwise(self.offsets.tolist())]

    @property
    def is_short(self) -> bool:
        """Whether it is on a CPU, and as short as the lists of a few requests. Then Python is quicker than torch."""
        return _is_small(self.offsets) and self.values.numel() <= _SHORT_LISTS

    @cached_property
    def sizes(self) -> Tensor:
        """The length of every row."""
        return self.offsets.diff()

    @property
    def rows(self) -> Tensor:
        """The row of every value."""
        if self.values.numel() <= _FEW_VALUES:
            return self._cached_rows
        return self._compute_rows()

    def lengths(self, rows: Tensor) -> Tensor:
        """Return the length of each of these rows."""
        # For `PADDING`, which is −1, this is offsets[0] − offsets[−1]. That is never positive, so the clamp makes it 0.
        return (self.offsets[rows + 1] - self.offsets[rows]).clamp(min=0)

    def locate(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Find the values of these rows. In the class's example, rows [2, 0] give [0, 1, 1] and [2, 0, 1].

        Returns:
            Two tensors with an entry for each value in those rows: the index of its row in the argument `rows`, and its
            place, which is its index in `self.values`.
        """
        if _is_small(rows):
            _, index, places = self._locate_in_numpy(rows)
            return torch.from_numpy(index), torch.from_numpy(places)
        return expand_spans(self.offsets[rows], self.lengths(rows))

    def pairs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each value of these rows, the index in `rows` that it belongs to, and the value itself."""
        index, places = self.locate(rows)
        return index, self.values[places]

    def take(self, rows: Tensor) -> Self:
        """Return these rows, in this order. A row may be taken more than once."""
        return self.take_with_places(rows)[0]

    def take_with_places(self, rows: Tensor) -> tuple[Self, Tensor]:
        """Return `take`, and the place that each of its values has in `self.values`."""
        if not _is_small(rows):
            index, places = self.locate(rows)
            return self.from_sorted(index, self.values[places], len(rows)), places
        offsets, _, few_places = self._locate_in_numpy(rows)
        values = self.values.numpy()[few_places]
        return type(self)(torch.from_numpy(offsets), torch.from_numpy(values)), torch.from_numpy(few_places)

    def union(self, other: "Ragged") -> Self:
        """Return, for each row, the values that it has here or in `other`, once each and in rising order."""
        if self.is_short and other.is_short:
            pairs = zip(self.to_lists(), other.to_lists(), strict=True)
            return self.from_lists([sorted({*own, *others}) for own, others in pairs], self.offsets.device)
        rows = torch.cat([self.rows, other.rows])
        return self.from_distinct_pairs(rows, torch.cat([self.values, other.values]), len(self.offsets) - 1)

    def sum_table_rows(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Add up, for each row, the rows of `table` that its values name.

        In the class's example, the sums are `table[7] + table[2]`, zeros, and `table[5]`.

        Args:
            table: (N, d), where every value is less than N.
            weights: A factor for each value, or None to count each once.

        Returns:
            (rows, d)
        """
        return embedding_bag(self.values, table, self.offsets[:-1], per_sample_weights=weights, mode="sum")

    def padded(self) -> Tensor:
        """Return the rows as a matrix, filled out with `PADDING`. It has at least one column."""
        width = max(1, int(self.sizes.max()))
        is_real = torch.arange(width, device=self.offsets.device) < self.sizes[:, None]
        return self.values.new_full(is_real.shape, PADDING).masked_scatter_(is_real, self.values)

    def contains(self, values: Tensor) -> Tensor:
        """Return whether row `r` holds `values[r, c]`, for every `r` and `c`."""
        return self.find(values) != PADDING

    def find(self, values: Tensor) -> Tensor:
        """Look up each `values[r, c]` in row `r` of this `Ragged`.

        Args:
            values: (rows, C) What to look for.

        Returns:
            (rows, C) The place in `self.values` at which row `r` has `values[r, c]`, or `PADDING` if it has none.
        """
        # A last key that is larger than all others keeps every result of `searchsorted` within bounds.
        sentinel = self.values.new_full((1,), _PAST_ALL_KEYS)
        keys, places = torch.cat([pair_keys(self.rows, self.values), sentinel]).sort()
        rows = torch.arange(len(values), device=values.device)
        wanted_keys = pair_keys(rows[:, None], values)
        nearest = torch.searchsorted(keys, wanted_keys)
        return places[nearest].masked_fill_(keys[nearest] != wanted_keys, PADDING)

    @cached_property
    def _cached_rows(self) -> Tensor:
        return self._compute_rows()

    def _compute_rows(self) -> Tensor:
        if _is_small(self.offsets):
            offsets = self.offsets.numpy()
            return torch.from_numpy(np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1]))
        return torch.repeat_interleave(self.sizes, output_size=len(self.values))

    def _locate_in_numpy(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the offsets that these rows have when they are taken, and then what `locate` returns."""
        offsets = self.offsets.numpy()
        wanted = rows.numpy()
        starts = offsets[wanted]
        lengths = np.maximum(offsets[wanted + 1] - starts, 0)
        taken_offsets = np.zeros(len(wanted) + 1, dtype=np.int64)
        lengths.cumsum(out=taken_offsets[1:])
        index = np.arange(len(wanted)).repeat(lengths)
        return taken_offsets, index, np.arange(len(index)) + (starts - taken_offsets[:-1])[index]


def _is_small(numbers: Tensor) -> bool:
    """Return whether these are as few as a server's batch, where a call into NumPy costs a third of one into torch."""
    return numbers.is_cpu and numbers.numel() <= _FEW_ROWS
