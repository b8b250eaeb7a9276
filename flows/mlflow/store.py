"""Finding the MLflow store: the user's own, or the workspace's, mended if the workspace has moved."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient

from flows.servers import MLFLOW_ARTIFACTS, MLFLOW_DATABASE, store_uri
from pipeline.storage.workspace import Workspace, write_json

_PLACE = "mlflow-place.json"
# The columns in which MLflow keeps absolute locations.
_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location", "description"],
    "model_version_tags": ["value"],
}


def artifact_location(workspace: Workspace) -> str | None:
    """None where a tracking server decides."""
    served = store_uri(workspace).startswith(("http:", "https:", "databricks"))
    return None if served else (workspace.root / MLFLOW_ARTIFACTS).as_uri()


def open_store(workspace: Workspace) -> MlflowClient:
    uri = store_uri(workspace)
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    # Opening a new database creates its tables, which two processes must not do at once.
    with workspace.lock("mlflow"):
        _follow_move(workspace.root)
        if not os.environ.get("MLFLOW_TRACKING_URI") and not (workspace.root / MLFLOW_DATABASE).exists():
            _create_database(workspace.root)
        return MlflowClient(uri, registry)


def _create_database(root: Path) -> None:
    """Under another name until it is whole: MLflow cannot mend a database whose first migration was cut short."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for leftover in root.glob("draft-*.db*"):
        leftover.unlink()
    draft = root / f"draft-{os.getpid()}.db"
    SqlAlchemyStore(f"sqlite:///{draft.as_posix()}", (root / MLFLOW_ARTIFACTS).as_uri()).engine.dispose()
    draft.rename(root / MLFLOW_DATABASE)


def _follow_move(root: Path) -> None:
    """Point the store's absolute locations at where the workspace is now, so that nothing touches its old place."""
    marker, here = root / _PLACE, (root / MLFLOW_ARTIFACTS).as_uri()
    before = json.loads(marker.read_text(encoding="utf-8"))["artifacts"] if marker.exists() else None
    if before == here:
        return
    if before and (root / MLFLOW_DATABASE).exists():
        with closing(sqlite3.connect(root / MLFLOW_DATABASE, timeout=60)) as database, database:
            for table, columns in _LOCATIONS.items():
                for column in columns:
                    database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, here))
    write_json(marker, {"format": 1, "artifacts": here})
