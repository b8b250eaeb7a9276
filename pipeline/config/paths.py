"""The files that a study's paths and globs name."""

import glob
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from pipeline.config.errors import InputError


def matching(pattern: str, folder: Path) -> list[Path]:
    """What a path or glob names, in order. A name that exists is never taken for a glob."""
    wanted = Path(pattern).expanduser()
    path = folder / wanted
    if path.exists():
        return [path]
    found = sorted(glob.glob(str(wanted), root_dir=folder, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if not found:
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = "".join(f" Did you mean '{name}'?" for name in get_close_matches(path.name, beside, n=1))
        raise InputError(f"No file matches {path}.{hint}")
    return [folder / name for name in found]


def files_of(patterns: Iterable[str], folder: Path) -> list[Path]:
    """Each file once, however many patterns name it."""
    files: dict[Path, Path] = {}
    for pattern in patterns:
        found = matching(pattern, folder)
        if not any(path.is_file() for path in found):
            raise InputError(f"{found[0]} is a folder. Name a file, a glob such as '{pattern}/*.csv', or a `format`.")
        for path in filter(Path.is_file, found):
            files.setdefault(path.resolve(), path)
    return list(files.values())


def shown(path: Path, folder: Path) -> str:
    """A file's name as the study gives it."""
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
