"""`funnel` and its control: against the oracle in each simulated world, and on real ratings against two baselines."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import polars as pl

from benchmarks.common import compare, write_study
from benchmarks.measuring import print_table
from benchmarks.planted_bias import FIGURE, WORLDS
from pipeline.selection.outcome import Outcome
from pipeline.simulator.files import write_world

MODELS = ("funnel-deep-only", "funnel")


def oracle(folder: Path) -> float:
    """The `true_like@20` of the best possible lists."""
    best = pl.read_parquet(folder / "truth.parquet").group_by("user_id").agg(pl.col("probability").top_k(20).mean())
    return float(best["probability"].to_numpy().mean())


def chosen(outcomes: list[Outcome], setting: str) -> str:
    return ", ".join(f"{each.test['funnel'].model.components[0].fits[0].record.chosen[setting]:g}" for each in outcomes)


def simulated(folder: Path, seeds: range) -> Iterator[list[object]]:
    for name, world in WORLDS.items():
        folders = [folder / f"{name}-{seed}" for seed in seeds]
        outcomes = [compare(write_world(world.but(seed=seed), folders[seed]), MODELS)[0] for seed in seeds]
        control, funnel = (mean(each.test[model].value(*FIGURE) for each in outcomes) for model in MODELS)
        best = mean(map(oracle, folders))
        yield [
            name.replace("_", " ").capitalize(),
            control,
            funnel,
            best,
            f"{funnel / best:.1%}",
            chosen(outcomes, "click_weight"),
        ]


def on_ratings(source: Path, folder: Path, seeds: range) -> Iterator[list[object]]:
    log = {"format": "movielens", "path": str(source.resolve()), "min_item_clicks": 10}
    study = write_study(folder, {"name": "ratings", "log": log, "split": {"holdout": "random"}})
    models = ("ease", "ctr-deep", *MODELS)
    outcomes = [compare(study, models, [f"seed={seed}"])[0] for seed in seeds]
    for model in models:
        figures = (("post_click", "auc"), ("liked", "ndcg@20"))
        values = (mean(each.test[model].value(*figure) for each in outcomes) for figure in figures)
        yield [f"`{model}`", *values, chosen(outcomes, "click_weight") * (model == "funnel")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="the folder of ml-latest-small")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("workspace/funnel"))
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    header = ["Bias", *(f"`{model}`" for model in MODELS), "Oracle", "`funnel`'s share", "λ by seed"]
    print_table(header, simulated(arguments.folder, seeds))
    if arguments.movielens:
        rows = on_ratings(arguments.movielens, arguments.folder / "ratings", seeds)
        print_table(["Method", "`post_click` AUC", "`liked` NDCG@20", "λ by seed"], rows)


if __name__ == "__main__":
    main()
