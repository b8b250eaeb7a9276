"""The Prefect flow: a study from its files to the registry."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.runtime import flow_run

from flows import tasks
from flows.alerts import Alerter
from flows.mlflow import records
from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.serving_state import settled_state
from flows.mlflow.store import open_store
from flows.mlflow.tracking import Tracker
from flows.summary import RunSummary, artifact_key, as_markdown
from flows.task_graph import side_by_side, task_graph
from flows.training import combined, trained
from pipeline.config import progress
from pipeline.dataset.assembly import assemble
from pipeline.fitting.budget import Budget
from pipeline.fitting.plan import MethodChoice, plan_for, suit_threads
from pipeline.fitting.tuning import Tuning
from pipeline.selection.leaderboard import features_needed, leaderboard_of, require_a_model
from pipeline.storage.atomic import write_json
from pipeline.storage.cleaning import SUMMARY
from pipeline.storage.job import Job


def run_stages(job: Job, choice: MethodChoice, tracker: Tracker) -> RunSummary:
    """The pipeline. Each call into `tasks` is a Prefect task, and `tasks` says which it follows."""
    registry = Registry(tracker.client, job.study.name, job.workspace)
    tables = tasks.ingest(job)
    design = settled_state(registry).experiment
    tested = tasks.read_experiment(job, registry, design) if design else None
    # Reading an A/B test may have ended it, and made its winner the champion.
    state = settled_state(registry)
    incumbent = records.incumbent(registry, state)
    recipe = incumbent.recipe if incumbent else None

    split = tasks.split_log(job, tables)
    graph = tasks.build_graph(job, split)
    dataset = assemble(job, split, graph, incumbent.objective if incumbent else "")
    plan = plan_for(job.study, dataset, choice, job.device)
    features = tasks.extract_features(job, tables, features_needed(dataset, plan, recipe))
    dataset = dataset.with_health(tasks.check_health(job, tables, features, records.history(registry)))
    dataset = tasks.record_periods(job, dataset, features)

    budget = _budget(job, choice.minutes) if choice.minutes else None
    with side_by_side(job.device, wanted=not (budget or dataset.profile.large) and suit_threads(dataset, plan.specs)):
        tuning = tasks.tune(job, dataset, plan.specs) if job.study.tuning.trials else Tuning()
        tracker.log_trials(dataset, plan.specs, tuning)
        ended = {run.label: tracker.logged(dataset, run) for run in trained(job, dataset, plan, tuning, recipe, budget)}
        runs = [ended[spec.label] for spec in plan.specs]
        require_a_model(runs)
        runs += [tracker.logged(dataset, run) for run in combined(job, dataset, plan, runs, budget)]
    rival = tracker.logged(dataset, tasks.train_incumbent(job, dataset, plan, recipe, runs)) if recipe else None

    board = leaderboard_of(plan, runs, rival)
    # Measuring takes little memory, and runs no code of a plug-in's.
    with side_by_side(job.device):
        results = tasks.evaluate(job, dataset, board)
    outcome = tasks.select_champion(job, results, board, incumbent, records.reads(registry))
    model = tasks.refit(job, outcome)
    report = tasks.report(job, outcome)
    return tasks.register(job, outcome, model, report, tracker, state, tested)


def _budget(job: Job, minutes: float) -> Budget:
    started = job.started.timestamp()
    return Budget(ends=started + 60 * minutes, preparing=sum(each["seconds"] for each in job.workspace.stages_run()))


def run_study(job: Job, choice: MethodChoice, dask: str | None, *, server_stops: bool = False) -> RunSummary:
    """The body of the flow. With `server_stops`, it ends only when Prefect's server has recorded every task."""
    with alerting(job):
        with tracking(job) as tracker, task_graph(dask, job.device, server_stops=server_stops):
            summary = run_stages(job, choice, tracker)
        if job.workspace.run:
            write_json(job.workspace.run / SUMMARY, summary)
    key, markdown = artifact_key(job.study.name, "verdict"), as_markdown(summary, tracker.report_page)
    create_markdown_artifact(markdown, key, f"The verdict on {job.study.name}")
    return summary


@contextmanager
def alerting(job: Job) -> Iterator[None]:
    """Raise an alert if the block fails."""
    alerter = Alerter.of(job.study)
    alerter.check_blocks()
    with alerter.on_failure():
        yield


@contextmanager
def tracking(job: Job) -> Iterator[Tracker]:
    """The MLflow run of the flow run in progress. Each names the other."""
    tags = {"prefect.flow_run_id": str(flow_run.id), "prefect.flow_run_name": str(flow_run.name)}
    tracker = retried(Tracker.start)(open_store(job.workspace), job, tags)
    with tracker.closing():
        create_link_artifact(
            tracker.page,
            "This run in MLflow",
            artifact_key(job.study.name, f"{job.command}-in-mlflow"),
            "This run in MLflow",
        )
        progress.results.info(f"This run in MLflow: {tracker.page}")
        yield tracker
