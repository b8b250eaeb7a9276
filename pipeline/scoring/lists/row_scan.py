"""The best few scores of many rows on a CPU, found in one compiled pass over each row.

Once a row's list is full, few scores beat its last entry. So a block of scores is first only compared with that entry,
which the CPU's vector instructions do at once.
"""

import numpy as np
import torch
from torch import Tensor

from ..model.compiling import compiled, to_array

_BLOCK = 32


def scan_rows(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and the columns of `scores.topk(k)`, for single precision. A NaN comes out as +∞."""
    values = np.empty((len(scores), k), dtype=np.float32)
    columns = np.empty((len(scores), k), dtype=np.int64)
    _keep_best(to_array(scores.detach()), values, columns)
    return torch.from_numpy(values), torch.from_numpy(columns)


@compiled
def _keep_best(scores: np.ndarray, values: np.ndarray, columns: np.ndarray) -> None:
    """Fill each row of `values` and `columns`, best first."""
    width = scores.shape[1]
    last = values.shape[1] - 1
    for row in range(len(scores)):
        floor = np.float32(-np.inf)
        for start in range(0, width, _BLOCK):
            block = scores[row, start : start + _BLOCK]
            beaten = 0
            for place in range(len(block)):
                beaten += block[place] <= floor
            if beaten == len(block) and start > last:
                continue

            for place in range(len(block)):
                score = block[place]
                column = start + place
                if score <= floor and column > last:
                    continue
                if score != score:
                    score = np.float32(np.inf)
                position = min(column, last)
                while position > 0 and values[row, position - 1] < score:
                    values[row, position] = values[row, position - 1]
                    columns[row, position] = columns[row, position - 1]
                    position -= 1
                values[row, position] = score
                columns[row, position] = column
                if column >= last:
                    floor = values[row, last]
