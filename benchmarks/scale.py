"""Time and peak memory on simulated logs of 2M and 20M rows over 100,000 items, with 20 rows a user."""

import argparse
import shutil
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.measuring import apart, print_table

ITEMS = 100_000
USERS_RANKED = 20_000


def write_log(folder: Path, rows: int) -> Path:
    from benchmarks.common import write_study
    from pipeline.simulator.logs import feed_log
    from pipeline.simulator.world import Population, World

    # Without a `click` condition every row is a click, which is the most work that a row can be.
    study = write_study(folder, {"name": "scale", "log": {"path": "log.csv", "user": "user_id", "item": "item_id"}})
    if not (folder / "log.csv").exists():
        world = World(users=rows // 20, items=ITEMS, slates=2, slate_size=10, conformity=1)
        feed_log(Population.draw(world)).write_csv(folder / "log.csv")
    return study


def timings(study: Path) -> list[float]:
    """Seconds to prepare the data, to train an epoch, to judge it once, and to rank for some users."""
    import torch

    from pipeline.config.study_file import load_study
    from pipeline.dataset import held_out, tensors
    from pipeline.dataset.assembly import prepare_data
    from pipeline.methods import dice
    from pipeline.scoring.ranker import queries_per_chunk, rank
    from pipeline.storage.job import Job
    from pipeline.storage.workspace import Workspace
    from pipeline.training.context import MAIN, FitContext

    shutil.rmtree(study.parent / "workspace", ignore_errors=True)
    marks = [time.perf_counter()]
    dataset = prepare_data(Job(load_study(study), Workspace.open(study.parent / "workspace")))
    marks.append(time.perf_counter())
    data = tensors.training_data(dataset, [], "cpu")
    scorer = dice.fit(data, dice.DiceSettings(epochs=1), FitContext()).readings[MAIN]
    marks.append(time.perf_counter())
    held_out.validator(dataset, "cpu")(scorer)
    marks.append(time.perf_counter())
    for users in torch.arange(min(USERS_RANKED, data.users)).split(queries_per_chunk(data.items)):
        rank(scorer, users, 20, data.seen)
    marks.append(time.perf_counter())
    return [end - start for start, end in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("workspace/scale"))
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    arguments = parser.parse_args()
    totals = []

    def row(rows: int) -> list[str]:
        seconds, peak = apart(timings, apart(write_log, arguments.folder / str(rows), rows)[0])
        totals.append(sum(seconds[:2]))
        return [f"{rows:,}", *(f"{each:.1f} s" for each in seconds), f"{peak:.1f}"]

    steps = ["Ingest, split and graph", "An epoch of `dice`", "One validation", f"Top 20 of {USERS_RANKED:,} users"]
    print_table(["Rows", *steps, "Peak GB"], map(row, arguments.rows))
    print(f"The first two steps take {totals[-1] / totals[0]:.1f} times as long on the largest log as on the smallest.")


if __name__ == "__main__":
    main()
