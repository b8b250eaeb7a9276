"""Starting Prefect's and MLflow's servers on loopback, unless the user has named their own."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from urllib.parse import urlsplit

import httpx
import psutil

from flows.mlflow.location import ARTIFACTS, server_address
from pipeline.config.errors import InputError
from pipeline.storage.workspace import Workspace

HOST = "127.0.0.1"
# What another process imports first, so that a `flows.py` in its working folder does not hide this package.
DEPLOYED_MODULE = "recause.deployed"
RUN_FLOW, REFRESH_FLOW = "recause", "recause-refresh"
_START_SECONDS = 180


def use_prefect_home(workspace: Workspace) -> None:
    """Call before Prefect is imported, which is when it reads this."""
    home = workspace.root / "prefect"
    if "PREFECT_HOME" not in os.environ:
        home.mkdir(exist_ok=True)
        os.environ["PREFECT_HOME"] = str(home)


@contextmanager
def prefect_api(
    workspace: Workspace, *, lasting_on: int | None = None, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[str]:
    """The URL of a Prefect server, which Prefect's clients use while the block lasts.

    It is PREFECT_API_URL if that is set. Otherwise a server is started on the workspace's database, which any number
    may share: with a port in `lasting_on` it has a scheduler and a UI, and else it only records one run.
    `meanwhile` is called while it starts.
    """
    use_prefect_home(workspace)
    with ExitStack() as stack:
        if url := os.environ.get("PREFECT_API_URL"):
            _require_prefect(url)
        else:
            # Starting migrates the database, which two servers must not do at once.
            with workspace.lock("prefect"):
                url = stack.enter_context(_prefect_server(workspace, lasting_on, meanwhile))
            os.environ["PREFECT_API_URL"] = url
            stack.callback(os.environ.pop, "PREFECT_API_URL")
        from prefect.settings import PREFECT_API_URL, temporary_settings

        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        yield url


def _require_prefect(url: str) -> None:
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}), get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise InputError(
                f"No Prefect server answers at PREFECT_API_URL ({problem}). Start it, or unset the variable."
            )


@contextmanager
def _prefect_server(workspace: Workspace, lasting_on: int | None, meanwhile: Callable[[], object]) -> Iterator[str]:
    port = _free_port(lasting_on or 0)
    url = f"http://{HOST}:{port}/api"
    command = ["prefect", "server", "start", "--host", HOST, "--port", str(port)]
    if lasting_on is None:
        command += ["--no-ui", "--no-scheduler", "--no-late-runs"]
    settings = {"PREFECT_API_URL": url, "PREFECT_SERVER_UI_API_URL": "/api"}
    with _serving(workspace, command, f"{url}/health", settings, meanwhile):
        try:
            yield url
        finally:
            from prefect.logging.handlers import APILogHandler

            # Logs travel in the background, and would be lost with the server. Flushing waits for them only on a
            # thread without an event loop, and a notebook's main thread has one.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(APILogHandler().flush)


@contextmanager
def mlflow_ui(workspace: Workspace, store: str, port: int) -> Iterator[str]:
    """The URL of MLflow's UI on a store."""
    if address := server_address(store):
        yield address
        return
    port = _free_port(port)
    url = f"http://{HOST}:{port}"
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(workspace.root / ARTIFACTS)]
    # In the environment, since a store's URI may hold a password.
    settings = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with _serving(workspace, command, f"{url}/health", settings):
        yield url


def check_dask(dask: str | None) -> None:
    if dask and not find_spec("prefect_dask"):
        raise InputError("--dask needs the `dask` extra: in the checkout, run pip install '.[dask]'.")
    if dask and dask != "local" and not os.environ.get("PREFECT_API_URL"):
        host = urlsplit(dask if "//" in dask else f"//{dask}").hostname
        if host not in (HOST, "localhost"):
            raise InputError(
                "Workers on other machines cannot reach a Prefect server started for one run. Set PREFECT_API_URL."
            )


def stop_on_terminate() -> None:
    """Make SIGTERM unwind like Ctrl-C, so that the servers of this process stop with it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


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
    command: Sequence[str],
    health: str,
    settings: Mapping[str, str],
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[None]:
    log = workspace.root / f"{command[0]}-server.log"
    with log.open("ab") as output:
        server = psutil.Popen(
            [sys.executable, "-P", "-m", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | settings,
            cwd=workspace.root,
        )
    try:
        meanwhile()
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(health):
            if server.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"The {command[0]} server did not start. See {log}.")
            time.sleep(0.1)
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [*server.children(recursive=True), server]
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            for process in psutil.wait_procs(family, timeout=15)[1]:
                process.kill()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
