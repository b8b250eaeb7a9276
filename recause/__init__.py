"""recause's Python API, described in docs/python.md. Each name is imported when it is first used."""

from importlib import import_module
from typing import Any

_HOMES = {
    "recause.api": ("check", "load_model", "run"),
    "pipeline.config.study_file": ("load_study",),
    "pipeline.config.errors": ("FitError", "InputError"),
    "pipeline.methods.method": ("LogRange", "Method", "Need"),
    "pipeline.scoring.linear": ("Dot", "ItemScores", "ItemToItem"),
    "pipeline.training.batch": ("bpr",),
    "pipeline.training.context": ("MAIN", "Fit"),
    "pipeline.training.loop": ("train",),
    "pipeline.training.model": ("PairModel", "table"),
    "pipeline.training.settings": ("MethodSettings", "TrainingSettings"),
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'recause' has no attribute '{name}'")
    return getattr(import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
