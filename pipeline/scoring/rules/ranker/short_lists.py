"""The co-visitation counts of each query, and the short list that they choose, without a pass over the catalogue.

    prior(u, i) = base(u, i) + Σ count(u, i) / (Σ count(u, ·) + shrinkage)          over the kinds of count

A query's clicks reach few items. Every other item keeps its base, so only the best few by base can make the list.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...model.compiling import compiled, to_array
from ...model.covisitation import CovisitationMatrix
from ...model.ragged import PADDING

# Added to the sum of a query's counts, so that small counts have little effect on its short list.
_SHRINKAGE = 0.1


class ItemLists(NamedTuple):
    """Some distinct items for each query, laid out as in a `Ragged`."""

    offsets: np.ndarray
    items: np.ndarray

    def find(self, candidates: np.ndarray, item_count: int) -> np.ndarray:
        """Return the place in `items` of each of (queries, candidates), or `PADDING` if its query does not have it."""
        places = np.empty_like(candidates)
        _find_places(self.offsets, self.items, candidates, np.zeros(item_count, dtype=np.int32), places)
        return places


class SparseRows(NamedTuple):
    """A `CovisitationMatrix` as arrays."""

    offsets: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    longest_row: int

    @classmethod
    def from_matrix(cls, matrix: CovisitationMatrix) -> "SparseRows":
        offsets = to_array(matrix.targets.offsets)
        return cls(offsets, to_array(matrix.targets.values), to_array(matrix.weights), int(np.diff(offsets).max()))


class Covisits(NamedTuple):
    """A few kinds of co-visitation count, for the items that each query's clicks reach.

    Attributes:
        reached: Those items.
        counts: (1 + reached items, kinds). The last row is all 0, and is the row of `PADDING`.
        totals: (queries, kinds), the sums of the counts.
    """

    reached: ItemLists
    counts: np.ndarray
    totals: np.ndarray

    @classmethod
    def from_clicks(
        cls, offsets: np.ndarray, clicks: np.ndarray, shares: np.ndarray, matrices: Sequence[SparseRows]
    ) -> "Covisits":
        """Add up the clicked items' rows of a matrix, for each kind of count.

        Args:
            offsets: (queries + 1,) Where each query's clicks start.
            clicks: Each click's item.
            shares: (kinds, clicks), the factor on each click's row, in single precision.
            matrices: One for each kind.
        """
        query_count = len(offsets) - 1
        row_offsets, targets, weights, longest_rows = zip(*matrices, strict=True)
        item_count = len(row_offsets[0]) - 1
        # The memory of what is not reached is never touched.
        room = min(query_count * item_count, len(clicks) * sum(longest_rows))
        reached = ItemLists(np.zeros(query_count + 1, dtype=np.int64), np.empty(room, dtype=np.int64))
        counts = np.empty((room + 1, len(matrices)), dtype=np.float32)
        totals = np.zeros((query_count, len(matrices)))
        slots = np.zeros(item_count, dtype=np.int32)
        _sum_rows(offsets, clicks, shares, row_offsets, targets, weights, slots, *reached, counts, totals)

        size = reached.offsets[-1]
        counts[size] = 0
        return cls(ItemLists(reached.offsets, reached.items[:size]), counts[: size + 1], totals.astype(np.float32))


class ShortListPrior(NamedTuple):
    """The scores that choose the short lists.

    Attributes:
        base: (1, items) for all queries, or (queries, items).
        rows: The query of each item that co-visits reach.
        items: Those items.
        raised: Their priors.
    """

    base: np.ndarray
    rows: np.ndarray
    items: np.ndarray
    raised: np.ndarray


def choose_new_items(
    covisits: Covisits, base: np.ndarray, best_by_base: np.ndarray, clicked: ItemLists, size: int
) -> tuple[np.ndarray, ShortListPrior]:
    """Return each query's best unclicked items by the prior, as (queries, size) with `PADDING`, and that prior.

    Args:
        covisits: The queries' counts.
        base: (1, items) or (queries, items), in single precision.
        best_by_base: For each row of `base`, its best items in order. There must be `size` more than any query has
            clicked, or else all of them.
        clicked: The items that each query has clicked.
        size: The most items on a list. None has a prior of 0.
    """
    reached = covisits.reached
    query_count = len(covisits.totals)
    rows = np.empty_like(reached.items)
    raised = np.empty(len(rows), dtype=np.float32)
    chosen = np.full((query_count, size), PADDING)
    divisors = covisits.totals + np.float32(_SHRINKAGE)
    marks = np.zeros(base.shape[1], dtype=np.int32)
    priors = np.empty(size, dtype=np.float32)
    _choose_best(*reached, covisits.counts, divisors, base, best_by_base, *clicked, marks, priors, rows, raised, chosen)
    return chosen, ShortListPrior(base, rows, reached.items, raised)


@compiled
def _sum_rows(
    click_offsets: np.ndarray,
    clicks: np.ndarray,
    shares: np.ndarray,
    row_offsets: tuple[np.ndarray, ...],
    targets: tuple[np.ndarray, ...],
    weights: tuple[np.ndarray, ...],
    slots: np.ndarray,
    reached_offsets: np.ndarray,
    reached: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Fill the last four arguments. `slots` starts as zeros, and keeps 1 + each item's latest place in `reached`."""
    size = 0
    for query in range(len(totals)):
        start = size
        for kind in range(len(shares)):
            offsets, kind_targets, kind_weights = row_offsets[kind], targets[kind], weights[kind]
            total = 0.0
            for click in range(click_offsets[query], click_offsets[query + 1]):
                share = shares[kind, click]
                if share == 0:
                    continue
                for entry in range(offsets[clicks[click]], offsets[clicks[click] + 1]):
                    item = kind_targets[entry]
                    if slots[item] <= start:
                        reached[size] = item
                        for any_kind in range(len(shares)):
                            counts[size, any_kind] = 0
                        size += 1
                        slots[item] = size
                    term = share * kind_weights[entry]
                    counts[slots[item] - 1, kind] += term
                    total += term
            totals[query, kind] = total
        reached_offsets[query + 1] = size


