"""Writing each request and what it showed to a folder of parquet files."""

import logging
import uuid
from collections import deque
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from data_contracts import Col, schemas, store
from pipeline.config.errors import InputError
from pipeline.scoring.recommender import Row
from pipeline.scoring.request import Request
from pipeline.storage.atomic import replacing

FLUSH_SECONDS = 2
_MOST_WAITING = 50_000
_FILE_BYTES = 8 * 2**20
_FILE_AGE = timedelta(hours=1)
_COLUMNS = {name: column.dtype.type for name, column in schemas.SERVED.columns.items()}

log = logging.getLogger("recause")


class ServedLog:
    """Each flush replaces the newest file with a longer one, so every file is always whole and they stay few.

    Several servers may share a folder.
    """

    _rows: pl.DataFrame

    def __init__(self, folder: Path) -> None:
        try:
            with replacing(probe := folder / f".{uuid.uuid4().hex}") as draft:
                draft.touch()
            probe.unlink()
        except OSError as error:
            raise InputError(f"Cannot write the served log to {folder}: {error.strerror}.") from None
        self._folder = folder
        self._waiting: deque[list[dict[str, Any]]] = deque(maxlen=_MOST_WAITING)
        self.problem: str | None = None
        self._start_file()

    def add(self, request_id: str, version: int, user_id: str | None, request: Request, items: list[Row]) -> None:
        """A request that got no items has one row without an item."""
        shared = {Col.REQUEST_ID: request_id, Col.TIME: _now(), Col.VERSION: version, Col.USER_ID: user_id}
        rows = [{Col.PROPENSITY: 1.0, Col.POSITION: n, **item, **shared} for n, item in enumerate(items or [{}], 1)]
        rows[0] |= request.logged()
        self._waiting.append(rows)

    def flush(self) -> None:
        """Call this from one thread. While writing fails, the newest requests wait in memory."""
        if self.problem:
            self._store()
        if self._waiting and not self.problem:
            if self._rows.estimated_size() > _FILE_BYTES or _now() - self._started > _FILE_AGE:
                self._start_file()
            rows = [row for _ in range(len(self._waiting)) for row in self._waiting.popleft()]
            self._rows = pl.concat([self._rows, pl.from_dicts(rows, _COLUMNS)])
            self._store()

    def _store(self) -> None:
        try:
            with replacing(self._path) as draft:
                store.write(schemas.SERVED, self._rows, draft)
        except OSError as error:
            if not self.problem:
                log.warning(f"The served log cannot be written: {error}")
            self.problem = f"The served log cannot be written: {error.strerror or type(error).__name__}."
        else:
            self.problem = None

    def _start_file(self) -> None:
        self._started, self._rows = _now(), pl.DataFrame(schema=_COLUMNS)
        self._path = self._folder / f"{self._started:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.parquet"


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)
