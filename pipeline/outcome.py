"""The end of the comparison: choose on validation, then read test once."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_contracts import schemas, store
from pipeline.dataset import Dataset
from pipeline.evaluation.comparisons import Comparison, best_baseline, compare
from pipeline.evaluation.measure import Measured, Result, measure, measure_fallback
from pipeline.job import Job, Spread, in_turn
from pipeline.selection.champion import Choice, decide, pick_on_validation
from pipeline.selection.contender import Contender
from pipeline.selection.field import Field
from pipeline.selection.recipe import Sitting


@dataclass(frozen=True)
class Outcome:
    """`baseline` is the best plain baseline on validation, and `cold` the test figures of untrained users."""

    dataset: Dataset
    field: Field
    test: dict[str, Measured]
    choice: Choice
    baseline: str | None
    comparisons: list[Comparison]
    cold: list[Result]
    per_user: Path

    @property
    def winner(self) -> Contender:
        return self.test[self.choice.winner].contender


def judge_field(
    job: Job, dataset: Dataset, field: Field, sitting: Sitting | None = None, spread: Spread = in_turn
) -> Outcome:
    pick = pick_on_validation(job.study, dataset, field)
    baseline = best_baseline(dataset, field.validation)
    tested = spread(
        {
            f"test {name}": partial(measure, job, dataset, each.contender, "test")
            for name, each in field.validation.items()
        }
    )
    test = {each.contender.name: each for each in tested.values()}
    choice = decide(job.study, dataset, field, pick, test, sitting)

    def join_tables(folder: Path) -> None:
        store.write_pieces(schemas.PER_USER, (each.per_user() for each in test.values()), folder / "per_user.parquet")

    joined = job.workspace.stage(
        "per_user", join_tables, version=1, inputs=[each.stage.digest() for each in test.values()]
    )
    comparisons = compare(dataset, test, baseline, choice.winner)
    return Outcome(
        dataset, field, test, choice, baseline, comparisons, measure_fallback(job, dataset), joined.table("per_user")
    )
