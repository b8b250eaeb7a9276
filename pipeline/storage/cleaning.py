"""Freeing the stage folders that no recent run uses. Registered models hold their own files and need none."""

import shutil
import uuid
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from pipeline.storage.workspace import RUNNING, Workspace, read_journal

SUMMARY = "summary.json"


class Freed(NamedTuple):
    folders: int
    bytes: int


def clean(workspace: Workspace, keep: int) -> Freed:
    """Spare what is used by any run in progress, and by each study's last `keep` runs and last finished one."""
    trash = workspace.root / "trash"
    trash.mkdir(exist_ok=True)
    # A run notes a stage under this lock before it touches it, so nothing can be claimed while we choose.
    with workspace.lock("clean"):
        used = {line["folder"] for run in _runs_to_spare(workspace, keep) for line in read_journal(run)}
        for path in list(workspace.root.glob("stages/*/*")):
            if path.with_suffix("").relative_to(workspace.root).as_posix() not in used:
                path.rename(trash / uuid.uuid4().hex)
    with workspace.lock("trash"):
        doomed = list(trash.iterdir())
        folders = [path for path in doomed if path.is_dir()]
        size = sum(file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file())
        for path in doomed:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return Freed(len(folders), size)


def _runs_to_spare(workspace: Workspace, keep: int) -> set[Path]:
    series: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for run in sorted(workspace.root.glob("runs/*/*"), reverse=True):
        series[run.parent, run.name.partition("-")[0]].append(run)
    spared = set()
    for runs in series.values():
        finished = [run for run in runs if (run / SUMMARY).exists()]
        spared |= {*runs[:keep], *finished[: min(keep, 1)], *filter(_is_running, runs)}
    return spared


def _is_running(run: Path) -> bool:
    try:
        with FileLock(run / RUNNING, timeout=0):
            return False
    except Timeout:
        return True
