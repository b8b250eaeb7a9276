"""The steps of the pipeline, which Prefect shows as tasks.

Each names the steps that it follows, gives a package's entry point the settings that it needs, and logs the result.
"""

from collections.abc import Collection, Sequence

from pipeline.config import progress
from pipeline.config.study import Study, TuningSettings
from pipeline.config.study_settings import SplitChoice
from pipeline.config.wording import figure
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.periods import add_periods
from pipeline.dataset.prepared_log import PreparedLog, prepare_log
from pipeline.evaluation.measurement import Evaluation
from pipeline.evaluation.results import TestResults, measure_on_test
from pipeline.features.extraction import Features, build_features
from pipeline.features.pretrained import release_encoder
from pipeline.fitting.combiners import Combiner
from pipeline.fitting.criterion import choose_criterion
from pipeline.fitting.plan import Plan
from pipeline.fitting.recipe import Incumbent, Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.trials import Tuning
from pipeline.health import check
from pipeline.health.check import Health
from pipeline.health.history import DataHistory
from pipeline.ingest.causes import cause_tables
from pipeline.ingest.tables import Tables, build_tables
from pipeline.report.model import Report
from pipeline.report.stage import write_report
from pipeline.running.runner import FailedAlone, step
from pipeline.running.study_run import StudyRun
from pipeline.selection import incumbent, method_runs
from pipeline.selection.additions import add_additions
from pipeline.selection.champion import Outcome, choose_champion
from pipeline.selection.discovery import choose_discovery
from pipeline.selection.holdout_reads import TestReads
from pipeline.selection.leaderboard import Leaderboard, make_leaderboard
from pipeline.selection.method_runs import MethodRun
from pipeline.selection.refit import ModelRecord, refit_winner
from pipeline.selection.run_off import add_run_off
from pipeline.splits.graph import Graph, training_graph
from pipeline.splits.split import Split
from pipeline.splits.splitting import split_events
from pipeline.storage.stage import Executor, StageResult
from pipeline.storage.workspace import Workspace
from pipeline.training.stopping import StoppingRule


@step("Reading the log")
def ingest(study: Study, workspace: Workspace, executor: Executor) -> Tables:
    """Read the study's files into tables of events, users and items."""
    tables = build_tables(study, workspace, executor)
    data = tables.record.data
    held = f"{data.users:,} users, {data.items:,} items, {data.clicks:,} clicks and {data.likes:,} likes"
    progress.steps.info(f"Read {data.rows:,} rows and rejected {data.rejected:,}. They hold {held}, without repeats.")
    return tables


@step("Splitting it", after=[ingest])
def split_log(study: Study, workspace: Workspace, tables: Tables, kept: SplitChoice | None) -> Split:
    """Assign each event to training, or to the views of validation or test. `kept` is the champion's choice."""
    split = split_events(study, workspace, tables, kept)
    views = ", ".join(f"{view} {users:,}" for view, users in split.record.test.views.items())
    progress.steps.info(f"{split.defaults.sentence} Test users in each view: {views}.")
    return split


@step(after=[split_log])
def build_graph(workspace: Workspace, split: Split) -> Graph:
    """Collapse the training events into one edge for each user and item."""
    graph = training_graph(workspace, split)
    pairs = graph.stage.record
    progress.steps.info(
        f"Training has {pairs.clicks:,} clicked pairs: {pairs.engaged:,} engaged, {pairs.likes:,} liked."
    )
    return graph


@step("Preparing the items", after=[build_graph])
def extract_features(study_run: StudyRun, tables: Tables, names: Collection[str], executor: Executor) -> Features:
    """Turn the items' media into vectors, for the features of these names."""
    features = build_features(study_run.study, study_run.workspace, tables, names, study_run.device, executor)
    release_encoder()
    items = tables.record.sizes.item
    for name, stage in features.stages.items():
        with_vector = items - stage.record.missing
        progress.steps.info(f"The feature '{name}' has a vector for {with_vector:,} of {items:,} items.")
    if not features.stages:
        progress.steps.info("No item feature is needed.")
    return features


