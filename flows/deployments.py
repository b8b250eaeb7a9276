"""A study as Prefect deployments: serving them, and starting a run of one."""

import asyncio
import json
import logging
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout
from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.types.entrypoint import EntrypointType

from flows.alerts import Alerter
from flows.deployed_flows import SECRETS_VARIABLE, SUMMARY_ARTIFACT, WORKSPACE_VARIABLE, refresh_study, run_study
from flows.run_watcher import POLL_SECONDS, RunWatcher, describe_outcome
from flows.servers import DEPLOYED_MODULE, prefect_api, users_prefect
from pipeline.config.addresses import public_scheduler, server_link
from pipeline.config.errors import InputError
from pipeline.config.study_file import load_study, public_override
from pipeline.storage.atomic import read_json, write_json
from pipeline.storage.workspace import Workspace

log = logging.getLogger("recause")


class Crons(NamedTuple):
    """When to run and when to refresh. Without a cron, that happens only when it is triggered."""

    run: str | None
    refresh: str | None
    timezone: str


def serve_study(name: str, parameters: Mapping[str, Any], workspace: Workspace, crons: Crons, port: int) -> None:
    """Serve a study's run and its refresh until interrupted. One of each is in progress at a time."""
    for cron in filter(None, (crons.run, crons.refresh)):
        try:
            CronSchedule(cron=cron, timezone=crons.timezone)
        except ValueError:
            raise InputError(
                f"'{cron}' in '{crons.timezone}' is no schedule. Try --cron '0 3 * * *' --timezone Europe/Paris."
            ) from None
    serving = workspace.lock(f"schedule-{name}")
    try:
        serving.acquire(timeout=0)
    except Timeout:
        raise InputError(f"'{name}' is already being served from this workspace.") from None
    _address_file(workspace, name).unlink(missing_ok=True)
    os.environ[WORKSPACE_VARIABLE] = str(workspace.root)
    alerter = _current_alerter(parameters["study"], parameters.get("overrides", ()))
    parameters, secrets = _public_parameters(parameters)
    os.environ[SECRETS_VARIABLE] = json.dumps(secrets)
    with serving, prefect_api(workspace, lasting_on=port) as (url, _):
        write_json(_address_file(workspace, name), {"format": 1, "api": server_link(url)})
        served = f"{run_study.name}/{name} and {refresh_study.name}/{name}"
        log.info(f"Serving {served} at {server_link(url)}. Press Ctrl-C to stop.")
        runners = []
        for flow, when in ((run_study, crons.run), (refresh_study, crons.refresh)):
            deployment: Any = flow.to_deployment(
                name,
                schedule=Cron(when, timezone=crons.timezone) if when else None,
                parameters={key: value for key, value in parameters.items() if key in flow.parameters.properties},
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            deployment.entrypoint = f"{DEPLOYED_MODULE}.{flow.fn.__name__}"
            # Each has a runner of its own, so that queued runs cannot take the refresh's place.
            runners.append(Runner(limit=1, query_seconds=POLL_SECONDS, pause_on_shutdown=True))
            runners[-1].add_deployment(deployment)
        with RunWatcher(name, workspace, alerter).watching(), suppress(KeyboardInterrupt):
            asyncio.run(_side_by_side(runners))


def _current_alerter(study_file: str, overrides: Sequence[str]) -> Callable[[], Alerter]:
    """Return a function that reads the study's blocks afresh, as each run does, or else gives those that it has now."""
    at_start = Alerter.of(load_study(study_file, overrides))

    def current() -> Alerter:
        try:
            return Alerter.of(load_study(study_file, overrides))
        except InputError:
            return at_start

    return current


def _public_parameters(parameters: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the parameters as Prefect may store them, and for each address in them what its public form stands for."""
    stored = dict(parameters)
    secrets: dict[str, str] = {}
    if overrides := parameters.get("overrides"):
        stored["overrides"] = [public_override(override) for override in overrides]
        secrets.update(zip(stored["overrides"], overrides, strict=True))
    if dask := parameters.get("dask"):
        stored["dask"] = public_scheduler(dask)
        secrets[stored["dask"]] = dask
    return stored, secrets


async def _side_by_side(runners: list[Runner]) -> None:
    def stop_all(*_: object) -> None:
        for runner in runners:
            runner.handle_sigterm()

    async with asyncio.TaskGroup() as group:
        for runner in runners:
            group.create_task(runner.start())
        # By the end of this pause each runner has claimed SIGTERM, to stop itself alone.
        await asyncio.sleep(0)
        signal.signal(signal.SIGTERM, stop_all)


def trigger(
    name: str, parameters: Mapping[str, Any], workspace: Workspace, *, wait: bool, refresh: bool
) -> dict[str, Any]:
    """Start a run or a refresh of a served study, with these parameters in place of its own.

    With `wait`, the result also has its `summary`.
    """
    flow = refresh_study if refresh else run_study
    if odd := parameters.keys() - flow.parameters.properties.keys():
        raise InputError(f"A refresh trains nothing, and takes no --{min(odd)}.")
    with _api_serving(workspace, name):
        try:
            served, timeout = f"{flow.name}/{name}", None if wait else 0
            run: Any = run_deployment(served, parameters=dict(parameters), timeout=timeout, poll_interval=1)
        except ObjectNotFound:
            raise InputError(f"There is no deployment '{name}'. Start one with `recause schedule STUDY`.") from None
        started = {"id": str(run.id), "name": run.name, "state": run.state.name}
        if not wait:
            return started
        if not run.state.is_completed():
            raise ChildProcessError(describe_outcome(run))
        of_the_run = {"flow_run_id": {"any_": [run.id]}, "type": {"any_": [SUMMARY_ARTIFACT]}}
        wanted = ArtifactFilter.model_validate(of_the_run)
        with get_client(sync_client=True) as client:
            return started | {"summary": json.loads(str(client.read_artifacts(artifact_filter=wanted)[0].data))}


def _address_file(workspace: Workspace, name: str) -> Path:
    return workspace.root / "schedules" / f"{name}.json"


@contextmanager
def _api_serving(workspace: Workspace, name: str) -> Iterator[None]:
    if url := users_prefect():
        with temporary_settings({PREFECT_API_URL: url}):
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
    with temporary_settings({PREFECT_API_URL: read_json(_address_file(workspace, name))["api"]}):
        yield
