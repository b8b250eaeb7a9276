"""Digests of the user's files, remembered so that a nightly run reads only what is new.

A stage is named by a file's digest and then reads the file, which its owner may change in between. `watch` notices.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import polars as pl
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from data_contracts import schemas, store
from pipeline.config.errors import InputError
from pipeline.storage.atomic import replacing
from pipeline.storage.digests import digest_of_file
from pipeline.storage.workspace import Workspace

# A file changed this recently could change again within the same tick of the file system's clock.
_SETTLED_NANOSECONDS = 2 * 10**9


class FileChanged(InputError):
    """A file of the user's changed while it was read, so what was read must not be stored."""


rereading = retry(
    retry=retry_if_exception_type(FileChanged), stop=stop_after_attempt(3), wait=wait_fixed(1), reraise=True
)


def watch(paths: Iterable[Path]) -> Callable[[], None]:
    """Call this before the files' digests are taken. The function returned raises if any has been written to since."""
    states = {path: _state(path) for path in paths}

    def confirm() -> None:
        for path, state in states.items():
            if _state(path) != state:
                raise FileChanged(f"{path} changed while it was being read. Try again when it has been written.")

    return confirm


def _state(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def file_digests(workspace: Workspace, paths: Iterable[Path]) -> dict[Path, str]:
    """The digest of each file's content. A file is read again only if its size, times or inode have changed."""
    memo = workspace.root / "cache" / "file_digests.parquet"
    known = {}
    with suppress(OSError, store.ContractError):
        known = {path: (state, digest) for path, state, digest in store.read(schemas.FILE_DIGESTS, memo).iter_rows()}
    digests, learnt = {}, False
    for path in paths:
        state = _state(path)
        # As a URI, a path is plain text even if its bytes are in no encoding.
        key = path.absolute().as_uri()
        known_state, digests[path] = known.get(key, ("", ""))
        if known_state != state:
            try:
                digests[path] = digest_of_file(path)
            except PermissionError:
                raise InputError(f"No permission to read {path}.") from None
            if time.time_ns() - path.stat().st_ctime_ns > _SETTLED_NANOSECONDS:
                known[key], learnt = (state, digests[path]), True
    if learnt:
        rows = [(key, *value) for key, value in known.items()]
        table = pl.DataFrame(rows, list(schemas.FILE_DIGESTS.columns), orient="row")
        with replacing(memo) as draft:
            store.write(schemas.FILE_DIGESTS, table, draft)
    return digests
