"""recause's Python API, described in docs/python.md. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from recause.packages import import_packages

__all__ = [
    "MAIN",
    "Batch",
    "Dot",
    "Exploration",
    "Fit",
    "FitContext",
    "FitError",
    "InputError",
    "ItemScores",
    "ItemToItem",
    "LogRange",
    "Method",
    "MethodSettings",
    "Need",
    "PairModel",
    "TrainingData",
    "TrainingSettings",
    "bpr",
    "check",
    "load_model",
    "load_study",
    "refresh",
    "run",
    "table",
    "train",
]

if TYPE_CHECKING:
    from recause.api import FitError, InputError, check, load_model, load_study, refresh, run
    from recause.plugins import (
        MAIN,
        Batch,
        Dot,
        Exploration,
        Fit,
        FitContext,
        ItemScores,
        ItemToItem,
        LogRange,
        Method,
        MethodSettings,
        Need,
        PairModel,
        TrainingData,
        TrainingSettings,
        bpr,
        table,
        train,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'recause' has no attribute '{name}'")
        import_packages()
        api = import_module("recause.api")
        return getattr(api if name in api.__all__ else import_module("recause.plugins"), name)

    def __dir__() -> list[str]:
        return __all__
