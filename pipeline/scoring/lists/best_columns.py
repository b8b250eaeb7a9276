"""Finding the best columns in each row of scores, quickly and with fair ties.

Equal scores are ordered by a hash of the user and the item. Hashing a whole row is slow, so it is put off: the search
looks at one column more than it needs, then at a few hundred more, and at the whole row only if a tie outruns those.
On a CPU, wide rows go to `row_search.py` if they are few, have a long tie, or must be searched deeply. A large
chunk's first look is taken by `row_scan.py`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.hashing import hash_pairs
from ..model.ragged import pair_keys
from .row_scan import scan_rows
from .row_search import NOT_FINITE, search_row

# `fast_topk` takes the maximum of each group of this many columns.
_GROUP_SIZE = 16
# With fewer scores than this, the extra calls of `fast_topk` cost more than they save.
_FEW_CELLS = 2**16
# Most ties are shorter than this many items.
_USUAL_TIE = 256
# The most scores that are hashed at once. Hashing takes many passes, so the rows should stay in the CPU's cache.
_HASHED_AT_ONCE = 2**18
# On a CPU, a row this wide repays a search of its own, if there are so few rows or so many columns are wanted.
_WIDE_ROW = 2**13
_FEW_ROWS = 2
_MANY_COLUMNS = 2**11
# A chunk this large goes to `row_scan.py`, if so few columns are wanted. A server's batches have fewer rows, and so
# never wait for it to be compiled.
_MANY_ROWS = 64
_MANY_CELLS = 2**20
_FEW_COLUMNS = 128
# This is less than any negated hash.
_NOT_TIED = -(2**33)


class ScoredRows(NamedTuple):
    """The scores of some queries, with the users and items that they belong to.

    Attributes:
        scores: (queries, columns), with −∞ for what may not be listed.
        users: (queries,), each query's user, which is only used to break ties.
        candidates: (queries, columns), the item in each column. None if the columns are the catalogue.
    """

    scores: Tensor
    users: Tensor
    candidates: Tensor | None

    def take(self, rows: Tensor | slice) -> "ScoredRows":
        """Return these rows."""
        candidates = None if self.candidates is None else self.candidates[rows]
        return ScoredRows(self.scores[rows], self.users[rows], candidates)

    def items_in(self, columns: Tensor) -> Tensor:
        """Return the item in each of `columns`, which has a row of column indices for each query."""
        if self.candidates is None:
            return columns
        return self.candidates.gather(1, columns)


def best_columns(scored: ScoredRows, k: int) -> Tensor:
    """Return the columns of each row's `k` best scores, best first, as (queries, k).

    Raises:
        FloatingPointError: A score is NaN or +∞.
    """
    queries, width = scored.scores.shape
    if scored.scores.is_cpu and width >= _WIDE_ROW and (queries <= _FEW_ROWS or k >= _MANY_COLUMNS):
        return _search_each_row(scored, k)
    # One score more than is needed shows whether a tie runs past the k-th.
    return _search(scored, k, depth=k + 1)


def fast_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and the columns of `scores.topk(k)`, faster on wide rows. Ties fall in no set order.

    The k best scores lie in the k groups of columns with the best maxima, so only those groups are searched.
    """
    rows, width = scores.shape
    is_worth_scanning = rows >= _MANY_ROWS and rows * width >= _MANY_CELLS and k <= min(width, _FEW_COLUMNS)
    if is_worth_scanning and scores.is_cpu and scores.dtype == torch.float32:
        return scan_rows(scores, k)

    groups = width // _GROUP_SIZE
    if groups < 4 * k:
        return scores.topk(k)

    # Group g has the columns g, g + groups, g + 2·groups and so on. A few columns at the end are in no group.
    grouped_width = groups * _GROUP_SIZE
    by_group = scores[:, :grouped_width].unflatten(1, (_GROUP_SIZE, groups))
    best_groups = by_group.amax(1).topk(k, sorted=False).indices
    strides = torch.arange(0, grouped_width, groups, device=scores.device)
    in_best_groups = (best_groups[:, None] + strides[:, None]).flatten(1)
    ungrouped = torch.arange(grouped_width, width, device=scores.device).expand(len(scores), -1)

    columns = torch.cat([in_best_groups, ungrouped], 1)
    values, places = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, places)


