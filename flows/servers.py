"""Where a workspace's servers are, and starting those that the user has not named, on loopback."""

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

from pipeline.config.errors import InputError
from pipeline.storage.workspace import Workspace

HOST = "127.0.0.1"
MLFLOW_DATABASE = "mlflow.db"
MLFLOW_ARTIFACTS = "mlartifacts"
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

    It is PREFECT_API_URL if that is set. Otherwise it is Prefect's embedded server, or with a port in `lasting_on`
    a full one, with its scheduler and UI. Any number of them may share the workspace's database.
    `meanwhile` is work worth doing while the embedded server starts.
    """
    use_prefect_home(workspace)
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with ExitStack() as stack:
        if url := os.environ.get("PREFECT_API_URL"):
            _require_prefect(url)
        else:
            # Starting migrates the database, which two servers must not do at once.
            with workspace.lock("prefect"):
                url = stack.enter_context(
                    _embedded_prefect(meanwhile) if lasting_on is None else _full_prefect(workspace, lasting_on)
                )
            os.environ["PREFECT_API_URL"] = url
            stack.callback(os.environ.pop, "PREFECT_API_URL")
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
def _embedded_prefect(meanwhile: Callable[[], object]) -> Iterator[str]:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.server.api.server import SubprocessASGIServer

    server = SubprocessASGIServer()
    try:
        with ThreadPoolExecutor(1) as pool:
            started = pool.submit(server.start)
            meanwhile()
        started.result()
        yield server.api_url
    finally:
        # Task states and logs travel in the background, and would be lost with the server.
        APILogWorker.drain_all(timeout=10)
        EventsWorker.drain_all(timeout=10)
        server.stop()


@contextmanager
def _full_prefect(workspace: Workspace, port: int) -> Iterator[str]:
    port = _free_port(port)
    url = f"http://{HOST}:{port}/api"
    command = ["prefect", "server", "start", "--host", HOST, "--port", str(port)]
    with _serving(workspace, command, f"{url}/health", {"PREFECT_API_URL": url, "PREFECT_SERVER_UI_API_URL": "/api"}):
        yield url


@contextmanager
def mlflow_ui(workspace: Workspace, store: str, port: int) -> Iterator[str]:
    """The URL of MLflow's UI on a store."""
    if store.startswith(("http:", "https:")):
        yield store
        return
    port = _free_port(port)
    url = f"http://{HOST}:{port}"
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(workspace.root / MLFLOW_ARTIFACTS)]
    # In the environment, since a store's URI may hold a password.
    settings = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with _serving(workspace, command, f"{url}/health", settings):
        yield url


def store_uri(workspace: Workspace) -> str:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if odd := set("?#%") & set(str(workspace.root)):
        raise InputError(
            f"MLflow cannot keep its store in {workspace.root}, which has a '{odd.pop()}'. Choose another --workspace."
        )
    return f"sqlite:///{(workspace.root / MLFLOW_DATABASE).as_posix()}"


def check_dask(dask: str | None) -> None:
    if dask and not find_spec("prefect_dask"):
        raise InputError("--dask needs the `dask` extra: in the checkout, run pip install '.[dask]'.")
    if dask and dask != "local" and not os.environ.get("PREFECT_API_URL"):
        host = urlsplit(dask if "//" in dask else f"//{dask}").hostname
        if host not in (HOST, "localhost"):
            raise InputError("Workers on other machines cannot reach the embedded Prefect server. Set PREFECT_API_URL.")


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
def _serving(workspace: Workspace, command: Sequence[str], health: str, settings: Mapping[str, str]) -> Iterator[None]:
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
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(health):
            if server.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"The {command[0]} server did not start. See {log}.")
            time.sleep(0.3)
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
