"""Does a logged view put methods in the order that a randomised test does? Kendall's τ on Coat, over several splits."""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from benchmarks.common import compare, write_study
from benchmarks.measuring import print_table

METHODS = ["popularity", "ease", "ease-rescaled", "mf", "mf-penalised", "lightgcn", "ips", "mf-pnsm", "dice"]
METHODS += ["mmgcn", "mmgcn-frozen", "mmgcn-ipw", "mean-history", "multi-interest", "cwmi"]
FIGURES = [("natural", "ndcg@20"), ("balanced", "ndcg@20"), ("randomised", "ndcg@5")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coat", type=Path, help="the folder with train.ascii and test.ascii")
    parser.add_argument("--folder", type=Path, default=Path("workspace/coat"))
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    # Stopped and swept on `balanced`, as a team without the randomised test would.
    keys = {"name": "coat", "log": {"format": "coat", "path": str(arguments.coat.resolve())}}
    study = write_study(arguments.folder, keys | {"evaluation": {"objective": "balanced/ndcg@20"}})
    outcomes = (compare(study, METHODS, [f"seed={seed}"])[0] for seed in range(arguments.splits))
    values = np.array(
        [[[outcome.test[name].value(*figure) for figure in FIGURES] for name in METHODS] for outcome in outcomes]
    )
    means = values.mean(0)
    print_table(
        ["Method", *("/".join(figure) for figure in FIGURES)],
        ((f"`{name}`", *row) for name, row in zip(METHODS, means.tolist(), strict=True)),
    )
    rows = []
    for column, (view, _) in enumerate(FIGURES[:2]):
        taus = [kendalltau(split[:, column], split[:, 2]).statistic for split in values]
        rows.append(
            (
                f"`{view}`",
                float(kendalltau(means[:, column], means[:, 2]).statistic),
                f"{min(taus):.2f} to {max(taus):.2f}",
            )
        )
    print_table(["View", "τ with `randomised`, of the means", "On single splits"], rows)


if __name__ == "__main__":
    main()
