"""What every step of a run is given."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Protocol, TypeVar

from filelock import FileLock, Timeout

from pipeline.config.progress import counted
from pipeline.config.study import Study
from pipeline.storage.workspace import Workspace

T = TypeVar("T")

log = logging.getLogger("recause")


@dataclass(frozen=True)
class Job:
    """A fit is given up if it is still running at `fit_until`, in seconds since 1970.

    It is also given up if, after its first `patience` epochs, its best on validation is below `hopeless_under`.
    """

    study: Study
    workspace: Workspace
    device: str = "cpu"
    command: str = "run"
    started: datetime = field(default_factory=partial(datetime.now, UTC))
    fit_until: float = math.inf
    hopeless_under: float = 0.0

    @property
    def run_name(self) -> str:
        """What MLflow and Prefect call this run."""
        kind = "" if self.command == "run" else f" {self.command}"
        return f"{self.study.name}{kind} {self.started:%Y-%m-%d %H:%M:%S}"


@contextmanager
def turn_of(workspace: Workspace, study: str, command: str = "run") -> Iterator[None]:
    """Wait for this study's other runs in this workspace, or its other refreshes, and keep them waiting meanwhile."""
    kind = "refresh" if command == "refresh" else "run"
    turn = workspace.lock(f"{'study' if kind == 'run' else kind}-{study}")
    try:
        turn.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another %s of '%s' to end ...", kind, study)
        turn.acquire()
    try:
        yield
    finally:
        turn.release()


def registry_turn(workspace: Workspace, study: str) -> FileLock:
    """A run and a refresh may work side by side, but only one at a time changes the registry."""
    return workspace.lock(f"registry-{study}")


@contextmanager
def open_job(study: Study, workspace: Workspace, device: str, command: str = "run") -> Iterator[Job]:
    """Wait for the study's turn, then start the record of a new run."""
    with turn_of(workspace, study.name, command), workspace.recording(study.name, command) as recorded:
        yield Job(study, recorded, device, command)


class Executor(Protocol):
    """Runs named, independent calls, perhaps on other machines, and returns their results by name."""

    def __call__(self, work: Mapping[str, "partial[T]"]) -> dict[str, T]: ...


def in_turn(work: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """The executor that makes the calls here, one after another."""
    return {name: work[name]() for name in counted(work, "pieces")}
