"""Finding the MLflow store: the user's own, or the workspace's, mended if the workspace has moved."""

import json
import os
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient

from flows.mlflow.location import ARTIFACTS, DATABASE, store_uri
from pipeline.storage.atomic import write_json
from pipeline.storage.workspace import Workspace

_PLACE = "mlflow-place.json"
# The columns in which MLflow keeps absolute locations. It has no call that changes them, so we update its tables,
# and pyproject.toml holds MLflow to the releases whose tables we have tested.
_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location", "description"],
    "model_version_tags": ["value"],
}


def artifact_location(workspace: Workspace) -> str | None:
    """None where a tracking server decides."""
    served = store_uri(workspace).startswith(("http:", "https:", "databricks"))
    return None if served else (workspace.root / ARTIFACTS).as_uri()


def open_store(workspace: Workspace) -> MlflowClient:
    uri = store_uri(workspace)
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    # Opening a new database creates its tables, which two processes must not do at once.
    with workspace.lock("mlflow"):
        _follow_move(workspace.root)
        if not os.environ.get("MLFLOW_TRACKING_URI") and not (workspace.root / DATABASE).exists():
            _create_database(workspace.root)
        return MlflowClient(uri, registry)


def _create_database(root: Path) -> None:
    """Under another name until it is whole: MLflow cannot mend a database whose first migration was cut short."""
    for leftover in root.glob("draft-*.db*"):
        leftover.unlink()
    draft = root / f"draft-{uuid.uuid4().hex}.db"
    MlflowClient(f"sqlite:///{draft.as_posix()}").search_experiments()
    draft.rename(root / DATABASE)


def _follow_move(root: Path) -> None:
    """Point the store's absolute locations at where the workspace is now, so that nothing touches its old place."""
    marker, here = root / _PLACE, (root / ARTIFACTS).as_uri()
    before = json.loads(marker.read_text(encoding="utf-8"))["artifacts"] if marker.exists() else None
    if before == here:
        return
    if before and (root / DATABASE).exists():
        with closing(sqlite3.connect(root / DATABASE, timeout=60)) as database, database:
            for table, columns in _LOCATIONS.items():
                for column in columns:
                    database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, here))
    write_json(marker, {"format": 1, "artifacts": here})
