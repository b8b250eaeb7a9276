"""What the default set advises on logs of pure noise, in which no user has any taste."""

import argparse
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.common import compare, write_study
from benchmarks.measuring import print_table
from pipeline.report.decision import advise

USERS, ITEMS, ROWS = 400, 150, 8000
MONTH = 30 * 86_400
# Each kind of log: whether some items are more popular than others, and its study's further keys under [log].
KINDS = {
    "clicks, on all items alike": (False, {}),
    "clicks with times and likes, on all items alike": (False, {"time": "time", "like": "rating >= 4"}),
    "clicks, by popularity alone": (True, {}),
}


def noise(seed: int, *, has_favourites: bool) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    appeal = 1 / np.arange(1, ITEMS + 1) ** 0.8 if has_favourites else np.ones(ITEMS)
    columns = {
        "user": rng.integers(USERS, size=ROWS),
        "item": rng.choice(ITEMS, ROWS, p=appeal / appeal.sum()),
        "time": 1_700_000_000 + rng.integers(MONTH, size=ROWS),
        "rating": rng.integers(1, 6, ROWS),
    }
    return pl.DataFrame(columns).unique(["user", "item"], keep="first", maintain_order=True)


def advice_on(kind: str, seed: int) -> str:
    has_favourites, keys = KINDS[kind]
    with TemporaryDirectory() as folder:
        log = {"path": "log.csv", "user": "user", "item": "item", **keys}
        study = write_study(Path(folder), {"name": "noise", "seed": seed, "log": log})
        noise(seed, has_favourites=has_favourites).write_csv(study.with_name("log.csv"))
        return advise(compare(study)[0])["advice"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)

    def row(kind: str) -> list[object]:
        counts = Counter(advice_on(kind, seed) for seed in seeds)
        return [kind, counts["hold"], counts["test"], counts["ship"]]

    print_table(["Log", "hold", "test", "ship"], map(row, KINDS))


if __name__ == "__main__":
    main()