@step(after=[ingest])
def read_clicks_and_features(study_run: StudyRun, tables: Tables, kept: SplitChoice) -> PreparedLog:
    """Prepare the whole log for a refresh, which holds nothing out. `kept` is the champion's choice."""
    exclude = study_run.study.evaluation.exclude or kept.exclude
    causes = cause_tables(study_run.study, study_run.workspace, tables)
    return prepare_log(study_run.study, study_run.workspace, tables, exclude, causes, study_run.device)


@step(after=[extract_features, read_clicks_and_features])
def check_health(study_run: StudyRun, tables: Tables, features: Features, past: DataHistory | None) -> Health:
    """Compare the newest days with those before them, and the whole log with what recent champions saw."""
    health = check.check_health(
        study_run.study,
        study_run.workspace,
        tables,
        features,
        past,
        now=study_run.started,
        is_refresh=study_run.command == "refresh",
    )
    if past is None:
        health.stop_if_severe()
    for finding in health.findings:
        level = "Severe" if finding.severe else "Warning"
        progress.results.warning(f"{level}: {finding.clause}.")
    if not health.findings:
        progress.steps.info("The data looks healthy.")
    return health


@step(after=[check_health])
def record_periods(study: Study, workspace: Workspace, dataset: Dataset, features: Features) -> Dataset:
    """Store what a served model would have held at the start of each held-out period."""
    dataset = add_periods(study, workspace, dataset, features)
    periods = [period for part in dataset.periods.values() for period in part]
    last = periods[-1].snapshot.record
    newcomers = f"{last.new_users:,} users and {last.new_items:,} items"
    progress.steps.info(f"By the last of {len(periods)} held-out periods, a refresh has brought {newcomers}.")
    return dataset


@step("Tuning", after=[record_periods])
def tune(
    workspace: Workspace, dataset: Dataset, specs: Sequence[MethodSpec], settings: TuningSettings, executor: Executor
) -> Tuning:
    """Search each method's settings."""
    # This loads Optuna, which a study without trials does not need.
    from pipeline.fitting.tuning import tune_methods

    tuning = tune_methods(workspace, dataset, specs, settings, executor)
    criteria = {spec.label: choose_criterion(dataset, spec) for spec in specs}
    for label, trials in tuning.trials.items():
        values = [trial.value for trial in trials if trial.value is not None]
        best = figure(max(values, default=0.0))
        progress.steps.info(f"The best of {len(trials)} trials of {label} has {criteria[label]} {best}.")
    return tuning


@step("Training the methods", after=[tune])
def train(workspace: Workspace, dataset: Dataset, spec: MethodSpec, stopping: StoppingRule) -> MethodRun:
    """Fit one method, and measure it on validation."""
    run = method_runs.train_method(workspace, dataset, spec, stopping)
    _log_or_raise(dataset, run)
    return run


@step("Combining them", after=[train])
def combine(
    workspace: Workspace, dataset: Dataset, label: str, settings: Combiner, runs: Sequence[MethodRun]
) -> MethodRun:
    """Make one blend, stack or ranker, and measure it on validation."""
    run = method_runs.train_combiner(workspace, dataset, label, settings, runs)
    _log_or_raise(dataset, run)
    return run


@step(after=[combine])
def train_incumbent(
    workspace: Workspace, dataset: Dataset, plan: Plan, recipe: Recipe, runs: Sequence[MethodRun]
) -> MethodRun:
    """Train the champion's recipe on this run's training rows, so that it competes with the other methods."""
    run = incumbent.train_incumbent(workspace, dataset, plan, recipe, runs)
    progress.steps.info(f"The champion's recipe competes as {run.label}.")
    _log_or_raise(dataset, run)
    return run


