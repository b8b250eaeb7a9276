"""Training LightGBM's LambdaRank on real-valued gains from 0 to 1, which are first rounded up to integer grades."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.config.freed_memory import return_freed_memory

# LightGBM takes integer grades as labels, and this is the gain of each. Grade 0 is worth 0, the highest is worth 1, and
# each other grade is worth the next one up / 1.25.
_GAIN_OF_GRADE = [0.0, *1.25 ** np.arange(-29, 1)]
_FIXED_PARAMETERS = {
    "objective": "lambdarank",
    "label_gain": _GAIN_OF_GRADE,
    "metric": "ndcg",
    "eval_at": [20],
    "lambda_l2": 10.0,
    "feature_fraction": 0.6,
    "max_bin": 63,
    "bin_construct_sample_cnt": 50_000,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_QUERIES_PER_LEAF = 1200

# The queries of one user in this many are held back for early stopping.
_HOLD_BACK = 6
# Training stops after this many trees without an improvement on the held-back queries.
_PATIENCE = 25
# With fewer queries than this on either side, none is held back, and every tree is grown.
_MIN_QUERIES_TO_STOP_EARLY = 50


class QueryExamples(NamedTuple):
    """The candidates of some queries, concatenated, on the CPU.

    Attributes:
        feature_names: The name of each column of `features`.
        features: (candidates, features)
        gains: Each candidate's gain, from 0 to 1.
        sizes: The number of each query's candidates.
        weights: Each query's weight.
        users: Each query's user.
    """

    feature_names: tuple[str, ...]
    features: Tensor
    gains: Tensor
    sizes: Tensor
    weights: Tensor
    users: Tensor


def train_booster(
    examples: Sequence[QueryExamples],
    feature_names: Sequence[str],
    *,
    max_trees: int,
    leaves: int | None,
    learning_rate: float,
    seed: int,
) -> Any:
    """Grow trees that order each query's candidates by their gains, and return LightGBM's `Booster`.

    Args:
        examples: The queries to learn from. One user in six is held back, for early stopping.
        feature_names: The features that the trees read, in the order of their columns.
        max_trees: The most trees to grow.
        leaves: The most leaves of a tree, or None to follow the number of queries.
        learning_rate: The factor on each tree.
        seed: For the choice of each tree's features.
    """
    import lightgbm

    # Counting the features has left many small gaps, which LightGBM's large arrays cannot use.
    return_freed_memory()
    sizes = torch.cat([chunk.sizes for chunk in examples]).numpy()
    parameters = {
        "learning_rate": learning_rate,
        "seed": seed,
        **_FIXED_PARAMETERS,
        "num_threads": torch.get_num_threads(),
        "num_leaves": leaves or int(np.clip(len(sizes) // _QUERIES_PER_LEAF, 4, 24)),
        "min_data_in_leaf": int(np.clip(sizes.sum() // 200, 5, 200)),
    }
    # LightGBM bins the features chunk by chunk, so they are never copied into one table.
    everything = lightgbm.Dataset(
        [_select_features(chunk, feature_names) for chunk in examples],
        label=_to_grades(torch.cat([chunk.gains for chunk in examples]).numpy()),
        group=sizes,
        weight=torch.cat([chunk.weights for chunk in examples]).numpy().repeat(sizes),
        params=parameters,
    )

    is_held_back = torch.cat([chunk.users for chunk in examples]).numpy() % _HOLD_BACK == 0
    if min(is_held_back.sum(), (~is_held_back).sum()) < _MIN_QUERIES_TO_STOP_EARLY:
        return lightgbm.train(parameters, everything, max_trees)

    training = everything.subset(np.flatnonzero(~is_held_back.repeat(sizes)).tolist())
    validation = everything.subset(np.flatnonzero(is_held_back.repeat(sizes)).tolist())
    early_stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(parameters, training, max_trees, valid_sets=[validation], callbacks=[early_stopping])


def _select_features(chunk: QueryExamples, names: Sequence[str]) -> NDArray[np.float32]:
    """Return a chunk's columns of these names. An early period may lack one, such as likes, which is then 0."""
    features = chunk.features.numpy()
    if chunk.feature_names == tuple(names):
        return features
    selected = np.zeros((len(features), len(names)), dtype=np.float32, order="F")
    selected[:, [names.index(name) for name in chunk.feature_names]] = features
    return selected


def _to_grades(gains: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return the lowest grade that reaches each gain."""
    # The factor keeps a rounding error from raising a gain by a grade.
    return np.searchsorted(_GAIN_OF_GRADE, gains * 0.999)