def _search(scored: ScoredRows, k: int, depth: int) -> Tensor:
    """Return `best_columns`, from each row's best `depth` scores.

    A row is searched further only if its k-th score ties with the last of those, since more columns may then tie too.
    """
    scores = scored.scores
    width = scores.shape[1]
    topk = torch.topk if scores.numel() < _FEW_CELLS else fast_topk
    values, columns = topk(scores, min(depth, width))

    if scores.is_cpu and _is_strictly_falling(values.numpy()):
        return columns[:, :k]

    # NaN counts as the best score, and fails this test as +∞ does.
    is_finite = (values < torch.inf).all(1)
    best = _break_ties(scored, values, columns, k)
    is_unsettled = ~is_finite
    if depth < width:
        last_value = values[:, -1]
        is_unsettled |= (values[:, k - 1] == last_value) & (last_value > -torch.inf)

    # One check covers both rare cases, a long tie and a score that is not finite. So a GPU is usually synced only once.
    unsettled = is_unsettled.nonzero()[:, 0]
    if not len(unsettled):
        return best
    if not is_finite.all():
        raise FloatingPointError(NOT_FINITE)

    is_first_look = depth == k + 1
    if is_first_look and width > _GROUP_SIZE * (k + _USUAL_TIE):
        best[unsettled] = _search(_take_some(scored, unsettled), k, depth=k + _USUAL_TIE)
        return best

    if scores.is_cpu and width >= _WIDE_ROW:
        best[unsettled] = _search_each_row(_take_some(scored, unsettled), k)
        return best

    rows_at_once = max(1, _HASHED_AT_ONCE // width) if scores.is_cpu else len(unsettled)
    for rows in unsettled.split(rows_at_once):
        best[rows] = _break_long_ties(scored.take(rows), values[rows], columns[rows], k)
    return best


def _take_some(scored: ScoredRows, rising_rows: Tensor) -> ScoredRows:
    """Return these rows, without a copy if they are all the rows."""
    if len(rising_rows) == len(scored.scores):
        return scored
    return scored.take(rising_rows)


def _search_each_row(scored: ScoredRows, k: int) -> Tensor:
    """Return `best_columns` of scores on a CPU, one row at a time."""
    scores = scored.scores.numpy()
    best = np.empty((len(scores), k), dtype=np.int64)
    for row, user in enumerate(scored.users.tolist()):
        candidates = None if scored.candidates is None else scored.candidates.numpy()[row]
        best[row] = search_row(scores[row], user, candidates, k)
    return torch.from_numpy(best)


def _is_strictly_falling(values: np.ndarray) -> bool:
    """Return whether each row starts below +∞, and has neither a tie nor a NaN."""
    return bool((values[:, :1] < np.inf).all() and (values[:, 1:] < values[:, :-1]).all())


def _break_ties(scored: ScoredRows, values: Tensor, columns: Tensor, k: int) -> Tensor:
    """Return the first `k` of `columns`, whose `values` descend, with each run of equal values in hashed order."""
    hashes = hash_pairs(scored.users[:, None], scored.items_in(columns))
    run_numbers = (values != values.roll(1, 1)).cumsum(1)
    sort_keys = pair_keys(run_numbers, hashes)
    order = sort_keys.topk(k, largest=False).indices
    return columns.gather(1, order)


def _break_long_ties(scored: ScoredRows, values: Tensor, columns: Tensor, k: int) -> Tensor:
    """Do as `_break_ties`, for rows in which the last of `values` may also be the score of columns not in `columns`."""
    tied_value = values[:, -1:]
    items = scored.candidates
    if items is None:
        items = torch.arange(scored.scores.shape[1], device=values.device)

    # Among all the columns that have the tied value, find the columns with the smallest hashes.
    keys = hash_pairs(scored.users[:, None], items).neg_()
    keys.masked_fill_(scored.scores != tied_value, _NOT_TIED)
    keys, tied_columns = fast_topk(keys, values.shape[1])
    tied_values = torch.where(keys > _NOT_TIED, tied_value, -torch.inf)

    # They take the place of the tied columns that were found first.
    better_values = values.masked_fill(values == tied_value, -torch.inf)
    merged_values, order = torch.cat([better_values, tied_values], 1).sort(descending=True)
    merged_columns = torch.cat([columns, tied_columns], 1).gather(1, order)
    return _break_ties(scored, merged_values, merged_columns, k)
