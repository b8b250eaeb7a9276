"""The workspace's own MLflow database: making it, upgrading it, and mending it when the workspace has moved."""

import logging
import shutil
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from mlflow.store.db.utils import _get_latest_schema_revision
from sqlalchemy.exc import DatabaseError

from flows.mlflow.location import ARTIFACTS, DATABASE
from pipeline.storage.atomic import read_json, write_json

BACKUP = "mlflow-before-upgrade.db"
_PLACE = "mlflow-place.json"
# The columns in which MLflow keeps absolute locations. It has no call that changes them, so we update its tables,
# and pyproject.toml holds MLflow to the releases whose tables we have tested.
_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location", "description"],
    "model_version_tags": ["value"],
}

log = logging.getLogger("recause")


def uri_of(database: Path) -> str:
    return f"sqlite:///{database.as_posix()}"


def make_ready(folder: Path, root: Path, *, create: bool) -> None:
    """Bring the database in `folder` up to date, for the workspace at `root`. The caller holds the lock on it."""
    database = folder / DATABASE
    for leftover in folder.glob("draft-*.db*"):
        leftover.unlink()
    try:
        _follow_move(folder, root)
        if database.exists():
            _upgrade(database, is_copy=folder != root)
        elif create:
            # MLflow cannot mend a database whose migration was cut short, so each is made under another name.
            MlflowClient(uri_of(draft := _draft(folder))).search_experiments()
            draft.rename(database)
    except (sqlite3.DatabaseError, DatabaseError) as error:
        raise OSError(f"Cannot use {root / DATABASE}: {getattr(error, 'orig', error)}.") from None


def copy_to(root: Path, folder: Path) -> None:
    """Copy what `make_ready` may have to change."""
    for name in (DATABASE, _PLACE):
        if (root / name).exists():
            shutil.copyfile(root / name, folder / name)


def _draft(folder: Path) -> Path:
    return folder / f"draft-{uuid.uuid4().hex}.db"


def _upgrade(database: Path, *, is_copy: bool) -> None:
    """MLflow would refuse an old database, or if it lacks a table migrate it in place, which a crash could ruin."""
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        if connection.execute("SELECT version_num FROM alembic_version").fetchone() == (_get_latest_schema_revision(),):
            return
    if not is_copy:
        log.info(f"Upgrading {database} for this version of MLflow. The old one is kept as {BACKUP}.")
    draft = shutil.copyfile(database, _draft(database.parent))
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", uri_of(draft)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise OSError(f"This version of MLflow cannot upgrade {database}, which may be a later one's: {reason}")
    shutil.copyfile(database, database.with_name(BACKUP))
    draft.replace(database)


def _follow_move(folder: Path, root: Path) -> None:
    """Point the store's absolute locations at where the workspace is now, so that nothing touches its old place."""
    marker, here = folder / _PLACE, (root / ARTIFACTS).as_uri()
    before = read_json(marker)["artifacts"] if marker.exists() else None
    if before == here:
        return
    if before and (folder / DATABASE).exists():
        with closing(sqlite3.connect(folder / DATABASE, timeout=60)) as database, database:
            for table, columns in _LOCATIONS.items():
                for column in columns:
                    database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, here))
    write_json(marker, {"format": 1, "artifacts": here})
