"""Co-visitation counts: a matrix C of how often a click on one item is followed by a click on another.

For two clicks a and b of one user or session, at most `window` clicks apart:

    C[item a, item b] += distance^−½ · (1 if b is not earlier, else `backward`) · 2^(−age of b / half_life)

Clicks at one moment are at distance 1. Without a window, every pair up to `_MAX_PARTNERS` clicks apart counts, with
1 / √(the user's or session's clicks) in place of the term for distance. The clicks that a click is paired with are its
partners.

A log has too many pairs to hold at once. So a compiled loop adds up one row of C at a time, always on the CPU, and
keeps only that row's largest entries.
"""

import math
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..names import MAX_COVISITS_PER_ITEM
from .compiling import compiled, to_array
from .frozen import Frozen
from .history import History, HistoryCache
from .ragged import Ragged, stable_order

# A click whose weight, 2^(−age / half_life), has decayed to this or less is not counted.
NEGLIGIBLE = 2.0**-12

# The most partners on each side of a click, unless the window is wider. It keeps the work linear in the number of
# clicks, even if a robot or a wholesaler has a huge history.
_MAX_PARTNERS = 100


class CovisitationMatrix(Frozen, stored_as="Following"):
    """The `MAX_COVISITS_PER_ITEM` largest entries of each row of C, as a sparse matrix.

    Attributes:
        targets: For each item, the items that follow it most, the strongest first.
        weights: For each of `targets.values`, its entry of C / (the sum of its whole row of C + shrinkage).
    """

    targets: Ragged
    weights: Tensor


_matrix_cache: HistoryCache[CovisitationMatrix] = HistoryCache(size=16)


class _Reach(NamedTuple):
    """For each click, the bounds of its moment and of its partners. They are indices in the history, and inclusive.

    Attributes:
        moment_start: The first click at the same moment.
        moment_end: The last click at the same moment.
        first_partner: The first click with which it makes a pair.
        last_partner: The last click with which it makes a pair.
    """

    moment_start: np.ndarray
    moment_end: np.ndarray
    first_partner: np.ndarray
    last_partner: np.ndarray


class CovisitationCounter(Frozen, stored_as="Counting"):
    """Counts C from a history. Its fields are the settings of the formula at the top of this file.

    Attributes:
        window: How many clicks apart a pair may be, or 0 for no window.
        backward: The weight of a pair whose second click is the earlier one.
        half_life: In microseconds, or None if clicks do not fade.
        in_sessions: Whether a pair must be within one session.
        shrinkage: It is added to each row's sum, so that an item with few clicks gets small weights.
    """

    window: int
    backward: float
    half_life: float | None
    in_sessions: bool
    shrinkage: float = 10.0

    def count(self, history: History, items: int) -> CovisitationMatrix:
        """Return the matrix for a catalogue of this many items. It is cached, and must not be changed in place."""
        settings = (items, astuple(self))
        return _matrix_cache(history, settings, partial(self._count_afresh, history, items))

    def _count_afresh(self, history: History, items: int) -> CovisitationMatrix:
        if self.half_life and len(history.moments):
            # On a live feed, few users have a click that still counts.
            history = _keep_recent_users(history, self.half_life)
        if self.in_sessions:
            history = history.by_session()
        history = history.with_ties_shuffled()

        clicked_items = to_array(history.items.values)
        reach = _find_reach(history, self.window)
        partner_counts = reach.last_partner - reach.first_partner
        pairs_per_item = np.bincount(clicked_items, partner_counts, minlength=items)
        room = int(pairs_per_item.clip(max=MAX_COVISITS_PER_ITEM).sum())

        offsets = np.zeros(items + 1, dtype=np.int64)
        targets = np.empty(room, dtype=np.int64)
        weights = np.empty(room, dtype=np.float32)
        _count_rows(
            stable_order(clicked_items),
            clicked_items,
            to_array(self._weigh_clicks(history)),
            *reach,
            self.window > 0,
            float(self.backward),
            float(self.shrinkage),
            MAX_COVISITS_PER_ITEM,
            np.zeros(items),
            np.empty(items, dtype=np.int64),
            offsets,
            targets,
            weights,
        )
        size = offsets[-1]
        row_targets = Ragged(torch.from_numpy(offsets), torch.from_numpy(targets[:size].copy()))
        matrix = CovisitationMatrix(row_targets, torch.from_numpy(weights[:size].copy()))
        return matrix.to(history.moments.device)

    def _weigh_clicks(self, history: History) -> Tensor:
        """Return every click's weight as a pair's b, which is 0 if it has decayed away."""
        click_weights = torch.ones_like(history.items.values, dtype=torch.float32)
        if self.half_life and len(click_weights):
            click_weights = ((history.moments - history.moments.max()) / self.half_life).exp2()
            click_weights.masked_fill_(click_weights <= NEGLIGIBLE, 0)
        if not self.window:
            click_weights *= history.items.sizes[history.items.rows].rsqrt()
        return click_weights


