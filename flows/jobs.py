"""Checking and running a study now: what the command line and the Python API both call."""

import os
from functools import partial
from typing import Any

from flows.mlflow.location import store_uri
from flows.summary import CheckSummary, RunSummary, check_summary
from pipeline.config.study import Study
from pipeline.dataset.assembly import prepare_data
from pipeline.fitting.plan import MethodChoice, plan_methods
from pipeline.fitting.preflight import preflight
from pipeline.storage.job import Job, open_job
from pipeline.storage.workspace import Workspace
from pipeline.training.device import choose_device


def check(study: Study, workspace: Workspace, choice: MethodChoice) -> CheckSummary:
    with workspace.recording(study.name, "check") as recorded:
        dataset = prepare_data(Job(study, recorded))
    return check_summary(study, dataset, plan_methods(study, dataset.profile, choice).statuses)


def run(study: Study, workspace: Workspace, choice: MethodChoice, device: str, dask: str | None) -> RunSummary:
    """Run the flow in this process, on the user's Prefect server or on one started for the run."""
    from flows.servers import check_dask, prefect_api

    store_uri(workspace)
    check_dask(dask)
    with open_job(study, workspace, choose_device(device)) as job:
        preflight(job, choice)
        server_stops = not os.environ.get("PREFECT_API_URL")
        with prefect_api(workspace, meanwhile=partial(_warm_up, workspace)):
            from prefect import flow

            from flows.study_flow import FLOW_NAME, run_study

            # The job may hold frames and functions, so the parameters only describe it, as a deployment's would.
            @flow(name=FLOW_NAME, flow_run_name=job.run_name, persist_result=False)
            def run_now(study: str, methods: Any, overrides: Any, device: str, dask: str | None) -> RunSummary:
                return run_study(job, choice, dask, server_stops=server_stops)

            return run_now(study.origin, choice.only, study.overrides, device, dask)


def _warm_up(workspace: Workspace) -> None:
    """Importing the flow and creating the store take about as long as Prefect takes to start."""
    import flows.study_flow  # noqa: F401
    from flows.mlflow.store import open_store

    open_store(workspace)
