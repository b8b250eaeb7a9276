"""Drawing pairs so that popular items count for less. The `balanced` view and DICE's split both use this."""

import numpy as np
from numpy.typing import NDArray

CAP_PERCENTILE = 90


def draw_balanced(popularity: NDArray[np.integer], uniform: NDArray[np.float64], share: float) -> NDArray[np.bool_]:
    """Mark `share` of the pairs, drawn without replacement with weight 1 / popularity.

    The weights are capped at the 90th percentile of their distinct values, or items seen once would fill the draw.
    """
    drawn = np.zeros(len(popularity), bool)
    if len(popularity):
        weights = 1 / np.maximum(popularity, 1)
        weights = np.minimum(weights, np.percentile(np.unique(weights), CAP_PERCENTILE))
        count = max(1, round(share * len(weights)))
        drawn[np.argpartition(-np.log(uniform) / weights, count - 1)[:count]] = True
    return drawn
