"""Starting Prefect's and MLflow's servers on loopback, unless the user has named their own."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from flows.environment import bypass_proxy_for_loopback
from flows.mlflow.location import ARTIFACTS, server_address, store_uri
from pipeline.config.addresses import redact_message
from pipeline.config.errors import InputError
from pipeline.storage.workspace import Workspace

HOST = "127.0.0.1"
# What another process imports first, so that a `flows.py` in its working folder does not hide this package.
DEPLOYED_MODULE = "recause.deployed"
# The folder within a workspace from which Prefect serves its UI.
PREFECT_UI_COPY = "prefect/ui"

_ANY_PORT = 0
_START_SECONDS = 180
_POLL_SECONDS = 0.1
_FLUSH_SECONDS = 10
_STOP_SECONDS = 15
# Prefect's services that are switched off in a server that only records one run.
_SERVICES_FOR_DEPLOYMENTS = (
    "SCHEDULER",
    "LATE_RUNS",
    "FOREMAN",
    "CANCELLATION_CLEANUP",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
)

log = logging.getLogger("recause")


class PrefectApi(NamedTuple):
    """A Prefect server that answers.

    Attributes:
        is_ours: Whether recause started it. If so, it stops when the block that started it ends.
    """

    url: str
    is_ours: bool


class _ServerProgram(NamedTuple):
    """How to start a server.

    Attributes:
        name: What messages and its log file call it.
        command: A module's name or a script's path, and then its arguments.
        variables: What is added to its environment.
        health_url: The address that answers once it is ready.
    """

    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    health_url: str


def configured_prefect_url() -> str | None:
    """Return the URL in PREFECT_API_URL or else in the user's Prefect profile, whether or not a server answers."""
    from prefect.settings import Settings

    return Settings().api.url


def find_users_prefect() -> str | None:
    """Return the URL of the user's own Prefect server, or None if they have none that answers.

    A profile often names a server that is started only now and then, so one that does not answer is passed over.

    Raises:
        InputError: PREFECT_API_URL is set, and no server answers there.
    """
    bypass_proxy_for_loopback()
    url = configured_prefect_url()
    if not url:
        return None
    problem = _problem_with_prefect(url)
    if problem is None:
        return url
    if os.environ.get("PREFECT_API_URL"):
        raise InputError(f"No Prefect server answers at PREFECT_API_URL ({problem}). Start it, or unset the variable.")
    log.warning(f"No server answers at the address in your Prefect profile ({problem}). Using the workspace's.")
    return None


@contextmanager
def prefect_api(
    workspace: Workspace, *, lasting_on: int | None = None, meanwhile: Callable[[], object] | None = None
) -> Iterator[PrefectApi]:
    """Yield a Prefect server, which Prefect's clients use while the block lasts.

    It is the user's if they have one. Otherwise a server is started on the workspace's database, which any number of
    servers may share.

    Args:
        workspace: Where a server that is started keeps its database and its log.
        lasting_on: The preferred port for a long-lived server, with a scheduler and a UI. With None, the server has
            neither, takes any free port, and only records one run.
        meanwhile: Work to do while the server starts. It is skipped if the user has a server.
    """
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with ExitStack() as stack:
        url = find_users_prefect()
        is_ours = url is None
        if url is None:
            # Starting migrates the database, which two servers must not do at once.
            with workspace.lock("prefect"):
                url = stack.enter_context(_run_prefect_server(workspace, lasting_on, meanwhile))
            # Child processes, such as Dask's workers, find the server by this.
            os.environ["PREFECT_API_URL"] = url
            stack.callback(os.environ.pop, "PREFECT_API_URL")
        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        yield PrefectApi(url, is_ours)


@contextmanager
def mlflow_ui(workspace: Workspace, port: int) -> Iterator[str]:
    """Yield the URL of MLflow's UI for the workspace. A UI server runs for the block, unless the store is a server.

    MLflow refuses the pages of other sites without our help, by their `Host` and `Origin`.
    """
    store = store_uri(workspace)
    address = server_address(store)
    if address:
        yield address
        return

    port = _free_port(port)
    url = f"http://{HOST}:{port}"
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(workspace.root / ARTIFACTS)]
    # The store's URI may hold a password, so it must not be in the command.
    variables = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    program = _ServerProgram(name="mlflow", command=command, variables=variables, health_url=f"{url}/health")
    with _run_server(program, workspace.root):
        yield url


def check_dask(dask: str | None) -> None:
    """Raise an `InputError` if Dask is not installed, or if that cluster's workers could not reach Prefect's server."""
    if not dask:
        return
    if not find_spec("prefect_dask"):
        raise InputError("--dask needs the `dask` extra: in the checkout, run pip install '.[dask]'.")
    if dask == "local" or find_users_prefect():
        return
    url = dask if "//" in dask else f"//{dask}"
    if urlsplit(url).hostname not in (HOST, "localhost"):
        raise InputError(
            "Workers on other machines cannot reach a Prefect server started for one run. Set PREFECT_API_URL."
        )


