"""The main flow: a study from its files to the registry."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flows import tasks
from flows.alerts import Alerter
from flows.mlflow import records
from flows.mlflow.registry import Registry
from flows.mlflow.serving_state import settle_state
from flows.mlflow.store import open_store
from flows.mlflow.tracking import Tracker
from flows.orchestrator import current_orchestrator
from flows.summary import RefreshSummary, RunSummary, artifact_key, render_markdown
from pipeline.config import progress
from pipeline.config.study import Study
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.plan import MethodChoice
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.trials import Tuning
from pipeline.health.check import Health
from pipeline.running import steps
from pipeline.running.comparison import EarlierRuns, RunListener, compare_methods
from pipeline.running.runner import Runner
from pipeline.running.study_run import StudyRun
from pipeline.selection.method_runs import MethodRun
from pipeline.storage.atomic import write_json
from pipeline.storage.cleaning import SUMMARY
from pipeline.storage.workspace import Workspace


def run_study(study_run: StudyRun, choice: MethodChoice, dask: str | None, *, server_stops: bool = False) -> RunSummary:
    """Compare the methods, register the winner and publish the verdict. This is the body of the flow.

    `Orchestrator.open_runner` describes `dask` and `server_stops`.
    """
    orchestrator = current_orchestrator()
    study = study_run.study
    with alerting_on_failure(study):
        with (
            track_in_mlflow(study_run) as tracker,
            orchestrator.open_runner(dask, study_run.device, server_stops=server_stops) as runner,
        ):
            summary = run_stages(runner, study_run, choice, tracker)
        save_summary(study_run.workspace, summary)

    orchestrator.publish_markdown(
        key=artifact_key(study.name, "verdict"),
        markdown=render_markdown(summary, tracker.report_page),
        description=f"The verdict on {study.name}",
    )
    return summary


def run_stages(runner: Runner, study_run: StudyRun, choice: MethodChoice, tracker: Tracker) -> RunSummary:
    """Read what earlier runs left in the registry, run the pipeline's steps, and register the winner.

    `compare_methods` lists the steps between ingesting and refitting.
    """
    study = study_run.study
    workspace = study_run.workspace
    registry = Registry(tracker.client, study.name, workspace)

    tables = runner.run(steps.ingest, study, workspace, runner.run_pieces)

    state = settle_state(registry)
    experiment_result = None
    if state.experiment:
        experiment_result = runner.run(tasks.read_experiment, study_run, registry, state.experiment)
        # That may have ended the experiment, and made its winner the champion.
        state = settle_state(registry)

    incumbent = records.load_incumbent(registry, state)
    earlier_runs = EarlierRuns(incumbent, records.load_data_history(registry), records.load_test_reads(registry))
    listener = TrackingListener(study_run, tracker)
    outcome = compare_methods(runner, study_run, choice, tables, earlier_runs, listener)

    model = runner.run(steps.refit, workspace, outcome)
    report = runner.run(steps.report, study, workspace, outcome)
    return runner.run(tasks.register, study_run, outcome, model, report, tracker, state, experiment_result)


@dataclass(frozen=True)
class TrackingListener(RunListener):
    """Gives MLflow each trial and model as it ends, and raises the alert of broken data."""

    study_run: StudyRun
    tracker: Tracker

    def health_checked(self, health: Health) -> None:
        tasks.alert_if_severe(self.study_run, health.findings)

    def tuned(self, dataset: Dataset, specs: Sequence[MethodSpec], tuning: Tuning) -> None:
        self.tracker.log_trials(dataset, specs, tuning)

    def trained(self, dataset: Dataset, run: MethodRun) -> None:
        self.tracker.log_method(dataset, run)


@contextmanager
def alerting_on_failure(study: Study) -> Iterator[None]:
    """Raise an alert if the block fails. First warn of any notification block that could not deliver it."""
    alerter = Alerter.from_study(study)
    current_orchestrator().check_blocks(alerter.blocks)
    with alerter.on_failure():
        yield


@contextmanager
def track_in_mlflow(study_run: StudyRun) -> Iterator[Tracker]:
    """Yield a new MLflow run for the flow run in progress, and end it with the block. Each refers to the other."""
    orchestrator = current_orchestrator()
    client = open_store(study_run.workspace)
    tracker = Tracker.start(client, study_run, orchestrator.flow_run_tags())
    with tracker.closing():
        key = artifact_key(study_run.study.name, f"{study_run.command}-in-mlflow")
        orchestrator.publish_link(key, tracker.page, "This run in MLflow")
        progress.results.info(f"This run in MLflow: {tracker.page}")
        yield tracker


def save_summary(workspace: Workspace, summary: RunSummary | RefreshSummary) -> None:
    """Write the summary into the folder of the run in progress, if the workspace is recording one."""
    if workspace.run:
        write_json(workspace.run / SUMMARY, summary)
