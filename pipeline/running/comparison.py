"""From a study's tables to its winner. `compare_methods` is the pipeline's table of contents."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config import progress
from pipeline.dataset.assembly import Dataset, assemble_dataset
from pipeline.fitting.plan import MethodChoice, Plan, can_share_a_process, features_needed, plan_for_dataset
from pipeline.fitting.recipe import Incumbent, Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.trials import Tuning
from pipeline.health.check import Health
from pipeline.health.history import DataHistory
from pipeline.ingest.tables import Tables
from pipeline.running import steps
from pipeline.running.budget import Budget
from pipeline.running.effort import Effort, choose_raced, train_combiners, train_methods
from pipeline.running.runner import InlineRunner, Runner
from pipeline.running.study_run import StudyRun
from pipeline.running.tally import describe_ending
from pipeline.scoring.model.products import use_fastest_products
from pipeline.selection.champion import Outcome
from pipeline.selection.holdout_reads import TestReads
from pipeline.selection.incumbent import features_of_recipe
from pipeline.selection.method_runs import MethodRun, require_a_model


class EarlierRuns(NamedTuple):
    """What the registry holds from a study's earlier runs. By default there were none.

    Attributes:
        incumbent: The champion's recipe and record.
        history: The history of the data that is being served, for the health check to compare with.
        reads: How often the test rows have been read to confirm a challenger.
    """

    incumbent: Incumbent | None = None
    history: DataHistory | None = None
    reads: TestReads = TestReads()


class RunListener:
    """Callbacks through which a flow tracks results as they come, and raises alerts. This base class does nothing.

    An exception from a callback is not caught here, and ends the comparison.
    """

    def health_checked(self, health: Health) -> None:
        """Called once the data has been compared with earlier data."""

    def tuned(self, dataset: Dataset, specs: Sequence[MethodSpec], tuning: Tuning) -> None:
        """Called once tuning is over. If the study has no trials, `tuning` is empty."""

    def trained(self, dataset: Dataset, run: MethodRun) -> None:
        """Called when a method, a combiner or the champion's recipe has been validated, or has failed or stopped."""


@use_fastest_products()
def run_inline(study_run: StudyRun, choice: MethodChoice, earlier: EarlierRuns) -> Outcome:
    """Read the study's files and compare its methods, here and without any server. Nothing is registered."""
    runner = InlineRunner()
    tables = runner.run(steps.ingest, study_run.study, study_run.workspace, runner.run_pieces)
    return compare_methods(runner, study_run, choice, tables, earlier, RunListener())


def compare_methods(
    runner: Runner,
    study_run: StudyRun,
    choice: MethodChoice,
    tables: Tables,
    earlier: EarlierRuns,
    listener: RunListener,
) -> Outcome:
    """Split the tables, train and measure every method, and choose the winner."""
    study = study_run.study
    workspace = study_run.workspace
    device = study_run.device
    incumbent = earlier.incumbent
    recipe = incumbent.recipe if incumbent else None

    split = runner.run(steps.split_log, study, workspace, tables, incumbent.choice if incumbent else None)
    graph = runner.run(steps.build_graph, workspace, split)
    dataset = assemble_dataset(study, workspace, split, graph, device, incumbent.objective if incumbent else "")
    plan = plan_for_dataset(study, dataset, choice)

    feature_names = features_needed(dataset, plan.specs)
    if recipe:
        feature_names |= features_of_recipe(recipe, dataset, plan.registry)
    features = runner.run(steps.extract_features, study_run, tables, feature_names, runner.run_pieces)
    health = runner.run(steps.check_health, study_run, tables, features, earlier.history)
    listener.health_checked(health)
    dataset = runner.run(steps.record_periods, study, workspace, dataset.with_health(health), features)

    effort = _plan_effort(runner, study_run, dataset, plan, recipe, choice.minutes)
    runs = _train_plan(runner, study_run, effort, plan, listener)
    incumbents_run = None
    if recipe:
        incumbents_run = runner.run(steps.train_incumbent, workspace, dataset, plan, recipe, runs)
        listener.trained(dataset, incumbents_run)
    board, ablations = runner.run(steps.rank_models, study_run, dataset, plan, runs, incumbents_run)
    for run in ablations:
        listener.trained(dataset, run)

    # Two models can always be measured at once: measuring takes little memory, and runs no plug-in code.
    with runner.side_by_side(device):
        results = runner.run(steps.evaluate, workspace, dataset, board, runner.run_pieces)
    return runner.run(steps.select_champion, study, results, board, incumbent, earlier.reads)


def _plan_effort(
    runner: Runner, study_run: StudyRun, dataset: Dataset, plan: Plan, recipe: Recipe | None, minutes: float | None
) -> Effort:
    """Return the run's limits: a time budget if `minutes` is set, and otherwise which methods race."""
    required = {ingredient.method for ingredient in recipe.ingredients} if recipe else set()
    if minutes:
        ends = study_run.started.timestamp() + 60 * minutes
        preparing = sum(stage["seconds"] for stage in study_run.workspace.stages_run())
        return Effort(dataset, required, budget=Budget(ends, preparing))
    # A user who names methods, tunes them or brings a cluster wants every fit finished.
    if not plan.is_default or study_run.study.tuning.trials > 0 or runner.has_cluster:
        return Effort(dataset, required)
    return Effort(dataset, required, raced=choose_raced(study_run.workspace, study_run.study, dataset, plan, required))


def _train_plan(
    runner: Runner, study_run: StudyRun, effort: Effort, plan: Plan, listener: RunListener
) -> list[MethodRun]:
    """Tune and train the plan's methods, and then their combiners. The runs are returned in the plan's order."""
    workspace = study_run.workspace
    dataset = effort.dataset
    two_at_a_time = effort.budget is None and not dataset.profile.large and can_share_a_process(dataset, plan.specs)
    with runner.side_by_side(dataset.device, wanted=two_at_a_time):
        tuning = Tuning()
        if study_run.study.tuning.trials:
            tuning = runner.run(steps.tune, workspace, dataset, plan.specs, study_run.study.tuning, runner.run_pieces)
        listener.tuned(dataset, plan.specs, tuning)

        by_label = {}
        for run in train_methods(runner, workspace, effort, [tuning.tuned(spec) for spec in plan.specs]):
            listener.trained(dataset, run)
            by_label[run.label] = run
        method_runs = [by_label[spec.label] for spec in plan.specs]
        require_a_model(method_runs)

        combiner_runs = []
        for run in train_combiners(runner, workspace, effort, plan, method_runs):
            progress.endings.info(f"  {describe_ending(dataset, run)}.")
            listener.trained(dataset, run)
            combiner_runs.append(run)
    return method_runs + combiner_runs
