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

import httpx
import psutil

from flows.mlflow.location import ARTIFACTS, server_address
from flows.proxies import bypass_for_loopback
from pipeline.config.addresses import without_secrets
from pipeline.config.errors import InputError
from pipeline.storage.workspace import Workspace

HOST = "127.0.0.1"
# What another process imports first, so that a `flows.py` in its working folder does not hide this package.
DEPLOYED_MODULE = "recause.deployed"
RUN_FLOW, REFRESH_FLOW = "recause", "recause-refresh"
PREFECT_UI_COPY = "prefect/ui"
_START_SECONDS, _FLUSH_SECONDS = 180, 10
_ONLY_FOR_DEPLOYMENTS = (
    "SCHEDULER",
    "LATE_RUNS",
    "FOREMAN",
    "CANCELLATION_CLEANUP",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
)

log = logging.getLogger("recause")


def configured_prefect() -> str | None:
    """The URL in PREFECT_API_URL or else in the user's Prefect profile, whether or not a server answers there."""
    from prefect.settings import Settings

    return Settings().api.url


def users_prefect() -> str | None:
    """The URL of the user's own Prefect server, from PREFECT_API_URL or else from their Prefect profile.

    A profile often names a server that is started only now and then, so one that does not answer is passed over.
    """
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    bypass_for_loopback()
    if not (url := configured_prefect()):
        return None
    with temporary_settings({PREFECT_API_URL: url}), get_client(sync_client=True) as client:
        problem = (error := client.api_healthcheck()) and without_secrets(str(error) or type(error).__name__, url)
    if problem and os.environ.get("PREFECT_API_URL"):
        raise InputError(f"No Prefect server answers at PREFECT_API_URL ({problem}). Start it, or unset the variable.")
    if problem:
        log.warning(f"No server answers at the address in your Prefect profile ({problem}). Using the workspace's.")
    return None if problem else url


class PrefectApi(NamedTuple):
    """A server that `is_ours` stops when the block that started it ends."""

    url: str
    is_ours: bool


@contextmanager
def prefect_api(
    workspace: Workspace, *, lasting_on: int | None = None, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[PrefectApi]:
    """A Prefect server, which Prefect's clients use while the block lasts.

    It is the user's if they have one. Otherwise a server is started on the workspace's database, which any number
    may share: with a port in `lasting_on` it has a scheduler and a UI, and else it only records one run.
    `meanwhile` is called while it starts.
    """
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with ExitStack() as stack:
        url = theirs = users_prefect()
        if url is None:
            # Starting migrates the database, which two servers must not do at once.
            with workspace.lock("prefect"):
                url = stack.enter_context(_prefect_server(workspace, lasting_on, meanwhile))
            os.environ["PREFECT_API_URL"] = url
            stack.callback(os.environ.pop, "PREFECT_API_URL")
        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        yield PrefectApi(url, theirs is None)


@contextmanager
def _prefect_server(workspace: Workspace, lasting_on: int | None, meanwhile: Callable[[], object]) -> Iterator[str]:
    from prefect.settings import Settings

    port = _free_port(lasting_on or 0)
    url = f"http://{HOST}:{port}/api"
    command = [str(Path(__file__).with_name("local_prefect.py")), HOST, str(port)]
    # Only the server gets this home. In this process it would hide the user's profile.
    home = os.environ.get("PREFECT_HOME") or str(workspace.root / "prefect")
    settings = {"PREFECT_API_URL": url, "PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_HOME": home}
    # Prefect serves a copy of its UI, which by default it makes in site-packages, or goes without if it may not.
    static_directory = Settings().server.ui.static_directory or workspace.root / PREFECT_UI_COPY
    settings["PREFECT_UI_STATIC_DIRECTORY"] = str(static_directory)
    if lasting_on is None:
        settings["PREFECT_SERVER_UI_ENABLED"] = "false"
        settings |= {f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _ONLY_FOR_DEPLOYMENTS}
        # The types of block are for the UI's forms. A saved block brings its own.
        settings["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
    with _serving(workspace, "prefect", command, f"{url}/health", settings, meanwhile):
        try:
            yield url
        finally:
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogHandler

            # Logs and events travel in the background, and would be lost with the server. Flushing waits for them
            # only on a thread without an event loop, and a notebook's main thread has one.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(APILogHandler().flush)
                thread.submit(EventsWorker.drain_all, _FLUSH_SECONDS)


@contextmanager
def mlflow_ui(workspace: Workspace, store: str, port: int) -> Iterator[str]:
    """The URL of MLflow's UI on a store. MLflow itself refuses other sites, by their `Host` and `Origin`."""
    if address := server_address(store):
        yield address
        return
    port = _free_port(port)
    url = f"http://{HOST}:{port}"
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(workspace.root / ARTIFACTS)]
    # In the environment, since a store's URI may hold a password.
    settings = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with _serving(workspace, "mlflow", command, f"{url}/health", settings):
        yield url


def check_dask(dask: str | None) -> None:
    if dask and not find_spec("prefect_dask"):
        raise InputError("--dask needs the `dask` extra: in the checkout, run pip install '.[dask]'.")
    if dask and dask != "local" and not users_prefect():
        host = urlsplit(dask if "//" in dask else f"//{dask}").hostname
        if host not in (HOST, "localhost"):
            raise InputError(
                "Workers on other machines cannot reach a Prefect server started for one run. Set PREFECT_API_URL."
            )


def _free_port(wish: int) -> int:
    """The port wished for, or any other if that is taken."""
    try:
        probe = socket.create_server((HOST, wish))
    except OSError:
        probe = socket.create_server((HOST, 0))
    with probe:
        return probe.getsockname()[1]


@contextmanager
def _serving(
    workspace: Workspace,
    name: str,
    command: Sequence[str],
    health: str,
    settings: Mapping[str, str],
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[None]:
    """Run a server while the block lasts. The block starts once the address `health` answers."""
    log_file = workspace.root / f"{name}-server.log"
    with log_file.open("ab") as output:
        server = psutil.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("tether.py")), *command],
            stdin=subprocess.PIPE,
            # Ctrl-C must not stop it before this process has sent it all that is left to send.
            start_new_session=True,
            stdout=output,
            stderr=output,
            env=os.environ | settings,
            cwd=workspace.root,
        )
    grace = 0
    try:
        meanwhile()
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(health):
            if server.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"The {name} server did not start. See {log_file}.")
            time.sleep(0.1)
        grace = 15
        yield
    finally:
        with server.stdin, suppress(psutil.NoSuchProcess):
            family = [*server.children(recursive=True), server]
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            for process in psutil.wait_procs(family, timeout=grace)[1]:
                process.kill()
        server.wait()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
