"""`Negatives` for a CPU. From the same random numbers it draws the same items, in one pass over each user's clicks."""

import numpy as np
from numpy.typing import NDArray
from torch import Generator, Tensor

from pipeline.training.native import Numbers, compiled, in_parallel, inlined, prefetch
from pipeline.training.sampling import Negatives, random_bits, toss

_AHEAD = 4


class CompiledNegatives(Negatives):
    def __init__(self, negatives: Negatives) -> None:
        vars(self).update(vars(negatives))

    def uniform(self, users: Tensor, count: int, generator: Generator) -> Tensor:
        bits = random_bits(users, count, generator)
        in_parallel(_uniform, len(users), 64 * bits.numel(), self._arrays, self._first, users, bits)
        return bits

    def by_margin(
        self, users: Tensor, below: Tensor, above: Tensor, pool: int, count: int, generator: Generator
    ) -> Tensor:
        coins, bits = toss(users, count, generator), random_bits(users, count, generator)
        ranges = self._clicks, self._items_under, below, above
        in_parallel(_by_margin, len(users), 64 * bits.numel(), self._arrays, ranges, pool, users, coins, bits)
        return bits

    @property
    def _arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._offsets, self._unclicked_before, self._by_popularity


@inlined
def _count_under(keys: Numbers, first: int, count: int, base: int, wanted: Numbers, found: Numbers) -> None:
    """Several binary searches in step and without branches, so that none waits for another."""
    for at in range(len(wanted)):
        found[at] = 0
    while count > 0:
        half = (count + 1) >> 1
        for at in range(len(wanted)):
            found[at] += half * (keys[np.uint64(first + found[at] + half - 1)] < base + wanted[at])
        count -= half


@inlined
def _to_items(arrays: tuple[Numbers, Numbers, Numbers], user: int, numbers: Numbers, skipped: Numbers) -> None:
    """Turn numbers among a user's unclicked items into those items."""
    offsets, unclicked_before, by_popularity = arrays
    first, base = offsets[user], user * len(by_popularity) + 1
    _count_under(unclicked_before, first, offsets[user + 1] - first, base, numbers, skipped)
    for at in range(len(numbers)):
        numbers[at] = by_popularity[numbers[at] + skipped[at]]


@inlined
def _fetch(keys: Numbers, offsets: Numbers, user: int) -> None:
    for place in range(offsets[user], min(offsets[user + 1], offsets[user] + 64), 8):
        prefetch(keys, place)


@compiled
def _uniform(
    start: int, end: int, arrays: tuple[Numbers, Numbers, Numbers], first: int, users: Numbers, bits: Numbers
) -> None:
    offsets, items, skipped = arrays[0], len(arrays[2]), np.empty(bits.shape[1], np.int64)
    for row in range(start, end):
        _fetch(arrays[1], offsets, users[min(row + _AHEAD, end - 1)])
        user = users[row]
        size = items - (offsets[user + 1] - offsets[user]) - first
        for column in range(bits.shape[1]):
            bits[row, column] = first + (bits[row, column] * size >> 31)
        _to_items(arrays, user, bits[row], skipped)


@compiled
def _by_margin(
    start: int,
    end: int,
    arrays: tuple[Numbers, Numbers, Numbers],
    ranges: tuple[Numbers, Numbers, Numbers, Numbers],
    pool: int,
    users: Numbers,
    coins: NDArray,
    bits: Numbers,
) -> None:
    offsets, items, (clicks, items_under, below, above) = arrays[0], len(arrays[2]), ranges
    skipped, bounds, clicked = np.empty(bits.shape[1], np.int64), np.empty(2, np.int64), np.empty(2, np.int64)
    for row in range(start, end):
        _fetch(arrays[1], offsets, users[min(row + _AHEAD, end - 1)])
        _fetch(clicks, offsets, users[min(row + _AHEAD, end - 1)])
        user, most = users[row], len(items_under) - 1
        first, count = offsets[user], offsets[user + 1] - offsets[user]
        bounds[0], bounds[1] = items_under[min(max(below[row], 0), most)], items_under[min(above[row] + 1, most)]
        _count_under(clicks, first, count, user * items, bounds, clicked)
        down, not_up = bounds[0] - clicked[0], bounds[1] - clicked[1]
        can_up, can_down = items - count - not_up >= pool, down >= pool
        for column in range(bits.shape[1]):
            go_up = can_up & (coins[row, column] | (not can_down))
            size = items - count - not_up if go_up else down if can_down else items - count
            bits[row, column] = go_up * not_up + (bits[row, column] * size >> 31)
        _to_items(arrays, user, bits[row], skipped)
