"""Online Retail as a shop's engineer would try it: `init`'s study beside a few lines of polars, on a week held back."""

import argparse
import shutil
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import mean

import polars as pl

import recause
from benchmarks.measuring import print_table
from pipeline.ingest.guess import draft_study
from pipeline.scoring.recommender import Recommender

K = 10
Lists = Mapping[str, Sequence[str]]


def purchases(files: list[Path]) -> pl.DataFrame:
    rows = pl.concat(pl.read_csv(file, infer_schema=False) for file in files)
    rows = rows.filter(pl.col("Quantity").cast(int) > 0, pl.col("CustomerID").is_not_null())
    return rows.select(user=pl.col("CustomerID").str.strip_suffix(".0"), item="StockCode", order="InvoiceNo").unique()


def by(key: str, rows: pl.DataFrame) -> Lists:
    return dict(rows.group_by(key, maintain_order=True).agg("item").rows())


def most_bought(rows: pl.DataFrame, *also_by: str) -> pl.DataFrame:
    return rows.group_by(*also_by, "item").len().sort("len", "item", descending=[True, False])


def precision(lists: Lists, bought: Lists) -> float:
    return mean(len(set(lists[key][:K]) & set(items)) / K for key, items in bought.items())


def next_week(model: Recommender, past: pl.DataFrame, week: pl.DataFrame) -> Iterator[list[object]]:
    own, overall = by("user", most_bought(past, "user")), most_bought(past)["item"].to_list()
    week = week.join(past, "user", "semi")
    bought, new = by("user", week), by("user", week.join(past, ["user", "item"], "anti"))
    unbought = {user: [item for item in overall[: K + len(own[user])] if item not in own[user]] for user in bought}

    def ours(repeats: str | None) -> Lists:
        return by(
            "user_id", pl.DataFrame(model.recommend(list(bought), K, repeats=repeats)).rename({"item_id": "item"})
        )

    theirs = {user: [*own[user], *unbought[user]] for user in bought}
    yield ["The next week", len(bought), precision(ours(None), bought), precision(theirs, bought), "own most bought"]
    yield ["Its new items", len(new), precision(ours("exclude"), new), precision(unbought, new), "most bought"]


def rest_of_a_basket(model: Recommender, past: pl.DataFrame, week: pl.DataFrame) -> Iterator[list[object]]:
    pairs = past.join(past, "order", suffix="_held").group_by("item_held", "item").len()
    orders, users = (
        by("order", week.sort(pl.all()).sample(fraction=1, shuffle=True, seed=0)),
        dict(week["order", "user"].rows()),
    )
    for size in (1, 3):
        held = {order: items[:size] for order, items in orders.items() if len(items) > size}
        rest = {order: orders[order][size:] for order in held}
        counted = {}
        for order, items in held.items():
            counts = pairs.filter(pl.col("item_held").is_in(items), ~pl.col("item").is_in(items))
            counted[order] = counts.group_by("item").agg(pl.sum("len")).top_k(K, by=["len", "item"])["item"].to_list()
        for with_user in (False, True):
            asked = {
                order: model.recommend([users[order]] * with_user, K, history=items) for order, items in held.items()
            }
            ours = {order: [row["item_id"] for row in rows] for order, rows in asked.items()}
            task = f"The rest of a basket from {size}{', with the customer' * with_user}"
            yield [task, len(held), precision(ours, rest), precision(counted, rest), "co-occurrence"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("days", type=Path, help="the folder with a CSV file for each day")
    parser.add_argument("--folder", type=Path, default=Path("workspace/shop"))
    arguments = parser.parse_args()
    files, folder = sorted(arguments.days.glob("*.csv")), arguments.folder
    days = pl.Series([file.stem for file in files]).str.to_date()
    count = int((days <= days[-1] - timedelta(days=7)).sum())
    (log := folder / "retail").mkdir(parents=True, exist_ok=True)
    for file in files[:count]:
        shutil.copy(file, log)
    (study := folder / "study.toml").write_text(draft_study(str(log)), encoding="utf-8")
    summary = recause.run(study, workspace=folder / "workspace")
    print(*summary["verdict"], summary["decision"]["reason"], sep="\n")
    asked = (
        recause.load_model("retail", workspace=folder / "workspace"),
        purchases(files[:count]),
        purchases(files[count:]),
    )
    print_table(
        ["Precision@10 of", "Lists", "recause", "polars", "By"], [*next_week(*asked), *rest_of_a_basket(*asked)]
    )


if __name__ == "__main__":
    main()
