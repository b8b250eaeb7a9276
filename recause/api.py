"""Running a study and loading a model from Python."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.study import Study
from pipeline.config.study_file import load_study
from pipeline.storage.workspace import Workspace

if TYPE_CHECKING:
    from pipeline.scoring.recommender import Recommender


def _loaded(study: Study | str | Path) -> Study:
    return study if isinstance(study, Study) else load_study(study)


def check(
    study: Study | str | Path, *, workspace: str | Path = "workspace", methods: Sequence[str] | None = None
) -> dict[str, Any]:
    """Read the data, and return what `recause check --json` prints."""
    from flows import jobs

    return jobs.check(_loaded(study), Workspace.open(workspace), methods)


def run(
    study: Study | str | Path,
    *,
    workspace: str | Path = "workspace",
    methods: Sequence[str] | None = None,
    device: str = "auto",
    dask: str | None = None,
) -> dict[str, Any]:
    """Run the flow, and return what `recause run --json` prints."""
    from flows import jobs

    return jobs.run(_loaded(study), Workspace.open(workspace), methods, device, dask)


def load_model(name: str, *, workspace: str | Path = "workspace", version: int | None = None) -> Recommender:
    """The champion of the study with this name, or one of its versions."""
    from flows.mlflow.registry import open_registry

    return open_registry(name, workspace).load(version)
