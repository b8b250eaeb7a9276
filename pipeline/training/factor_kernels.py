"""The two passes of a factor model's step. The first goes by user, and the second by item, so each row has one writer.

A `Side` is a table with Adam's two moments of it, and any gradients from `row_loss`. The groups of a pass are the rows
to move, where each one's examples start, and its place among those gradients or −1.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.training.compiled_maths import add, dot, softplus
from pipeline.training.native import Floats, Numbers, compiled, inlined, prefetch
from pipeline.training.optimiser import BETAS, EPSILON

Side = tuple[Floats, Floats, Floats, Floats]

_AHEAD = 6
# Enough users for their triples to fill the vector lanes, and few enough for their items to stay in the cache.
USERS_AT_ONCE = 8


@inlined
def _descend(side: Side, row: int, gradient: Floats, extra: int, penalty: np.float32, adam: Floats) -> np.float32:
    """Adam's step on one row, after which `gradient` is zero. Returns the row's squared length before it."""
    table, mean, square, extras = side
    first, second = np.float32(1 - BETAS[0]), np.float32(1 - BETAS[1])
    rate, scale, length = adam[0], adam[1], np.float32(0)
    if extra >= 0:
        add(gradient, 0, np.float32(1), extras, extra)
    for at in range(table.shape[1]):
        value = table[row, at]
        slope, gradient[0, at] = gradient[0, at] + penalty * value, 0
        m = mean[row, at] + first * (slope - mean[row, at])
        v = square[row, at] + second * (slope * slope - square[row, at])
        mean[row, at], square[row, at] = m, v
        table[row, at] = value - rate * m / (np.sqrt(v) * scale + np.float32(EPSILON))
        length += value * value
    return length


@inlined
def _fetch_moments(side: Side, row: int) -> None:
    prefetch(side[1], row)
    prefetch(side[2], row)


@inlined
def _to_slopes(triples: tuple[Floats, Floats, Floats, Floats], count: int, alpha: np.float32) -> np.float32:
    """Turn each triple's gaps, s(u,j) − s(u,i) under the two factors, into the loss's slopes. Returns the loss."""
    (first, second, weights, m), loss = triples, np.float32(0)
    for at in range(count):
        sign = np.float32(1) - np.float32(2) * m[at]
        l_click, click = softplus(first[at] + second[at])
        (l_int, interest), (l_con, conformity) = softplus(first[at]), softplus(sign * second[at])
        loss += weights[at] * (l_click + alpha * (m[at] * l_int + l_con))
        first[at] = weights[at] * (click + alpha * m[at] * interest)
        second[at] = weights[at] * (click + alpha * sign * conformity)
    return loss


@compiled
def by_user(
    start: int,
    end: int,
    groups: tuple[Numbers, Numbers, Numbers],
    users: tuple[Side, Side],
    items: tuple[Floats, Floats],
    is_bias: bool,
    examples: tuple[Numbers, Floats, Numbers],
    alpha: float,
    penalty: float,
    adam: Floats,
    out: tuple[Floats, Floats, Floats, Floats],
) -> None:
    """Score the examples of some blocks of `USERS_AT_ONCE` users, and move their rows.

    `out` gets the rows as they were, the slopes, and each block's loss.
    """
    (rows, starts, extra), (batch, weights, popularity), (kept_1, kept_2, slopes, losses) = groups, examples, out
    (u_1, u_2), (v_1, v_2), width = (users[0][0], users[1][0]), items, batch.shape[1]
    gradient_1, gradient_2 = np.zeros((1, v_1.shape[1]), np.float32), np.zeros((1, v_2.shape[1]), np.float32)
    room = np.empty(
        (4, (starts[min(end * USERS_AT_ONCE, len(rows))] - starts[start * USERS_AT_ONCE]) * width), np.float32
    )
    triples = gaps_1, gaps_2, shares, m = room[0], room[1], room[2], room[3]
    for block in range(start, end):
        first, last, at = block * USERS_AT_ONCE, min((block + 1) * USERS_AT_ONCE, len(rows)), 0
        for group in range(first, last):
            user = rows[group]
            _fetch_moments(users[0], user)
            _fetch_moments(users[1], 0 if is_bias else user)
            for column in range(v_1.shape[1]):
                kept_1[group, column] = u_1[user, column]
            for column in range(v_2.shape[1]):
                kept_2[group, column] = 1 if is_bias else u_2[user, column]
            for example in range(starts[group], starts[group + 1]):
                ahead, positive = min(example + 1, len(batch) - 1), batch[example, 0]
                prefetch(v_1, batch[ahead, 0])
                prefetch(v_2, batch[ahead, 0])
                best_1, best_2 = dot(kept_1, group, v_1, positive), dot(kept_2, group, v_2, positive)
                for column in range(1, width):
                    prefetch(v_1, batch[ahead, column])
                    prefetch(v_2, batch[ahead, column])
                    item = batch[example, column]
                    gaps_1[at], gaps_2[at] = (
                        dot(kept_1, group, v_1, item) - best_1,
                        dot(kept_2, group, v_2, item) - best_2,
                    )
                    shares[at], m[at], at = weights[example], popularity[item] > popularity[positive], at + 1
        loss, at = _to_slopes(triples, at, np.float32(alpha)), 0
        for group in range(first, last):
            later = rows[min(group + USERS_AT_ONCE, len(rows) - 1)]
            prefetch(u_1, later)
            prefetch(u_2, 0 if is_bias else later)
            for example in range(starts[group], starts[group + 1]):
                sum_1 = sum_2 = np.float32(0)
                for column in range(1, width):
                    slope_1, slope_2, at = gaps_1[at], gaps_2[at], at + 1
                    sum_1, sum_2 = sum_1 + slope_1, sum_2 + slope_2
                    slopes[example * width + column, 0], slopes[example * width + column, 1] = slope_1, slope_2
                    add(gradient_1, 0, slope_1, v_1, batch[example, column])
                    add(gradient_2, 0, slope_2, v_2, batch[example, column])
                slopes[example * width, 0], slopes[example * width, 1] = -sum_1, -sum_2
                add(gradient_1, 0, -sum_1, v_1, batch[example, 0])
                add(gradient_2, 0, -sum_2, v_2, batch[example, 0])
            own = np.float32(penalty) * np.float32(starts[group + 1] - starts[group])
            length = _descend(users[0], rows[group], gradient_1, extra[group], own, adam)
            if not is_bias:
                length += _descend(users[1], rows[group], gradient_2, extra[group], own, adam)
            loss += own * length / np.float32(2)
        losses[block] = loss


@compiled
def by_item(
    start: int,
    end: int,
    groups: tuple[Numbers, Numbers, Numbers],
    cells: tuple[NDArray[np.int32], Floats],
    items: tuple[Side, Side],
    users: tuple[Floats, Floats, Floats],
    penalty: float,
    adam: Floats,
    losses: Floats,
) -> None:
    """Move the items' rows, from what `by_user` kept. `cells` is what `group_items` gives."""
    (rows, starts, extra), (places, uses), (kept_1, kept_2, slopes) = groups, cells, users
    gradient_1, gradient_2 = np.zeros((1, kept_1.shape[1]), np.float32), np.zeros((1, kept_2.shape[1]), np.float32)
    for group in range(start, end):
        if group + 2 < end:
            for side in items:
                prefetch(side[0], rows[group + 2])
                _fetch_moments(side, rows[group + 2])
        for place in range(starts[group], starts[group + 1]):
            ahead = min(place + _AHEAD, len(places) - 1)
            prefetch(slopes, places[ahead, 0])
            prefetch(kept_1, places[ahead, 1])
            prefetch(kept_2, places[ahead, 1])
            cell, user = places[place, 0], places[place, 1]
            add(gradient_1, 0, slopes[cell, 0], kept_1, user)
            add(gradient_2, 0, slopes[cell, 1], kept_2, user)
        own = np.float32(penalty) * uses[group]
        length = _descend(items[0], rows[group], gradient_1, extra[group], own, adam)
        losses[group] = own * (length + _descend(items[1], rows[group], gradient_2, extra[group], own, adam)) / 2


