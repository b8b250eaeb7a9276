"""`ials` beside implicit's ALS on DICE's MovieLens-10M, at the same factors and epochs. Needs `.[peers]`.

Each chooses its regularisation on validation, and is measured by our evaluator on the same test part.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.dice_table import Protocol
from benchmarks.measuring import print_table
from pipeline.methods import ials
from pipeline.scoring.rules.linear import Dot
from pipeline.training.context import MAIN, FitContext

SETTINGS = ials.IalsSettings()
# implicit weighs a click by alpha and every other pair by 1, so this is our default ratio.
ALPHA = 1 / SETTINGS.unobserved_weight + 1
REGULARISATIONS = (1.0, 10.0, 30.0, 100.0, 300.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", type=Path, help="coo_record.npz")
    parser.add_argument("--folder", type=Path, default=Path("workspace/ml10m"))
    arguments = parser.parse_args()
    protocol = Protocol(arguments.matrix, arguments.folder)
    data = protocol.data
    clicks = csr_matrix((np.ones(len(data.user), np.float32), (data.user, data.item)), (data.users, data.items))

    def ours(ridge: float) -> Dot:
        return ials.fit(data, SETTINGS.but(ridge=ridge), FitContext()).readings[MAIN]

    def theirs(regularisation: float) -> Dot:
        keys = {"iterations": SETTINGS.epochs, "num_threads": torch.get_num_threads(), "random_state": 0}
        # implicit asks for one BLAS thread, since it runs its own.
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(SETTINGS.dim, regularisation, ALPHA, **keys)
            model.fit(clicks, show_progress=False)
        return Dot(torch.from_numpy(model.user_factors), torch.from_numpy(model.item_factors))

    def row(name: str, fit, options) -> tuple[str, str, str, float]:
        seconds, scorers = [], {}
        for option in options:
            started, scorers[option] = time.perf_counter(), fit(option)
            seconds.append(time.perf_counter() - started)
        best = max(scorers, key=lambda option: protocol.validator(scorers[option]))
        return name, f"{best:g}", f"{protocol.test_recall(scorers[best]):.4f}", float(np.median(seconds))

    rows = [row("`ials`", ours, ials.RIDGES), row("implicit's ALS", theirs, REGULARISATIONS)]
    print_table(["Method", "Regularisation", "Recall@20", "Seconds a fit"], rows)
    print(f"`ials` runs at {rows[1][-1] / rows[0][-1]:.2f} times implicit's speed.")


if __name__ == "__main__":
    main()
