"""Watching a served study's runs from outside, since one that is killed can tell nobody."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import TERMINAL_STATES, FlowRun, State, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from flows.alerts import ALERTED_TAG, FAILED, Alerter, mark_as_alerted
from flows.deployed_flows import is_alive
from flows.servers import REFRESH_FLOW, RUN_FLOW
from pipeline.storage.workspace import Workspace

POLL_SECONDS = 2
_LAST_LOOK_SECONDS = 4
_LATEST_RUNS = 50
_IN_PROGRESS = (StateType.PENDING, StateType.RUNNING, StateType.CANCELLING)
# A crash from before this schedule started is still worth an alert for this long, if it has had none.
_RECENT = timedelta(days=1)


def describe_outcome(run: FlowRun) -> str:
    message = " ".join(str(run.state and run.state.message).split())
    return f"The run {run.name} ended as {run.state_name}: {message}"


class RunWatcher:
    """Prints a line for each run or refresh of a study that ends, and raises the alert of one that crashed.

    Prefect's runner marks a run as crashed when its process dies. Nobody does that for the runs of an earlier schedule
    that was killed, so those that are in progress when the watcher is made are followed here. It must therefore be
    made before any runner starts.

    Args:
        name: The study's name, which its deployments have too.
        workspace: The workspace in which its runs work.
        alerter: Gives the study's alerter as it is at the time.
    """

    def __init__(self, name: str, workspace: Workspace, alerter: Callable[[], Alerter]) -> None:
        self._name = name
        self._workspace = workspace
        self._alerter = alerter
        self._inherited = {run.id for run in self._latest_runs(_IN_PROGRESS)}
        self._printed = {run.id for run in self._latest_runs(TERMINAL_STATES)}
        self._alerted: set[UUID] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look every few seconds while the block lasts, and once more when it ends."""
        stop = threading.Event()

        def watch() -> None:
            stopping = False
            while not stopping:
                stopping = stop.wait(POLL_SECONDS)
                # The server may be restarting, and someone may delete a run at any time.
                with suppress(httpx.HTTPError, ObjectNotFound):
                    self.look()

        # The context holds Prefect's settings, and so the server's address.
        thread = threading.Thread(target=copy_context().run, args=[watch], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_LAST_LOOK_SECONDS)

    def look(self) -> None:
        """Deal with the runs that have ended or died since the last look."""
        if self._inherited:
            self._end_dead_runs()
        ended = self._latest_runs(TERMINAL_STATES)
        for run in reversed(ended):
            if run.id not in self._printed:
                print(f"{_end_of(run):%Y-%m-%d %H:%M:%S} {describe_outcome(run)}", flush=True)
                self._printed.add(run.id)
            if _needs_alert(run):
                self._alert(run)
        self._printed = {run.id for run in ended}

    def _end_dead_runs(self) -> None:
        """A run's process may outlive its schedule, and is then left to finish."""
        # The states are read after the locks, so that a run which finishes in between is not taken for a dead one.
        gone = {run_id for run_id in self._inherited if not is_alive(self._workspace, run_id)}
        for run in self._latest_runs(_IN_PROGRESS):
            if run.id not in gone:
                continue
            if run.state_type == StateType.CANCELLING:
                state: State[None] = Cancelled()
            else:
                state = Crashed(message="Its process is gone, as is the schedule that started it.")
            with get_client(sync_client=True) as client:
                client.set_flow_run_state(run.id, state, force=True)
        self._inherited -= gone

    def _alert(self, run: FlowRun) -> None:
        """If the server does not take the run's mark, only that is tried again."""
        if run.id not in self._alerted:
            self._alerter().send(FAILED, describe_outcome(run))
            self._alerted.add(run.id)
        mark_as_alerted(run.id)

    def _latest_runs(self, states: Iterable[StateType]) -> list[FlowRun]:
        """Return the study's runs and refreshes in these states, the newest first."""
        with get_client(sync_client=True) as client:
            return client.read_flow_runs(
                flow_filter=FlowFilter.model_validate({"name": {"any_": [RUN_FLOW, REFRESH_FLOW]}}),
                deployment_filter=DeploymentFilter.model_validate({"name": {"any_": [self._name]}}),
                flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": list(states)}}}),
                sort=FlowRunSort.EXPECTED_START_TIME_DESC,
                limit=_LATEST_RUNS,
            )


def _needs_alert(run: FlowRun) -> bool:
    """A run that failed has raised its own alert, and one that was cancelled needs none."""
    if run.state_type != StateType.CRASHED or ALERTED_TAG in run.tags:
        return False
    return datetime.now(UTC) - _end_of(run) < _RECENT


def _end_of(run: FlowRun) -> datetime:
    """A run that never started has no `end_time`, so this goes by its last state."""
    assert run.state is not None
    return run.state.timestamp
