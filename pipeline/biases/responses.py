"""What drift is estimated from: how returning users responded to items over time, and a vector for each item."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.sparse import csr_array

from data_contracts import Col
from pipeline.biases.placebo import group_by_quantile, shuffle_within
from pipeline.biases.ratio import Floats

Rows = NDArray[np.int64]

_PERIODS = 32
_MIN_CLICKS = 4
# A larger log is represented by a random sample of its users, with about this many rows, drawn ones included.
_MAX_ROWS = 400_000
# A user with more rows is likely a machine, and would fill the sample.
_MAX_ROWS_OF_A_USER = 20_000
# In a log without non-clicks, each click gets this many.
_DRAWN_NON_CLICKS = 2
_VECTOR_WIDTH = 12
# A user's fold is their number modulo this. Each fold has its own vectors, which cannot be compared with another's.
FOLDS = 4


@dataclass(frozen=True)
class Responses:
    """A row for each time that a user could have clicked an item. Users and items are numbered afresh, from 0.

    Attributes:
        period: The row's period, from 0. The periods have about equal numbers of rows.
        time: The period, standardised to a mean of 0 and a variance of 1.
        response: 1 for a click and 1 more for a deep one, less the item's mean.
        vectors: (rows, width) the item's vector, as learnt without the row's user. It has a length of 1, or is 0.
    """

    user: Rows
    item: Rows
    period: Rows
    time: Floats
    response: Floats
    vectors: Floats

    @property
    def users(self) -> int:
        """The number of users."""
        return int(self.user.max()) + 1


def gather_responses(events: pl.LazyFrame, deep_signal: str, seed: int) -> Responses | None:
    """Return the responses of the users who came back, or None if nobody did.

    Args:
        events: The table of events, which must have times.
        deep_signal: The column that marks a deep click.
    """
    rng = np.random.default_rng(seed)
    rows = _sample_returning_users(events.drop_nulls(Col.TIME), deep_signal, seed)
    if rows.is_empty():
        return None
    _, user = np.unique(rows[Col.USER], return_inverse=True)
    _, item = np.unique(rows[Col.ITEM], return_inverse=True)
    period = group_by_quantile(rows[Col.MOMENT].to_numpy(), _PERIODS)
    response = rows["response"].to_numpy()

    if response.all():
        drawn_items = [item[shuffle_within(period, rng)] for _ in range(_DRAWN_NON_CLICKS)]
        item = np.concatenate([item, *drawn_items])
        user = np.tile(user, 1 + _DRAWN_NON_CLICKS)
        period = np.tile(period, 1 + _DRAWN_NON_CLICKS)
        response = np.pad(response, (0, len(item) - len(response)))

    response = response - group_means(item, response)
    return Responses(
        user=user,
        item=item,
        period=period,
        time=(period - period.mean()) / max(period.std(), 1e-12),
        response=response,
        vectors=_learn_vectors_out_of_fold(user, item, response, rng),
    )


def group_means(groups: Rows, values: Floats) -> Floats:
    """Return for each row the mean of the values in its group."""
    return (np.bincount(groups, values) / np.bincount(groups).clip(min=1))[groups]


def _sample_returning_users(events: pl.LazyFrame, deep_signal: str, seed: int) -> pl.DataFrame:
    by_user = events.group_by(Col.USER).agg(
        rows=pl.len(), clicks=pl.sum(Col.CLICK), span=pl.max(Col.MOMENT) - pl.min(Col.MOMENT)
    )
    returning = by_user.filter(
        pl.col("clicks") >= _MIN_CLICKS, pl.col("rows") <= _MAX_ROWS_OF_A_USER, pl.col("span") > 0
    )
    shuffled = returning.sort(Col.USER).collect(engine="streaming").sample(fraction=1, shuffle=True, seed=seed)
    has_non_clicks = (shuffled["clicks"] < shuffled["rows"]).any()
    most_events = _MAX_ROWS if has_non_clicks else _MAX_ROWS // (1 + _DRAWN_NON_CLICKS)
    users = shuffled.filter(pl.col("rows").cum_sum() <= most_events)[Col.USER]

    response = pl.col(Col.CLICK).cast(pl.Float64) + pl.col(deep_signal)
    rows = events.filter(pl.col(Col.USER).is_in(users.implode()))
    return rows.select(Col.USER, Col.ITEM, Col.MOMENT, response=response).collect(engine="streaming")


def _learn_vectors_out_of_fold(user: Rows, item: Rows, response: Floats, rng: Generator) -> Floats:
    """Return each row's item vector, from a truncated SVD of the responses of the users in the other folds."""
    # scikit-learn is slow to import, and most commands never need it.
    from sklearn.utils.extmath import randomized_svd

    # Dividing by the roots of the counts gives heavy users and popular items no more noise than the rest.
    scales = np.sqrt(np.bincount(user)[user] * np.bincount(item)[item])
    entries = (response - group_means(user, response)) / scales
    matrix = csr_array((entries, (user, item)))
    fold_of_user = np.arange(matrix.shape[0]) % FOLDS

    vectors = np.zeros((len(user), _VECTOR_WIDTH))
    for fold in range(min(FOLDS, matrix.shape[0] - 1)):
        others = matrix[fold_of_user != fold]
        _, strengths, directions = randomized_svd(others, _VECTOR_WIDTH, random_state=int(rng.integers(2**32)))
        is_in_fold = fold_of_user[user] == fold
        vectors[is_in_fold, : len(strengths)] = (directions.T * strengths)[item[is_in_fold]]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
