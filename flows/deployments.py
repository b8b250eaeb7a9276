"""A study as a Prefect deployment: serving it, and starting a run of it."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.types.entrypoint import EntrypointType

from flows.servers import prefect_api
from flows.study_flow import FLOW_NAME, WORKSPACE_VARIABLE, run_study
from pipeline.config.errors import InputError
from pipeline.storage.workspace import Workspace, write_json

log = logging.getLogger("recause")


def serve_study(
    name: str, parameters: Mapping[str, Any], workspace: Workspace, cron: str | None, timezone: str, port: int
) -> None:
    """Serve until interrupted. One run is in progress at a time, and the others queue."""
    try:
        if cron:
            CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"'{cron}' in '{timezone}' is no schedule. Try --cron '0 3 * * *' --timezone Europe/Paris."
        ) from None
    serving = workspace.lock(f"schedule-{name}")
    try:
        serving.acquire(timeout=0)
    except Timeout:
        raise InputError(f"'{name}' is already being served from this workspace.") from None
    _address_file(workspace, name).unlink(missing_ok=True)
    os.environ[WORKSPACE_VARIABLE] = str(workspace.root)
    with serving, prefect_api(workspace, lasting_on=port) as url:
        write_json(_address_file(workspace, name), {"format": 1, "api": url})
        log.info("Serving the deployment %s/%s at %s. Press Ctrl-C to stop.", FLOW_NAME, name, url)
        run_study.serve(
            name,
            schedule=Cron(cron, timezone=timezone) if cron else None,
            parameters=dict(parameters),
            limit=1,
            print_starting_message=False,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )


def trigger(name: str, parameters: Mapping[str, Any], workspace: Workspace, *, wait: bool) -> dict[str, str]:
    """Start a run of a served study, with these parameters in place of its own."""
    with _api_serving(workspace, name):
        try:
            run: Any = run_deployment(
                f"{FLOW_NAME}/{name}", parameters=dict(parameters), timeout=None if wait else 0, poll_interval=1
            )
        except ObjectNotFound:
            raise InputError(f"There is no deployment '{name}'. Start one with `recause schedule STUDY`.") from None
    if wait and not run.state.is_completed():
        raise ChildProcessError(f"The run {run.name} ended as {run.state.name}: {run.state.message}")
    return {"id": str(run.id), "name": run.name, "state": run.state.name}


def _address_file(workspace: Workspace, name: str) -> Path:
    return workspace.root / "schedules" / f"{name}.json"


@contextmanager
def _api_serving(workspace: Workspace, name: str) -> Iterator[None]:
    if os.environ.get("PREFECT_API_URL"):
        with prefect_api(workspace):
            yield
        return
    # The lock tells a live server from an address left by a crash, or copied from another workspace.
    try:
        with workspace.lock(f"schedule-{name}").acquire(timeout=0):
            raise InputError(f"Nothing is serving '{name}' from this workspace. Start `recause schedule STUDY` first.")
    except Timeout:
        pass
    if not _address_file(workspace, name).exists():
        raise InputError(f"The server for '{name}' is still starting. Try again in a moment.")
    with temporary_settings(
        {PREFECT_API_URL: json.loads(_address_file(workspace, name).read_text(encoding="utf-8"))["api"]}
    ):
        yield
