"""LightGBM's LambdaRank, on gains that are any positive numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# LightGBM takes grades for labels. Each is worth a quarter more than the one below, and the highest stands for 1.
_GRADES = [0.0, *1.25 ** np.arange(-29, 1)]
_FIXED = {
    "objective": "lambdarank",
    "label_gain": _GRADES,
    "metric": "ndcg",
    "eval_at": [20],
    "lambda_l2": 10.0,
    "feature_fraction": 0.6,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_QUERIES_PER_LEAF = 1200
_PATIENCE, _CHECKING_FOLDS, _FEWEST_CHECKS = 25, 6, 50


class QueryExamples(NamedTuple):
    """The `features` and the `gains`, up to 1, of some queries' candidates; and each query's size, weight and user."""

    features: dict[str, Tensor]
    gains: Tensor
    sizes: Tensor
    weights: Tensor
    users: Tensor


def boosted(
    examples: Sequence[QueryExamples], names: Sequence[str], trees: int, leaves: int | None, **options: Any
) -> Any:
    """A `Booster` on the features with these names. One user in six is kept back, to say when trees stop helping."""
    import lightgbm

    gains, sizes, weights, users = (torch.cat(each).numpy() for each in list(zip(*examples, strict=True))[1:])
    table, grades = _table(examples, names, len(gains)), np.searchsorted(_GRADES, gains * 0.999)

    def dataset(queries: Any, **more: Any) -> Any:
        rows = queries.repeat(sizes)
        weight = weights.repeat(sizes)[rows]
        return lightgbm.Dataset(table[rows], grades[rows], group=sizes[queries], weight=weight, **more)

    options |= _FIXED | {"num_threads": torch.get_num_threads()}
    options["num_leaves"] = leaves or int(np.clip(len(sizes) // _QUERIES_PER_LEAF, 4, 24))
    options["min_data_in_leaf"] = int(np.clip(len(gains) // 200, 5, 200))
    is_check = users % _CHECKING_FOLDS == 0
    if min(is_check.sum(), (~is_check).sum()) < _FEWEST_CHECKS:
        return lightgbm.train(options, dataset(np.ones_like(is_check)), trees)
    training, stopping = dataset(~is_check), lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(options, training, trees, [dataset(is_check, reference=training)], callbacks=[stopping])


def _table(examples: Sequence[QueryExamples], names: Sequence[str], rows: int) -> Any:
    """An early period may lack a feature, such as likes before the first one."""
    table = np.empty((rows, len(names)), np.float32, "F")
    for number, name in enumerate(names):
        table[:, number] = np.concatenate([each.features.get(name, np.zeros(len(each.gains))) for each in examples])
    return table