@compiled
def _choose_best(
    reached_offsets: np.ndarray,
    reached: np.ndarray,
    counts: np.ndarray,
    divisors: np.ndarray,
    base: np.ndarray,
    best_by_base: np.ndarray,
    clicked_offsets: np.ndarray,
    clicked: np.ndarray,
    marks: np.ndarray,
    priors: np.ndarray,
    rows: np.ndarray,
    raised: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Fill the last three arguments. `marks` starts as zeros, and `priors` is room for those of one list."""
    last = len(priors) - 1
    for query in range(len(chosen)):
        base_row = query % len(base)
        start, end = reached_offsets[query], reached_offsets[query + 1]
        reached_mark, clicked_mark = 2 * query + 1, 2 * query + 2
        for place in range(start, end):
            prior = base[base_row, reached[place]]
            for kind in range(counts.shape[1]):
                prior += counts[place, kind] / divisors[query, kind]
            rows[place] = query
            raised[place] = prior
            marks[reached[place]] = reached_mark
        for place in range(clicked_offsets[query], clicked_offsets[query + 1]):
            marks[clicked[place]] = clicked_mark

        # The list starts as the best by base of the items that were not reached.
        length = 0
        for item in best_by_base[base_row]:
            if length > last or base[base_row, item] <= 0:
                break
            if marks[item] < reached_mark:
                chosen[query, length] = item
                priors[length] = base[base_row, item]
                length += 1
        for position in range(length, last + 1):
            priors[position] = 0

        # Each reached item that beats its last one is then sorted into it.
        for place in range(start, end):
            if raised[place] > priors[last] and marks[reached[place]] != clicked_mark:
                position = min(length, last)
                length = position + 1
                while position > 0 and priors[position - 1] < raised[place]:
                    priors[position] = priors[position - 1]
                    chosen[query, position] = chosen[query, position - 1]
                    position -= 1
                priors[position] = raised[place]
                chosen[query, position] = reached[place]


@compiled
def _find_places(
    offsets: np.ndarray, items: np.ndarray, candidates: np.ndarray, slots: np.ndarray, places: np.ndarray
) -> None:
    """Fill `places`. `slots` starts as zeros, and keeps 1 + each item's latest place."""
    for query in range(len(candidates)):
        for place in range(offsets[query], offsets[query + 1]):
            slots[items[place]] = place + 1
        for column in range(candidates.shape[1]):
            item = candidates[query, column]
            is_found = item >= 0 and slots[item] > offsets[query]
            places[query, column] = slots[item] - 1 if is_found else -1
