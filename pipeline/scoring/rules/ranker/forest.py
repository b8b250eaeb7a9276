"""Running boosted trees on a few hundred candidates, several times as fast as LightGBM does.

LightGBM walks each candidate down each tree, and mispredicts a branch at most steps. Here each split is applied to a
block of candidates at once, without a branch, so the CPU's vector instructions do the work.
"""

from typing import NamedTuple

import numpy as np

from ...model.compiling import compiled

# A block's features stay in the CPU's fastest cache.
_CANDIDATES_AT_ONCE = 128
# The bits of a split's `decision_type`, in LightGBM's format.
_DEFAULT_IS_LEFT = 2
_KNOWS_NAN = 8


class Forest(NamedTuple):
    """The splits and the leaves of all the trees, each end to end.

    Within a tree, a split's number is lower than those of the splits below it, and leaf n has the number −1 − n.

    Attributes:
        split_offsets: (trees + 1,) Where each tree's splits start. A tree has one leaf more than it has splits.
        features: Each split's feature.
        thresholds: A value that is at most this goes left.
        nan_goes_left: Whether NaN does.
        left: The number of each split's left child.
        right: That of its right child.
        leaf_values: What each leaf adds to the prediction.
    """

    split_offsets: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    nan_goes_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    leaf_values: np.ndarray

    @classmethod
    def from_text(cls, model: str) -> "Forest":
        """Read trees on numerical features from LightGBM's text format."""
        blocks = model.partition("end of trees")[0].split("\nTree=")[1:]
        trees = [dict(line.split("=") for line in block.splitlines()[1:] if line) for block in blocks]

        def read(key: str, dtype: type) -> np.ndarray:
            return np.array([number for tree in trees for number in tree[key].split()], dtype=dtype)

        thresholds = read("threshold", np.float64)
        decisions = read("decision_type", np.int32)
        # A split that met no NaN in training takes it as 0.
        nan_goes_left = np.where(decisions & _KNOWS_NAN, decisions & _DEFAULT_IS_LEFT > 0, thresholds >= 0)
        return cls(
            split_offsets=np.cumsum([0, *(read("num_leaves", np.int64) - 1)]),
            features=read("split_feature", np.int64),
            thresholds=_round_down_to_single(thresholds),
            nan_goes_left=nan_goes_left,
            left=read("left_child", np.int32),
            right=read("right_child", np.int32),
            leaf_values=read("leaf_value", np.float64),
        )

    def predict(self, table: np.ndarray) -> np.ndarray:
        """Return the sum of the trees for each column of a (features, candidates) table in single precision."""
        sums = np.zeros(table.shape[1])
        nodes = np.empty(_CANDIDATES_AT_ONCE, dtype=np.int32)
        _add_trees(*self, table, nodes, sums)
        return sums


def _round_down_to_single(thresholds: np.ndarray) -> np.ndarray:
    """Return thresholds in single precision that divide such numbers just as the given ones do."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


@compiled
def _add_trees(
    split_offsets: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    nan_goes_left: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    leaf_values: np.ndarray,
    table: np.ndarray,
    nodes: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each tree's value for each candidate to `sums`. `nodes` is room for where a block's candidates stand."""
    for start in range(0, len(sums), len(nodes)):
        size = min(len(nodes), len(sums) - start)
        for tree in range(len(split_offsets) - 1):
            first_split = split_offsets[tree]
            split_count = split_offsets[tree + 1] - first_split
            for candidate in range(size):
                nodes[candidate] = 0 if split_count else -1

            for split in range(first_split, first_split + split_count):
                number = np.int32(split - first_split)
                values = table[features[split], start : start + size]
                threshold, is_nan_left = thresholds[split], nan_goes_left[split]
                left_child, right_child = left[split], right[split]
                for candidate in range(size):
                    value = values[candidate]
                    goes_left = (value <= threshold) | (is_nan_left & (value != value))
                    child = left_child if goes_left else right_child
                    node = nodes[candidate]
                    nodes[candidate] = child if node == number else node

            first_leaf = first_split + tree
            for candidate in range(size):
                sums[start + candidate] += leaf_values[first_leaf - 1 - nodes[candidate]]
