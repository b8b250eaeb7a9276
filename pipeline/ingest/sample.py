"""The first rows of a study's files, in which most of its mistakes show."""

import gzip
import shutil
import zlib
from pathlib import Path
from typing import TypeVar

import polars as pl

from pipeline.config.errors import InputError
from pipeline.config.paths import files_of
from pipeline.config.study import FileSpec, Study
from pipeline.ingest.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES

_BYTES = 2**18
_ROWS = 5000

Spec = TypeVar("Spec", bound=FileSpec)


def sampled(spec: Spec, study: Study, scratch: Path) -> Spec:
    """The same table, but reading only the start of its first and last files, copied into the new folder `scratch`."""
    files, heads = files_of(spec.path, study.folder), []
    for number, path in enumerate(dict.fromkeys([*files[:1], *files[-1:]])):
        head = scratch / str(number) / path.name
        head.parent.mkdir(parents=True)
        try:
            _copy_start(path, head)
        except (OSError, EOFError, zlib.error, pl.exceptions.PolarsError) as error:
            raise InputError(f"Cannot read {path}: {error}") from None
        heads.append(str(head))
    return spec.but(path=tuple(heads))


def _copy_start(path: Path, copy: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        pl.read_parquet(path, n_rows=_ROWS, glob=False, hive_partitioning=False).write_parquet(copy)
    elif suffix in WORKBOOK_SUFFIXES:
        shutil.copyfile(path, copy)
    else:
        opened = gzip.open if suffix == ".gz" else open
        with opened(path, "rb") as source, opened(copy, "wb") as target:
            target.write(source.read(_BYTES) + source.readline(_BYTES))
