"""Digests of the user's files, remembered so that a nightly run reads only what is new."""

import time
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from data_contracts import schemas, store
from pipeline.config.errors import InputError
from pipeline.storage.atomic import replacing
from pipeline.storage.digests import digest_of_file
from pipeline.storage.workspace import Workspace

# A file changed this recently could change again within the same tick of the file system's clock.
_SETTLED_NANOSECONDS = 2 * 10**9


def file_digests(workspace: Workspace, paths: Iterable[Path]) -> dict[Path, str]:
    """The digest of each file's content. A file is read again only if its size, times or inode have changed."""
    memo = workspace.root / "cache" / "file_digests.parquet"
    rows = store.read(schemas.FILE_DIGESTS, memo).iter_rows() if memo.exists() else ()
    known = {path: (state, digest) for path, state, digest in rows}
    digests, learnt = {}, False
    for path in paths:
        stat = path.stat()
        state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
        # As a URI, a path is plain text even if its bytes are in no encoding.
        key = path.absolute().as_uri()
        known_state, digests[path] = known.get(key, ("", ""))
        if known_state != state:
            try:
                digests[path] = digest_of_file(path)
            except PermissionError:
                raise InputError(f"No permission to read {path}.") from None
            if time.time_ns() - stat.st_ctime_ns > _SETTLED_NANOSECONDS:
                known[key], learnt = (state, digests[path]), True
    if learnt:
        table = pl.DataFrame(
            [(key, *value) for key, value in known.items()], list(schemas.FILE_DIGESTS.columns), orient="row"
        )
        with replacing(memo) as draft:
            store.write(schemas.FILE_DIGESTS, table, draft)
    return digests
