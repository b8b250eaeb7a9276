"""What every step of a run is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from pipeline.config.study import Study
from pipeline.storage.workspace import Workspace

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    study: Study
    workspace: Workspace
    device: str = "cpu"


class Executor(Protocol):
    """Runs named, independent pieces of work, perhaps on other machines. They carry paths, never tables."""

    def __call__(self, work: Mapping[str, "partial[T]"]) -> dict[str, T]: ...


def in_turn(work: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    return {name: piece() for name, piece in work.items()}