def _problem_with_prefect(url: str) -> str | None:
    """Return why the Prefect server at this URL does not answer, or None if it does."""
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}), get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error is None:
        return None
    return redact_message(str(error) or type(error).__name__, url)


@contextmanager
def _run_prefect_server(
    workspace: Workspace, lasting_on: int | None, meanwhile: Callable[[], object] | None
) -> Iterator[str]:
    """Run a Prefect server on the workspace's database while the block lasts, and yield the URL of its API."""
    port = _free_port(lasting_on or _ANY_PORT)
    url = f"http://{HOST}:{port}/api"
    script = Path(__file__).with_name("local_prefect.py")
    program = _ServerProgram(
        name="prefect",
        command=[str(script), HOST, str(port)],
        variables=_prefect_variables(workspace, url, is_for_one_run=lasting_on is None),
        health_url=f"{url}/health",
    )
    with _run_server(program, workspace.root, meanwhile):
        try:
            yield url
        finally:
            _flush_logs_and_events()


def _prefect_variables(workspace: Workspace, url: str, *, is_for_one_run: bool) -> dict[str, str]:
    from prefect.settings import Settings

    # Only the server gets this PREFECT_HOME. In this process it would hide the user's profile.
    home = os.environ.get("PREFECT_HOME") or str(workspace.root / "prefect")
    # Prefect serves a copy of its UI, which by default it makes in site-packages, or goes without if it may not.
    ui_folder = Settings().server.ui.static_directory or workspace.root / PREFECT_UI_COPY
    variables = {
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_HOME": home,
        "PREFECT_UI_STATIC_DIRECTORY": str(ui_folder),
    }
    if is_for_one_run:
        variables["PREFECT_SERVER_UI_ENABLED"] = "false"
        for service in _SERVICES_FOR_DEPLOYMENTS:
            variables[f"PREFECT_SERVER_SERVICES_{service}_ENABLED"] = "false"
        # The types of block are for the UI's forms. A saved block brings its own.
        variables["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        # Even so, Prefect would import all its integrations to see whether those types have changed.
        variables["PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION"] = "false"
    return variables


def _flush_logs_and_events() -> None:
    """Wait for Prefect's logs and events, which travel in the background and would be lost with the server."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler

    # Flushing waits only on a thread without an event loop, and a notebook's main thread has one.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(APILogHandler().flush)
        thread.submit(EventsWorker.drain_all, _FLUSH_SECONDS)


def _free_port(preferred: int) -> int:
    """Return the preferred port, or any other if that is taken."""
    try:
        probe = socket.create_server((HOST, preferred))
    except OSError:
        probe = socket.create_server((HOST, _ANY_PORT))
    with probe:
        return probe.getsockname()[1]


@contextmanager
def _run_server(program: _ServerProgram, folder: Path, meanwhile: Callable[[], object] | None = None) -> Iterator[None]:
    """Run a server in `folder` while the block lasts. The block starts once the server answers."""
    log_file = folder / f"{program.name}-server.log"
    server = _start_process(program, folder, log_file)
    # A server that has not answered yet has nothing to finish.
    grace_seconds = 0
    try:
        if meanwhile is not None:
            meanwhile()
        deadline = time.monotonic() + _START_SECONDS
        while not _is_answering(program.health_url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"The {program.name} server did not start. See {log_file}.")
            time.sleep(_POLL_SECONDS)
        grace_seconds = _STOP_SECONDS
        yield
    finally:
        _stop_process(server, grace_seconds)


def _start_process(program: _ServerProgram, folder: Path, log_file: Path) -> psutil.Popen:
    """Start the server through `tether.py`, so that it cannot outlive this process."""
    tether = Path(__file__).with_name("tether.py")
    with log_file.open("ab") as output:
        return psutil.Popen(
            [sys.executable, "-P", str(tether), *program.command],
            stdin=subprocess.PIPE,
            # Ctrl-C must not stop it before this process has sent it all that is left to send.
            start_new_session=True,
            stdout=output,
            stderr=output,
            env=os.environ | program.variables,
            cwd=folder,
        )


def _stop_process(server: psutil.Popen, grace_seconds: float) -> None:
    """Ask the server and its children to stop, and kill those that have not done so in time."""
    with server.stdin, suppress(psutil.NoSuchProcess):
        processes = [*server.children(recursive=True), server]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        _, still_alive = psutil.wait_procs(processes, timeout=grace_seconds)
        for process in still_alive:
            process.kill()
    server.wait()


def _is_answering(url: str) -> bool:
    # `recause check` imports this module, and does without httpx.
    import httpx

    try:
        # The server speaks plain HTTP, and loading the certificates for each poll would take most of a core.
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
