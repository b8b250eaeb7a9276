"""Opening the MLflow store, which is the user's own or the workspace's, and choosing where its models go."""

import logging
import os
import shutil
import weakref
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import urlsplit

import sqlalchemy
from mlflow import MlflowClient

from flows.mlflow import database
from flows.mlflow.location import ARTIFACTS, DATABASE, is_database, refuse_unity_catalog, store_uri
from flows.mlflow.retries import retried
from flows.proxies import bypass_for_loopback
from pipeline.storage.workspace import Workspace

log = logging.getLogger("recause")


def open_store(workspace: Workspace) -> MlflowClient:
    uri, own = store_uri(workspace), database.uri_of(workspace.root / DATABASE)
    if uri.startswith("sqlite:"):
        # Opening a new database creates its tables, which two processes must not do at once.
        with workspace.lock("mlflow"):
            database.make_ready(workspace.root, workspace.root, create=uri == own)
            return client_of(uri)
    return client_of(uri)


def is_writable(workspace: Path) -> bool:
    paths = (workspace / name for name in ("", "locks/mlflow.lock", DATABASE))
    return all(os.access(path, os.W_OK) for path in paths if path.exists())


def open_read_only_store(workspace: Workspace) -> MlflowClient:
    """A workspace that may not be written to is read through a copy of its database, which may need mending."""
    uri = store_uri(workspace)
    if uri != database.uri_of(workspace.root / DATABASE):
        return client_of(uri)
    scratch = Path(mkdtemp())
    database.copy_to(workspace.root, scratch)
    database.make_ready(scratch, workspace.root, create=True)
    client = client_of(database.uri_of(scratch / DATABASE))
    weakref.finalize(client, shutil.rmtree, scratch, ignore_errors=True)
    return client


@retried
def client_of(uri: str) -> MlflowClient:
    refuse_unity_catalog()
    bypass_for_loopback()
    if is_database(uri) and not uri.startswith("sqlite"):
        # MLflow would try a dead database ten times, and say nothing.
        sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def artifact_location(client: MlflowClient, workspace: Workspace) -> str | None:
    """Where a new experiment keeps its models. None where the store decides, as every store but a database does."""
    uri = client.tracking_uri
    if not is_database(uri):
        return None
    if os.environ.get("MLFLOW_TRACKING_URI") and (root := os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT")):
        return root
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        return (workspace.root / ARTIFACTS).as_uri()
    # A database's first experiment lies under the root that it was set up with. Unset, that is some working folder.
    root = client.get_experiment("0").artifact_location.rpartition("/")[0]
    if urlsplit(root).scheme != "mlflow-artifacts" and not root.endswith("mlruns"):
        return root
    if uri.startswith("sqlite"):
        return (Path(str(sqlalchemy.make_url(uri).database)).resolve().parent / ARTIFACTS).as_uri()
    log.warning(
        "MLflow's database names no shared place for models, so they stay in this workspace. "
        "To serve them from other machines, set MLFLOW_DEFAULT_ARTIFACT_ROOT before a study's first run."
    )
    return (workspace.root / ARTIFACTS).as_uri()
