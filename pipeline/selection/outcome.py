"""The end of the comparison: measure every model on test, and name the champion."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_contracts import schemas, store
from data_contracts.names import Parts
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.comparisons import Comparison, best_baseline, compare
from pipeline.evaluation.stage import Evaluation, Result, measure, measure_fallback
from pipeline.fitting.recipe import Incumbent
from pipeline.fitting.trained import TrainedModel
from pipeline.selection.champion import Choice, decide, pick_on_validation
from pipeline.selection.leaderboard import Leaderboard
from pipeline.storage.job import Executor, Job, in_turn
from pipeline.storage.workspace import Record


@dataclass(frozen=True)
class Results:
    """`test` has every model of the leaderboard, and `cold` the fallback's metrics for users it has to serve."""

    dataset: Dataset
    leaderboard: Leaderboard
    test: dict[str, Evaluation]
    cold: list[Result]
    per_user: Path


@dataclass(frozen=True)
class Outcome(Results):
    """The results with the choice made. `baseline` is the best plain baseline on validation."""

    choice: Choice
    baseline: str | None
    comparisons: list[Comparison]

    @property
    def winner(self) -> TrainedModel:
        return self.test[self.choice.winner].model


def measure_on_test(job: Job, dataset: Dataset, leaderboard: Leaderboard, executor: Executor = in_turn) -> Results:
    models = [each.model for each in leaderboard.validation.values()]
    tested = executor({f"test {model.name}": partial(measure, job, dataset, model, Parts.TEST) for model in models})
    test = {each.model.name: each for each in tested.values()}

    def join_tables(folder: Path) -> Record:
        store.write_pieces(schemas.PER_USER, (each.per_user() for each in test.values()), folder / "per_user.parquet")
        return Record()

    inputs = [each.stage.digest() for each in test.values()]
    joined = job.workspace.stage("per_user", Record, join_tables, version=1, inputs=inputs)
    return Results(dataset, leaderboard, test, measure_fallback(job, dataset), joined.table("per_user"))


def choose_champion(job: Job, results: Results, incumbent: Incumbent | None) -> Outcome:
    """Pick on validation. Test only confirms that the pick beats the incumbent."""
    dataset, leaderboard = results.dataset, results.leaderboard
    pick = pick_on_validation(job.study, dataset, leaderboard)
    choice = decide(job.study, dataset, leaderboard, pick, results.test, incumbent)
    baseline = best_baseline(dataset, leaderboard.validation)
    comparisons = compare(dataset, results.test, baseline, choice.winner)
    return Outcome(**vars(results), choice=choice, baseline=baseline, comparisons=comparisons)