def _keep_recent_users(history: History, half_life: float) -> History:
    """Return the whole histories of the users who have a click that has not faded away."""
    longest_age = -half_life * math.log2(NEGLIGIBLE)
    is_recent = history.moments - history.moments.max() > -longest_age - 1
    return history.take(history.items.rows[is_recent].unique_consecutive())


def _find_reach(history: History, window: int) -> _Reach:
    """Find each click's partners. A window that reaches one click of a moment takes in all of that moment."""
    moment_sizes = np.bincount(to_array(history.moment_numbers))
    moment_ends = moment_sizes.cumsum(dtype=np.int32)
    moment_start = (moment_ends - moment_sizes.astype(np.int32)).repeat(moment_sizes)
    moment_end = (moment_ends - 1).repeat(moment_sizes)

    offsets = to_array(history.items.offsets).astype(np.int32)
    first = offsets[:-1].repeat(np.diff(offsets))
    last = (offsets[1:] - 1).repeat(np.diff(offsets))
    if window:
        first = moment_start[np.maximum(first, moment_start - window)]
        last = moment_end[np.minimum(last, moment_end + window)]

    clicks = np.arange(len(first), dtype=np.int32)
    limit = max(window, _MAX_PARTNERS)
    return _Reach(
        moment_start=moment_start,
        moment_end=moment_end,
        first_partner=np.maximum(first, clicks - limit),
        last_partner=np.minimum(last, clicks + limit),
    )


@compiled
def _count_rows(
    clicks_by_item: np.ndarray,
    items: np.ndarray,
    click_weights: np.ndarray,
    moment_start: np.ndarray,
    moment_end: np.ndarray,
    first_partner: np.ndarray,
    last_partner: np.ndarray,
    by_distance: bool,
    backward: float,
    shrinkage: float,
    most_per_row: int,
    row: np.ndarray,
    reached: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill the last three arguments with the matrix. `row` starts as zeros, and `reached` is room for its items."""
    place = 0
    for source in range(len(row)):
        # 1. Add up the source's whole row of C, and note which items it reaches.
        reached_count = 0
        total = shrinkage
        while place < len(items) and items[clicks_by_item[place]] == source:
            a = clicks_by_item[place]
            place += 1
            for b in range(first_partner[a], last_partner[a] + 1):
                ahead = moment_start[b] - moment_end[a]
                behind = moment_start[a] - moment_end[b]
                weight = click_weights[b] * (backward if behind > 0 else 1.0)
                if weight == 0 or b == a:
                    continue
                if by_distance:
                    weight /= math.sqrt(max(ahead, behind, 1))
                if row[items[b]] == 0:
                    reached[reached_count] = items[b]
                    reached_count += 1
                row[items[b]] += weight
                total += weight

        # 2. Sort each entry into the row's largest, from the end. Among equals, the lower item comes first.
        start = offsets[source]
        end = start
        for number in range(reached_count):
            target = reached[number]
            share = np.float32(row[target] / total)
            row[target] = 0
            position = end
            end = min(end + 1, start + most_per_row)
            while position > start:
                rival = weights[position - 1]
                if rival > share or (rival == share and targets[position - 1] < target):
                    break
                if position < end:
                    weights[position] = rival
                    targets[position] = targets[position - 1]
                position -= 1
            if position < end:
                weights[position] = share
                targets[position] = target
        offsets[source + 1] = end
