"""The files that a study's paths and globs name."""

import glob
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from pipeline.config.errors import InputError

_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata")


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
    """Each file once, however many patterns name it. A folder stands for the part files in it and below it."""
    files: dict[Path, Path] = {}
    for pattern in patterns:
        places = matching(pattern, folder)
        found = [path for path in places if path.is_file() and path.name not in _MARKERS]
        found = found or [path for place in places for path in _parts_in(place)]
        if not found:
            raise InputError(f"{places[0]} holds no data file.")
        for path in found:
            files.setdefault(path.resolve(), path)
    return list(files.values())


def _parts_in(folder: Path) -> list[Path]:
    """Spark, Hive and their like start the names of their own files with a dot or an underscore."""
    if (folder / "_delta_log").exists():
        raise InputError(f"{folder} is a Delta table, whose folder also holds deleted rows. Export it as parquet.")
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.stat().st_size)
    parts = [path for path in files if not any(name[0] in "._" for name in path.relative_to(folder).parts)]
    if len(types := {path.suffix.lower() for path in parts}) > 1:
        raise InputError(
            f"{folder} is a folder with several types of file. "
            f"Name a file, a glob such as '{folder.name}/*{max(types)}', or a `format`."
        )
    return parts


def shown(path: Path, folder: Path) -> str:
    """A file's name as the study gives it."""
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
