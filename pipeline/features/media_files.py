"""Finding each item's media file, on this machine or in a bucket. Each search also gives the reason for each gap.

It imports no decoder, so that `recause check` starts quickly.
"""

import errno
import os
import posixpath
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.config.addresses import public
from pipeline.config.errors import InputError
from pipeline.config.paths import scheme_of
from pipeline.sources.buckets import BUCKETS, Store
from pipeline.sources.remote import File, Remote

Found = tuple[dict[str, File], dict[str, str]]


def files_by_pattern(ids: Iterable[str], pattern: str, folder: Path) -> Found:
    """`pattern` holds `{id}`."""
    if scheme := scheme_of(pattern):
        if scheme not in BUCKETS:
            raise InputError(
                f"Media are read from this machine or a bucket ({', '.join(BUCKETS)}), not {public(pattern)}."
            )
        listed = Store(pattern).below(posixpath.dirname(pattern.partition("{id}")[0]))
        return _found({item: pattern.replace("{id}", item) for item in ids}, listed)
    pattern = str(Path(pattern).expanduser())
    # Compared as text: a link that the user put in the folder may lead anywhere, but an id may not.
    home = os.path.normpath((folder / (pattern.partition("{id}")[0] + "x")).parent)
    paths = {item: Path(os.path.normpath(folder / pattern.replace("{id}", item))) for item in ids}
    files, gaps = _found({item: path for item, path in paths.items() if path.is_relative_to(home)}, {})
    return files, gaps | dict.fromkeys(paths.keys() - files.keys() - gaps.keys(), f"its id leads out of {home}")


def files_by_cell(cells: Iterable[tuple[str, str, str]], folder: Path, *, beside_table: bool) -> Found:
    """From each item, its cell, and the name of the table that holds the cell. A web address is never fetched."""
    places: dict[str, str | Path] = {}
    for item, cell, table in cells:
        home = posixpath.dirname(table) if beside_table else ""
        if scheme_of(cell) or scheme_of(home):
            places[item] = cell if scheme_of(cell) else f"{home}/{posixpath.normpath(cell)}"
        else:
            places[item] = folder / home / cell
    prefixes = {posixpath.dirname(url) for url in places.values() if isinstance(url, str) and scheme_of(url) in BUCKETS}
    store_of = cache(Store)
    stores = {prefix: store_of("/".join(prefix.split("/")[:3])) for prefix in prefixes}
    listed = {url: each for prefix in prefixes for url, each in stores[prefix].below(prefix, deep=False).items()}
    return _found(places, listed)


def _found(places: Mapping[str, str | Path], listed: Mapping[str, Remote]) -> Found:
    files: dict[str, File] = {}
    gaps = {}
    for item, place in places.items():
        if isinstance(place, str) and place in listed:
            files[item] = listed[place]
        elif isinstance(place, Path) and os.path.isfile(place):  # noqa: PTH113 (Path.is_file raises on a long name)
            files[item] = place
        else:
            gaps[item] = f"there is no file {public(str(place))}"
    return files, gaps


def load_vector(path: Path) -> NDArray[np.float32]:
    vector = np.load(path, mmap_mode="r", allow_pickle=False)
    if not 0 < vector.size <= 2**16 or not np.isfinite(vector).all():
        raise ValueError("it must hold up to 65,536 finite numbers")
    return np.array(vector, np.float32).ravel()


def raise_unless_the_files_fault(error: Exception) -> None:
    """A file that the machine failed to read is no gap, which would be stored for as long as the file is the same."""
    of_the_machine = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.ESTALE, errno.ETIMEDOUT)
    # FFmpeg reports some damaged files as EIO too.
    is_disk_fault = type(error) is OSError and error.errno == errno.EIO
    if isinstance(error, MemoryError) or is_disk_fault or getattr(error, "errno", None) in of_the_machine:
        raise error
