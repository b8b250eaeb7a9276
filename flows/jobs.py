"""Checking and running a study: what the command line and the Python API both call."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from filelock import Timeout

from flows.summary import Summary, check_summary
from pipeline.config.study import Study
from pipeline.dataset.assembly import prepare_data
from pipeline.fitting.plan import plan_methods
from pipeline.storage.job import Job
from pipeline.storage.workspace import Workspace
from pipeline.training.device import choose_device

log = logging.getLogger("recause")


@contextmanager
def open_job(study: Study, workspace: Workspace, device: str) -> Iterator[Job]:
    """Wait for any other run of this study in this workspace, then start the record of a new one."""
    device = choose_device(device)
    turn = workspace.lock(f"study-{study.name}")
    try:
        turn.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another run of '%s' to end ...", study.name)
        turn.acquire()
    try:
        with workspace.recording(study.name) as recorded:
            yield Job(study, recorded, device)
    finally:
        turn.release()


def check(study: Study, workspace: Workspace, methods: Sequence[str] | None = None) -> Summary:
    with workspace.recording(study.name, "check") as recorded:
        dataset = prepare_data(Job(study, recorded))
    return check_summary(study, dataset, plan_methods(study, dataset.profile, methods).statuses)


def run(
    study: Study,
    workspace: Workspace,
    methods: Sequence[str] | None = None,
    device: str = "auto",
    dask: str | None = None,
) -> Summary:
    with open_job(study, workspace, device) as job:
        # Mistakes in the study surface here, before any server starts. The flow reuses these stages.
        plan_methods(study, prepare_data(job).profile, methods)

        from flows.servers import check_dask, prefect_api, store_uri

        store_uri(workspace)
        check_dask(dask)
        with prefect_api(workspace, meanwhile=partial(_warm_up, workspace)):
            from flows.study_flow import run_job

            return run_job(job, methods, dask)


def _warm_up(workspace: Workspace) -> None:
    """Importing the flow and creating the store take about as long as Prefect takes to start."""
    import flows.study_flow  # noqa: F401
    from flows.mlflow.store import open_store

    open_store(workspace)
