"""Methods on real slates: KuaiRand, where a slate is a user's day, and DKN's Bing News sample."""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import compare, write_study
from benchmarks.measuring import print_table

SHOWN = ["popularity", "ctr", "ease", "content", "two-tower", "mean-history", "multi-interest", "cwmi"]
FOR_BING = ["popularity", "content", "mean-history", "multi-interest", "cwmi"]
OBJECTIVE = "evaluation.objective=slate/auc"
BING_SLATE_SIZE = 10


def kuairand_study(source: Path, folder: Path) -> Path:
    log = {"format": "kuairand", "path": str(source), "slate": ["user_id", "date"]}
    return write_study(folder, {"name": "kuairand", "log": log | {"min_user_clicks": 5, "min_item_clicks": 5}})


def bing_study(source: Path, folder: Path) -> Path:
    """The sample has neither slates nor times, so each user's rows are shuffled and dealt into slates."""
    columns = ["user", "title", "click", "entities"]
    rows = pl.concat(
        pl.read_csv(source / name, separator="\t", has_header=False, new_columns=columns, quote_char=None)
        for name in ("raw_train.txt", "raw_test.txt")
    )
    rows = rows[np.random.default_rng(0).permutation(len(rows))].sort("user", maintain_order=True)
    rows = rows.with_columns(
        item=pl.col("title").rank("dense"), slate=pl.int_range(pl.len()).over("user") // BING_SLATE_SIZE
    )
    folder.mkdir(parents=True, exist_ok=True)
    rows.select("user", "item", "slate", "click").write_csv(folder / "log.csv")
    rows.select("item", "title").unique().sort("item").write_csv(folder / "items.csv")
    study = {
        "name": "bing",
        "log": {"path": "log.csv", "user": "user", "item": "item", "slate": "slate", "click": "click = 1"},
        "items": {"path": "items.csv", "id": "item"},
        "features": {"title": {"kind": "text", "column": "title"}},
    }
    return write_study(folder, study)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kuairand", type=Path, help="the KuaiRand-Pure folder")
    parser.add_argument("--bing", type=Path, help="the folder with raw_train.txt and raw_test.txt")
    parser.add_argument("--folder", type=Path, default=Path("workspace/slates"))
    arguments = parser.parse_args()
    for name, make, methods in (("kuairand", kuairand_study, None), ("bing", bing_study, FOR_BING)):
        if source := getattr(arguments, name):
            outcome, _ = compare(make(source.resolve(), arguments.folder / name), methods, [OBJECTIVE])
            print(name, outcome.dataset.split.record.test.slates)
            rows = []
            for method in dict.fromkeys([*filter(outcome.test.get, SHOWN), outcome.winner.name]):
                each = outcome.test[method]
                auc = "{value:.3f} ({low:.3f} to {high:.3f})".format(**each.find("slate", "auc"))
                rows.append((f"`{method}`", auc, each.value("slate", "mrr@10"), each.value("slate", "ndcg@10")))
            print_table(["Method", "AUC (95% interval)", "MRR@10", "NDCG@10"], rows)
            print(f"Champion, on validation: {outcome.winner.name} = {outcome.winner.formula()}")


if __name__ == "__main__":
    main()
