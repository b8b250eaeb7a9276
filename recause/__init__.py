"""recause's Python API, described in docs/python.md. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from recause.packages import import_packages

_API = ["FitError", "InputError", "check", "load_model", "load_study", "refresh", "run"]
_METHOD = ["MAIN", "Fit", "FitContext", "LogRange", "Method", "MethodSettings", "Need", "TrainingData"]
_BY_GRADIENT = ["Batch", "PairModel", "TrainingSettings", "bpr", "table", "train"]
_SCORING = ["Dot", "Exploration", "ItemScores", "ItemToItem", "Request"]

if TYPE_CHECKING:
    from recause.api import *  # noqa: F403
    from recause.plugins import *  # noqa: F403
else:
    __all__ = [*_API, *_METHOD, *_BY_GRADIENT, *_SCORING]

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'recause' has no attribute '{name}'")
        import_packages()
        return getattr(import_module("recause.api" if name in _API else "recause.plugins"), name)

    def __dir__() -> list[str]:
        return __all__
