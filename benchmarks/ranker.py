"""The ranker on a news site, a shop and real slates, each beside the plain list that a team would write instead."""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import polars as pl

from benchmarks.common import compare
from benchmarks.live_feed import globo_study
from benchmarks.measuring import print_table
from benchmarks.slates import kuairand_study
from pipeline.evaluation.comparisons import outcome_of
from pipeline.ingest.guess import draft_study
from pipeline.metrics.statistics import paired_difference
from pipeline.selection.outcome import Outcome

HEADER = ["Log", "Measure", "Rival", "Its figure", "`ranker`", "Change", "`ranker` is", "Champion", "Its figure"]


def against(log: str, outcome: Outcome, rival: str, view: str, metric: str) -> list[object]:
    ours, theirs, best = (outcome.test[name].sample(view, metric) for name in ("ranker", rival, outcome.winner.name))
    gap, figures = paired_difference(ours, theirs), [float(each.users.mean()) for each in (theirs, ours)]
    judged = f"{figures[1] / figures[0] - 1:+.1%}", outcome_of(gap.mean, gap.p)
    champion = f"`{outcome.winner.formula()}`", float(best.users.mean())
    return [log, f"`{view}/{metric}`", f"`{rival}`", *figures, *judged, *champion]


def news(clicks: Path, folder: Path, methods: list[str] | None) -> Iterator[list[object]]:
    outcome, _ = compare(globo_study(folder), methods, [f"log.path={clicks}/*.csv"])
    for view in ("next", "natural"):
        yield against("Globo", outcome, "trending", view, "ndcg@20")


def shop(days: Path, folder: Path, methods: list[str] | None) -> Iterator[list[object]]:
    """`init`'s study, with the value that it offers. The last row is the same task in a few lines of polars."""
    folder.mkdir(parents=True, exist_ok=True)
    (study := folder / "study.toml").write_text(draft_study(str(days)).replace("# value =", "value ="), "utf-8")
    most_bought = 'methods.most-bought={method = "repeat", half_life = "none", fill_half_life = "none"}'
    outcome, _ = compare(
        study, methods and [*methods, "most-bought"], ["evaluation.objective=natural/value@10", most_bought]
    )
    row = against("Online Retail", outcome, "most-bought", "natural", "value@10")
    yield row
    spent = _most_spent_on(days, outcome.dataset.split.record.boundaries[-5:])
    yield [*row[:2], "Own top spend, in polars", spent, row[4], f"{row[4] / spent - 1:+.1%}", "", "", ""]


def _most_spent_on(days: Path, boundaries: list) -> float:
    rows = (
        pl.read_csv(days / "*.csv", infer_schema=False)
        .filter(pl.col("Quantity").cast(int) > 0)
        .drop_nulls("CustomerID")
    )
    value, time = (
        pl.col("Quantity").cast(int) * pl.col("UnitPrice").cast(float),
        pl.col("InvoiceDate").str.to_datetime(),
    )
    shares = []
    for start, end in pairwise(boundaries):
        past, held_out = (
            rows.filter(span).group_by("CustomerID", "StockCode").agg(value=value.sum())
            for span in (time < start, time.is_between(start, end, "left"))
        )
        top = past.sort("value", "StockCode").group_by("CustomerID").tail(10).with_columns(listed=1).drop("value")
        both = held_out.join(top, "CustomerID", "semi").join(top, ["CustomerID", "StockCode"], "left")
        shares.append(both.group_by("CustomerID").agg(share=pl.col("value").dot("listed") / pl.sum("value")))
    return pl.concat(shares).drop_nans().group_by("CustomerID").mean()["share"].mean()


def slates(source: Path, users: Path, folder: Path, methods: list[str] | None) -> Iterator[list[object]]:
    study, objective = kuairand_study(source, folder), "evaluation.objective=slate/auc"
    described, _ = compare(study, methods, [objective, f"users.path={users}", "users.id=user_id"])
    yield against("KuaiRand", described, "ctr", "slate", "auc")
    yield against("KuaiRand without attributes", compare(study, methods, [objective])[0], "ctr", "slate", "auc")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--globo", type=Path, help="the folder of clicks_hour_NNN.csv")
    parser.add_argument("--retail", type=Path, help="the folder with a CSV file for each day")
    parser.add_argument(
        "--kuairand", type=Path, nargs=2, metavar=("FOLDER", "USERS"), help="and user_features_pure.csv"
    )
    parser.add_argument("--methods", nargs="+", help="in place of the default set")
    parser.add_argument("--folder", type=Path, default=Path("workspace/ranker"))
    arguments, rows = parser.parse_args(), []
    if arguments.globo:
        rows += news(arguments.globo.resolve(), arguments.folder / "globo", arguments.methods)
    if arguments.retail:
        rows += shop(arguments.retail.resolve(), arguments.folder / "retail", arguments.methods)
    if arguments.kuairand:
        rows += slates(*map(Path.resolve, arguments.kuairand), arguments.folder / "kuairand", arguments.methods)
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
