"""Freeing the stage folders that no recent run uses. Registered models hold their own files and need none."""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pipeline.storage.workspace import Workspace, is_running, read_journal

SUMMARY = "summary.json"
_TRASH = "trash"


class Freed(NamedTuple):
    folders: int
    bytes: int


def clean(workspace: Workspace, keep: int) -> Freed:
    """Spare what is used by any run in progress, and by each study's last `keep` runs and last finished one."""
    workspace.remove_copies()
    # A run notes a stage under this lock before it touches it, so nothing can be claimed while we choose.
    with workspace.lock("clean"):
        used = _stages_of(workspace, _runs_to_spare(workspace, keep))
        _to_trash(workspace, [path for path in workspace.root.glob("stages/*/*") if path.with_suffix("") not in used])
    return _empty_trash(workspace)


def forget_refreshes(workspace: Workspace, study: str) -> Freed:
    """Free the records of a study's earlier refreshes, and the stages that nothing else has used."""
    with workspace.lock("clean"):
        earlier = set((workspace.root / "runs" / study).glob("refresh-*")) - {workspace.run}
        unused = _stages_of(workspace, earlier) - _stages_of(workspace, set(workspace.root.glob("runs/*/*")) - earlier)
        paths = (stage.with_suffix(suffix) for stage in unused for suffix in ("", ".lock", ".partial"))
        _to_trash(workspace, [*filter(Path.exists, paths), *earlier])
    return _empty_trash(workspace)


def free_study(workspace: Workspace, study: str) -> Freed:
    """Free every stage that a study has used or that no record claims, but for those of others' runs in progress."""
    with workspace.lock("clean"):
        own = set((workspace.root / "runs" / study).glob("*"))
        others = set(workspace.root.glob("runs/*/*")) - own
        spared = (_stages_of(workspace, others) - _stages_of(workspace, own)) | _stages_of(
            workspace, filter(is_running, others)
        )
        _to_trash(workspace, [path for path in workspace.root.glob("stages/*/*") if path.with_suffix("") not in spared])
    return _empty_trash(workspace)


def _stages_of(workspace: Workspace, runs: Iterable[Path]) -> set[Path]:
    return {workspace.root / folder for folder in {line["folder"] for run in runs for line in read_journal(run)}}


def _to_trash(workspace: Workspace, paths: Iterable[Path]) -> None:
    (workspace.root / _TRASH).mkdir(exist_ok=True)
    for path in paths:
        path.rename(workspace.root / _TRASH / uuid.uuid4().hex)


def _empty_trash(workspace: Workspace) -> Freed:
    trash = workspace.root / _TRASH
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
        spared |= {*runs[:keep], *finished[: min(keep, 1)], *filter(is_running, runs)}
    return spared