@step(after=[train_incumbent])
def rank_models(
    study_run: StudyRun, dataset: Dataset, plan: Plan, runs: Sequence[MethodRun], incumbents_run: MethodRun | None
) -> tuple[Leaderboard, list[MethodRun]]:
    """Gather the models, mark the collapsed ones, hold any run-off, and find what each causal method adds.

    The runs that are returned are those of the combiners that were learnt again without a method.
    """
    workspace = study_run.workspace
    board = make_leaderboard(workspace, dataset, plan, runs, incumbents_run)
    progress.steps.info(f"Of the {len(board.validation)} models, {len(board.collapsed)} collapsed.")
    board = add_run_off(study_run.study, workspace, dataset, board)
    return add_additions(workspace, dataset, plan, board)


@step("Measuring them on test", after=[rank_models])
def evaluate(workspace: Workspace, dataset: Dataset, board: Leaderboard, executor: Executor) -> TestResults:
    """Measure every model of the leaderboard on test."""
    models = [evaluation.model for evaluation in board.validation.values()]
    results = measure_on_test(workspace, dataset, models, executor)
    best_first = sorted(results.test.values(), key=lambda evaluation: -evaluation.objective(dataset))
    scores = ", ".join(f"{evaluation.name} {_objective_in_words(dataset, evaluation)}" for evaluation in best_first)
    progress.steps.info(f"On test, by {dataset.objective}: {scores}.")
    return results


@step(after=[evaluate])
def select_champion(
    study: Study, results: TestResults, board: Leaderboard, champion: Incumbent | None, reads: TestReads
) -> Outcome:
    """Pick the winner on validation. Test only confirms that it beats the champion's recipe."""
    outcome = choose_champion(study, results, board, champion, reads)
    progress.steps.info(f"The winner is {outcome.choice.winner}: {outcome.choice.reason}.")
    return outcome


@step("Training the winner on the whole log", after=[select_champion])
def refit(workspace: Workspace, outcome: Outcome) -> StageResult[ModelRecord]:
    """Train the winner again on the whole log. The result is the recommender that is registered."""
    model = refit_winner(workspace, outcome.dataset, outcome.winner, choose_discovery(workspace, outcome))
    clicks = outcome.dataset.log.record.data.clicks
    progress.steps.info(f"Refitted {outcome.winner.formula()} on all {clicks:,} clicks.")
    return model


@step("Writing the report", after=[select_champion])
def report(study: Study, workspace: Workspace, outcome: Outcome) -> StageResult[Report]:
    """Write all of the report that does not depend on what is then served."""
    page = write_report(study, workspace, outcome)
    progress.results.info("\n".join(page.record.verdict))
    # `check_health` has already logged the health findings.
    logged = outcome.dataset.health.findings if outcome.dataset.health else ()
    for finding in (*outcome.dataset.findings, *page.record.findings):
        if finding not in logged:
            progress.results.warning(finding.sentence)
    return page


def _log_or_raise(dataset: Dataset, run: MethodRun) -> None:
    """Log how a method did on validation. If it failed, raise `FailedAlone` instead."""
    if run.failure:
        raise FailedAlone(f"{run.label} failed: {run.failure}", run)
    if run.left_out:
        progress.steps.info(f"There is no time to finish {run.label}.")
    if run.hopeless:
        progress.steps.info(f"{run.label} is stopped {run.hopeless}.")
    for evaluation in run.evaluations:
        model = evaluation.model
        sentence = f"{model.name} has {dataset.objective} {_objective_in_words(dataset, evaluation)} on validation"
        epochs = model.components[0].fits[0].record.chosen.get("epochs")
        if model.is_combined:
            sentence += f" ({model.formula()})"
        elif epochs:
            sentence += f", keeping epoch {epochs}"
        progress.steps.info(f"{sentence}.")


def _objective_in_words(dataset: Dataset, evaluation: Evaluation) -> str:
    row = evaluation.find(dataset.objective.view, dataset.objective.metric)
    return figure(row["value"]) if row else "unknown"
