"""The end of the comparison: choose on validation, then read test once."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_contracts import schemas, store
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.comparisons import Comparison, best_baseline, compare
from pipeline.evaluation.stage import Evaluation, Result, measure, measure_fallback
from pipeline.fitting.recipe import Incumbent
from pipeline.fitting.trained import TrainedModel
from pipeline.selection.champion import Choice, decide, pick_on_validation
from pipeline.selection.leaderboard import Field
from pipeline.storage.job import Executor, Job, in_turn


@dataclass(frozen=True)
class Outcome:
    """`baseline` is the best plain baseline on validation, and `cold` the test figures of untrained users."""

    dataset: Dataset
    field: Field
    test: dict[str, Evaluation]
    choice: Choice
    baseline: str | None
    comparisons: list[Comparison]
    cold: list[Result]
    per_user: Path

    @property
    def winner(self) -> TrainedModel:
        return self.test[self.choice.winner].model


def judge_field(
    job: Job, dataset: Dataset, field: Field, sitting: Incumbent | None = None, spread: Executor = in_turn
) -> Outcome:
    pick = pick_on_validation(job.study, dataset, field)
    baseline = best_baseline(dataset, field.validation)
    tested = spread(
        {f"test {name}": partial(measure, job, dataset, each.model, "test") for name, each in field.validation.items()}
    )
    test = {each.model.name: each for each in tested.values()}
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
