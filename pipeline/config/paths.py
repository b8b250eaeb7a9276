"""The files that a study's paths and globs name."""

import glob
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

from pipeline.config.addresses import public
from pipeline.config.errors import InputError

DELTA_LOG = "_delta_log"
MARKERS = ("_SUCCESS", "_metadata", "_common_metadata")


def scheme_of(path: str) -> str:
    """Such as `s3` for a URL, and empty for a path on this machine."""
    found = re.match(r"([a-zA-Z][\w+]+)://", path)
    return found[1].lower() if found else ""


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
        raise InputError(f"No file matches {public(pattern) if '://' in pattern else path}.{hint}")
    return [folder / name for name in found]


def files_of(pattern: str, folder: Path) -> list[Path]:
    """A folder stands for the part files in it and below it."""
    places = matching(pattern, folder)
    found = [path for path in places if path.is_file() and path.name not in MARKERS]
    found = found or [path for place in places for path in _parts_in(place)]
    if not found:
        raise InputError(f"{places[0]} holds no data file.")
    return found


def _parts_in(folder: Path) -> list[Path]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.stat().st_size)
    return [folder / name for name in data_parts(str(folder), [path.relative_to(folder).as_posix() for path in files])]


def data_parts(folder: str, names: Iterable[str]) -> list[str]:
    """The files that hold data. Spark, Hive and their like start their own with a dot or an underscore."""
    paths = list(map(PurePosixPath, names))
    if any(DELTA_LOG in path.parts for path in paths):
        raise InputError(f"{folder} holds a Delta table, and so also deleted rows. Name the table's own folder.")
    parts = [path for path in paths if not any(name[0] in "._" for name in path.parts)]
    if len(types := {path.suffix.lower() for path in parts}) > 1:
        raise InputError(
            f"{folder} is a folder with several types of file. "
            f"Name a file, a glob such as '{Path(folder).name}/*{max(types)}', or a `format`."
        )
    return list(map(str, parts))


def shown(path: Path, folder: Path) -> str:
    """A file's name as the study gives it."""
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