def group_users(users: Numbers, table_rows: int) -> tuple[Numbers, Numbers]:
    """The rows to move, and where each one's examples start. As in `lookup`, a small table moves whole."""
    if table_rows <= len(users):
        return np.arange(table_rows), np.searchsorted(users, np.arange(table_rows + 1))
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    return users[starts], np.append(starts, len(users))


def group_items(
    batch: Numbers, user_starts: Numbers, table_rows: int
) -> tuple[Numbers, Numbers, NDArray[np.int32], Floats]:
    """The same for items. A place has its cell of the batch and its user's group; a row, its share in the penalty."""
    counts = np.bincount(batch.ravel(), minlength=table_rows)
    rows = np.arange(table_rows) if table_rows <= batch.size else np.flatnonzero(counts)
    sizes, positives = counts[rows], np.bincount(batch[:, 0], minlength=table_rows)[rows]
    starts, places = np.append(0, sizes.cumsum()), np.empty((batch.size, 2), np.int32)
    counts[rows] = starts[:-1]
    _sort_cells(batch, user_starts, counts, places)
    return rows, starts, places, (positives + (sizes - positives) / (batch.shape[1] - 1)).astype(np.float32)


@compiled
def _sort_cells(batch: Numbers, user_starts: Numbers, free: Numbers, places: NDArray[np.int32]) -> None:
    """A counting sort by item, in which `free` has each item's next place."""
    for group in range(len(user_starts) - 1):
        for example in range(user_starts[group], user_starts[group + 1]):
            for column in range(batch.shape[1]):
                item = batch[example, column]
                places[free[item], 0], places[free[item], 1] = example * batch.shape[1] + column, group
                free[item] += 1
