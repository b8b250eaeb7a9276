"""The Prefect flow: a study from its files to the registry."""

import os
import time
from collections.abc import Sequence
from typing import Literal

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from flows.jobs import open_job
from flows.mlflow.registration import register
from flows.mlflow.registry import Registry
from flows.mlflow.store import open_store
from flows.mlflow.tracking import Tracker
from flows.summary import Summary, as_markdown, run_summary
from flows.tasks import retried, spreading, step
from pipeline.config.study_file import load_study
from pipeline.dataset.assembly import prepare_data
from pipeline.features.stage import with_features
from pipeline.fitting.plan import plan_methods
from pipeline.report.page import FILE_NAME as REPORT
from pipeline.report.page import write_report
from pipeline.selection.leaderboard import features_needed, train_field
from pipeline.selection.outcome import judge_field
from pipeline.selection.refit import refit
from pipeline.storage.cleaning import SUMMARY
from pipeline.storage.job import Job
from pipeline.storage.workspace import Workspace, write_json

FLOW_NAME = "recause"
# Not a parameter: runs that were queued before a workspace was copied must not write to the original.
WORKSPACE_VARIABLE = "RECAUSE_WORKSPACE"


def run_stages(job: Job, methods: Sequence[str] | None, dask: str | None) -> Summary:
    store = open_store(job.workspace)
    tracker = retried(Tracker.start, store, job)
    with tracker.closing(), spreading(dask) as spread:
        sitting = retried(Registry(store, job.study.name).sitting)
        recipe = sitting.recipe if sitting else None

        dataset = step(prepare_data, job)
        plan = plan_methods(job.study, dataset.profile, methods)
        dataset = with_features(job, dataset, features_needed(dataset, plan, recipe), spread)
        field = train_field(job, dataset, plan, recipe, spread)
        outcome = judge_field(job, dataset, field, sitting, spread)
        model = step(refit, job, dataset, outcome.winner)
        report = step(write_report, job, outcome)

        started = time.perf_counter()
        retried(tracker.log_outcome, job, outcome, report.folder / REPORT)
        champion = retried(register, job, outcome, model, tracker)
        summary = run_summary(job, outcome, report, champion, time.perf_counter() - started)

    if job.workspace.run:
        write_json(job.workspace.run / SUMMARY, summary)
    create_markdown_artifact(as_markdown(summary), description=f"The verdict on {job.study.name}")
    return summary


def run_job(job: Job, methods: Sequence[str] | None, dask: str | None) -> Summary:
    """Run the flow now, on a job that is already open."""

    @flow(name=FLOW_NAME, flow_run_name=job.study.name, persist_result=False)
    def run_now() -> Summary:
        return run_stages(job, methods, dask)

    return run_now()


@flow(name=FLOW_NAME, persist_result=False)
def run_study(
    study: str,
    methods: list[str] | None = None,
    overrides: list[str] | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dask: str | None = None,
) -> Summary:
    """Compare recommenders on a log, and register the winner.

    Args:
        study: The path of the study file.
        methods: Labels or built-in names to run in place of the study's own.
        overrides: Changes to the study, each as key=value.
        device: Where to train.
        dask: The address of a Dask scheduler, or "local".
    """
    workspace = Workspace.open(os.environ.get(WORKSPACE_VARIABLE, "workspace"))
    with open_job(load_study(study, overrides or ()), workspace, device) as job:
        return run_stages(job, methods or None, dask)
