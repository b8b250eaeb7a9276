"""Finding recause's internal packages, whose names are ones that users give their own files too."""

import sys
import warnings
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

_PACKAGES = ("data_contracts", "pipeline", "flows")
_ROOT = Path(__file__).resolve().parents[1]


def import_packages(*, warn: bool = True) -> None:
    """Import the packages from beside this one, even if the working folder has a `pipeline.py` or a `flows.py`.

    Args:
        warn: Say so if that hides a module of the user's, other than the running script.

    Raises:
        ImportError: The user's module is imported already. Two modules cannot share a name.
    """
    for name in _PACKAGES:
        ours = PathFinder.find_spec(name, [str(_ROOT)])
        assert ours is not None
        assert ours.loader is not None
        if name in sys.modules:
            theirs = getattr(sys.modules[name], "__file__", None)
            if not _same_file(theirs, ours.origin):
                raise ImportError(
                    f"recause has a package called '{name}', and your own {theirs or f'folder {name}/'} is already "
                    "imported under that name. Rename yours, and restart Python."
                )
            continue
        hidden = (found := find_spec(name)) and found.origin
        script = getattr(sys.modules["__main__"], "__file__", None)
        if warn and hidden and not _same_file(hidden, ours.origin) and not _same_file(hidden, script):
            message = f"`import {name}` now gives recause's package of that name. To import your {hidden}, rename it."
            warnings.warn(message, stacklevel=3)
        sys.modules[name] = module_from_spec(ours)
        ours.loader.exec_module(sys.modules[name])


def _same_file(first: str | None, second: str | None) -> bool:
    return bool(first and second and Path(first).resolve() == Path(second).resolve())
