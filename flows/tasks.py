"""The pipeline's stages as Prefect tasks. Each names those that it follows, does its work, and logs the result."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from flows import experiments
from flows.alerts import DECIDED, HELD, SEVERE, Alerter
from flows.mlflow import records, registration
from flows.mlflow.experiments import last_result, note_result
from flows.mlflow.registry import Registry
from flows.mlflow.tracking import Tracker
from flows.promoting import promote_by_advice
from flows.promotion.rulings import Ruling
from flows.promotion.state import ServingState
from flows.summary import Champion, RunSummary, registration_sentence, run_summary
from flows.task_graph import FailedAlone, executor, stage_task
from pipeline.config import progress
from pipeline.config.findings import Finding
from pipeline.config.wording import figure
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.periods import with_periods
from pipeline.dataset.snapshot import Snapshot, snapshot_of
from pipeline.evaluation.results import TestResults, measure_all
from pipeline.evaluation.stage import Evaluation
from pipeline.experiments import reading
from pipeline.experiments.design import Design
from pipeline.experiments.result import ExperimentResult
from pipeline.features.stage import Features, build_features
from pipeline.fitting.criterion import criterion_of
from pipeline.fitting.plan import Combiner, Plan
from pipeline.fitting.recipe import Incumbent, Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.tuning import Tuning, tune_methods
from pipeline.graph.stage import Graph, training_graph
from pipeline.health import check
from pipeline.health.check import Health
from pipeline.health.history import DataHistory
from pipeline.ingest.tables import Tables, build_tables
from pipeline.report.conclusion import conclude
from pipeline.report.decision import Reasoning, unsafe
from pipeline.report.page import FILE_NAME as REPORT
from pipeline.report.page import ReportRecord, write_final_page, write_report
from pipeline.report.verdict import LEFT_OUT
from pipeline.selection import leaderboard
from pipeline.selection.leaderboard import Leaderboard, MethodRun
from pipeline.selection.outcome import Outcome, choose_champion
from pipeline.selection.reads import TestReads
from pipeline.selection.refit import ModelRecord, refit_winner
from pipeline.splits.split import Split
from pipeline.splits.stage import split_events
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage


@stage_task("Reading the log")
def ingest(job: Job) -> Tables:
    tables = build_tables(job, executor)
    data = tables.record.data
    held = (
        f"{data.users:,} users, {data.items:,} items, {data.clicks:,} clicks and {data.likes:,} likes, without repeats"
    )
    progress.steps.info(f"Read {data.rows:,} rows and rejected {data.rejected:,}. They hold {held}.")
    return tables


@stage_task(after=[ingest])
def read_experiment(job: Job, registry: Registry, design: Design) -> ExperimentResult | None:
    result = experiments.follow_up(job, registry, design, partial(Alerter.of(job.study).send, DECIDED))
    if result:
        progress.steps.info(" ".join(result.sentences))
    return result


@stage_task("Splitting it", after=[read_experiment])
def split_log(job: Job, tables: Tables) -> Split:
    split = split_events(job, tables)
    views = ", ".join(f"{view} {users:,}" for view, users in split.record.test.views.items())
    progress.steps.info(f"Split by the {split.record.holdout} hold-out. Test users in each view: {views}.")
    return split


@stage_task(after=[split_log])
def build_graph(job: Job, split: Split) -> Graph:
    graph = training_graph(job, split)
    pairs = graph.stage.record
    progress.steps.info(
        f"Training has {pairs.clicks:,} clicked pairs: {pairs.engaged:,} engaged, {pairs.likes:,} liked."
    )
    return graph


@stage_task("Preparing the items", after=[build_graph])
def extract_features(job: Job, tables: Tables, names: Collection[str]) -> Features:
    features = build_features(job, tables, names, executor)
    items = tables.record.sizes.item
    for name, stage in features.stages.items():
        progress.steps.info(
            f"The feature '{name}' has a vector for {items - stage.record.missing:,} of {items:,} items."
        )
    if not features.stages:
        progress.steps.info("No item feature is needed.")
    return features


@stage_task(after=[ingest])
def read_clicks_and_features(job: Job, tables: Tables) -> Snapshot:
    return snapshot_of(job, tables)


@stage_task(after=[extract_features, read_clicks_and_features])
def check_health(job: Job, tables: Tables, features: Features, past: DataHistory | None) -> Health:
    health = check.check_health(job, tables, features, past)
    for finding in health.findings:
        progress.results.warning(f"{'Severe' if finding.severe else 'Warning'}: {finding.clause}.")
    if not health.findings:
        progress.steps.info("The data looks healthy.")
    _alert_if_severe(job, health.findings)
    return health


@stage_task(after=[check_health])
def record_periods(job: Job, dataset: Dataset, features: Features) -> Dataset:
    dataset = with_periods(job, dataset, features)
    *_, last = (stage.record for stage in dataset.known.values())
    new = f"{last.new_users:,} users and {last.new_items:,} items"
    progress.steps.info(f"By the last of {len(dataset.known)} held-out periods, a refresh has brought {new}.")
    return dataset


@stage_task("Tuning", after=[record_periods])
def tune(job: Job, dataset: Dataset, specs: Sequence[MethodSpec]) -> Tuning:
    tuning = tune_methods(job, dataset, specs, executor)
    criteria = {spec.label: criterion_of(dataset, spec) for spec in specs}
    for label, trials in tuning.trials.items():
        best = max((trial.value for trial in trials if trial.value is not None), default=0.0)
        progress.steps.info(f"The best of {len(trials)} trials of {label} has {criteria[label]} {figure(best)}.")
    return tuning


@stage_task("Training the methods", after=[tune])
def train(job: Job, dataset: Dataset, spec: MethodSpec, tuning: Tuning) -> MethodRun:
    return _logged(dataset, leaderboard.train_method(job, dataset, tuning.tuned(spec)))


@stage_task("Combining them", after=[train])
def combine(job: Job, dataset: Dataset, label: str, settings: Combiner, runs: Sequence[MethodRun]) -> MethodRun:
    return _logged(dataset, leaderboard.combine(job, dataset, label, settings, runs))


@stage_task(after=[combine])
def train_incumbent(job: Job, dataset: Dataset, plan: Plan, recipe: Recipe, runs: Sequence[MethodRun]) -> MethodRun:
    run = leaderboard.train_incumbent(job, dataset, plan, recipe, runs)
    progress.steps.info(f"The champion's recipe competes as {run.label}.")
    return _logged(dataset, run)


@stage_task("Measuring them on test", after=[train_incumbent])
def evaluate(job: Job, dataset: Dataset, board: Leaderboard) -> TestResults:
    results = measure_all(job, dataset, [each.model for each in board.validation.values()], executor)
    ordered = sorted(results.test.values(), key=lambda each: -each.objective(dataset))
    scores = ", ".join(f"{each.model.name} {_objective(dataset, each)}" for each in ordered)
    progress.steps.info(f"On test, by {dataset.objective}: {scores}.")
    return results


@stage_task(after=[evaluate])
def select_champion(
    job: Job, results: TestResults, board: Leaderboard, incumbent: Incumbent | None, reads: TestReads
) -> Outcome:
    outcome = choose_champion(job, results, board, incumbent, reads)
    progress.steps.info(f"The winner is {outcome.choice.winner}: {outcome.choice.reason}.")
    return outcome


@stage_task("Training the winner on the whole log", after=[select_champion])
def refit(job: Job, outcome: Outcome) -> Stage[ModelRecord]:
    model = refit_winner(job, outcome.dataset, outcome.winner)
    progress.steps.info(
        f"Refitted {outcome.winner.formula()} on all {outcome.dataset.log.record.data.clicks:,} clicks."
    )
    return model


@stage_task("Writing the report", after=[select_champion])
def report(job: Job, outcome: Outcome) -> Stage[ReportRecord]:
    page = write_report(job, outcome)
    progress.results.info("\n".join(page.record.verdict))
    # Those on the data's health have been logged by their own task.
    logged = outcome.dataset.health.findings if outcome.dataset.health else ()
    for finding in (each for each in (*outcome.dataset.findings, *page.record.findings) if each not in logged):
        progress.results.warning(finding.sentence)
    return page


@stage_task(after=[refit, report])
def register(
    job: Job,
    outcome: Outcome,
    model: Stage[ModelRecord],
    page: Stage[ReportRecord],
    tracker: Tracker,
    state_at_start: ServingState,
    tested: ExperimentResult | None,
) -> RunSummary:
    """Register the winner, let the advice decide what is served, and say so everywhere in the same words."""
    assert job.workspace.run is not None
    assert outcome.dataset.health is not None
    started = time.perf_counter()
    registry = Registry(tracker.client, job.study.name, job.workspace)
    records.note_reads(registry, outcome.choice.reads)
    tracker.log_outcome(job, outcome, page.folder / REPORT)

    advice = page.record.reasoning.advice
    winner, ruling, state, standing = promote_by_advice(job, registry, tracker, outcome, model, advice, state_at_start)
    if state.experiment and ruling.starts_experiment:
        progress.results.info(experiments.started_sentence(state.experiment))
        note_result(registry, reading.read_experiment(job, state.experiment))
    if state.experiment:
        tested = last_result(registry, state.experiment)
    elif tested and not tested.stopped:
        # Someone has ended it since this run read it.
        tested = None
    damage = after_registering(job, registry, winner, ruling)

    record = page.record.advising(_final_reasoning(page.record.reasoning, ruling))
    findings = [*damage, *outcome.dataset.health.findings]
    on_top = [*findings, *(finding for finding in record.findings if finding.kind == LEFT_OUT)]
    final = write_final_page(job, replace(page, record=record), standing, job.workspace.run, on_top, tested)
    conclusion = conclude(job, record.screen, record.reasoning, standing, tested)
    for version in {winner["version"], ruling.champion.number if ruling.champion else winner["version"]}:
        as_of = f"That is as of the run on {job.started:%Y-%m-%d}."
        registration.open_description_with(registry, version, "\n\n".join([*conclusion.lines, as_of]))
    tracker.log_decision(record.reasoning.advice, final)
    tracker.log_health(findings)
    progress.results.info("\n".join(conclusion.lines))
    took = time.perf_counter() - started
    return run_summary(job, outcome, record, winner, ruling, state, conclusion, damage, final, took, tested)


def _final_reasoning(reasoning: Reasoning, ruling: Ruling) -> Reasoning:
    """The registry may find a model unfit, and it knows the results of A/B tests."""
    if ruling.safety_hold:
        return unsafe(ruling.safety_hold)
    if ruling.doubt:
        return reasoning.but(advice="test", doubt=ruling.doubt, remarks=(), rerun=None)
    return reasoning


def after_registering(job: Job, registry: Registry, registered: Champion, ruling: Ruling) -> list[Finding]:
    """Say what became of the new version. If it is held the old champion goes on serving, so that is checked."""
    sentence = registration_sentence(job.study.name, registered)
    if not ruling.is_held:
        progress.results.info(sentence)
        return []
    progress.results.warning(sentence)
    Alerter.of(job.study).send(HELD, sentence)
    damage = registration.champions_damage(registry, job.workspace)
    _alert_if_severe(job, damage)
    return damage


def _alert_if_severe(job: Job, findings: Sequence[Finding]) -> None:
    if severe := [each.sentence for each in findings if each.severe]:
        Alerter.of(job.study).send(SEVERE, " ".join(severe))


def _logged(dataset: Dataset, run: MethodRun) -> MethodRun:
    if run.failure:
        raise FailedAlone(f"{run.label} failed: {run.failure}", run)
    if run.left_out:
        progress.steps.info(f"There is no time to finish {run.label}.")
    if run.hopeless:
        progress.steps.info(f"{run.label} is stopped {run.hopeless}.")
    for each in run.evaluations:
        model = each.model
        epochs = model.components[0].fits[0].record.chosen.get("epochs")
        detail = f" ({model.formula()})" if model.is_combined else f", keeping epoch {epochs}" if epochs else ""
        progress.steps.info(f"{model.name} has {dataset.objective} {_objective(dataset, each)} on validation{detail}.")
    return run


def _objective(dataset: Dataset, evaluation: Evaluation) -> str:
    row = evaluation.find(dataset.objective.view, dataset.objective.metric)
    return figure(row["value"]) if row else "unknown"
