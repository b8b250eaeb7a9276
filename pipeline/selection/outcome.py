"""The end of the comparison: measure every model on test, and name the champion."""

from dataclasses import dataclass

from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.comparisons import Comparisons, compare
from pipeline.evaluation.results import TestResults, measure_all
from pipeline.fitting.recipe import Incumbent
from pipeline.fitting.trained import TrainedModel
from pipeline.selection.champion import Choice, decide
from pipeline.selection.leaderboard import Leaderboard
from pipeline.selection.reads import TestReads
from pipeline.storage.job import Executor, Job, in_turn


@dataclass(frozen=True)
class Results(TestResults):
    """The test results of a leaderboard."""

    leaderboard: Leaderboard


@dataclass(frozen=True)
class Outcome(Results):
    """The results with the choice made."""

    choice: Choice
    comparisons: Comparisons

    @property
    def winner(self) -> TrainedModel:
        return self.test[self.choice.winner].model


def measure_on_test(job: Job, dataset: Dataset, leaderboard: Leaderboard, executor: Executor = in_turn) -> Results:
    models = [each.model for each in leaderboard.validation.values()]
    return Results(**vars(measure_all(job, dataset, models, executor)), leaderboard=leaderboard)


def choose_champion(job: Job, results: Results, incumbent: Incumbent | None, reads: TestReads) -> Outcome:
    """Pick on validation. Test only confirms that the pick beats the incumbent."""
    choice = decide(job.study, results, results.leaderboard, incumbent, reads)
    comparisons = compare(results, results.leaderboard.validation, choice.winner)
    return Outcome(**vars(results), choice=choice, comparisons=comparisons)
