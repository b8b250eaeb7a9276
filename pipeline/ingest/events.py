"""Writing `events` and `slates`: a sort by user of more rows than memory holds.

The rows are dealt into ranges of users on disk, and each range is then sorted by itself and becomes a piece.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
from tqdm import tqdm

from data_contracts import schemas, store
from data_contracts.names import Col
from data_contracts.store import Sizes
from pipeline.ingest.census import ROWS, Census
from pipeline.ingest.numbering import number_slates, numbered
from pipeline.storage import limits
from pipeline.storage.workspace import CHECKPOINTS

_HOUR = 3_600_000_000
_RANGE = "range"


def write_events(folder: Path, rows: pl.LazyFrame, census: Census, item_ids: pl.Series) -> tuple[int, int]:
    """Returns how many pairs are clicked, and how many liked."""
    sizes, clicks, likes, slate_count = Sizes(len(census.users), len(item_ids)), 0, 0, 0
    rows = numbered(rows if census.timed else rows.with_row_index(Col.MOMENT), census.users[Col.USER_ID], item_ids)
    pair = pl.col(Col.USER).cast(pl.Int64) * sizes.item + pl.col(Col.ITEM)
    with (
        store.writing(schemas.EVENTS, folder / "events.parquet", sizes) as add_events,
        store.writing(schemas.SLATES, folder / "slates.parquet", sizes) as add_slates,
    ):
        for piece in _by_user(rows, census, folder / CHECKPOINTS):
            events, slates = number_slates(piece, slate_count)
            events = schemas.only(schemas.EVENTS, events.with_columns(_moment(census).alias(Col.MOMENT)))
            # Any order of the same rows gives the same table.
            chance = cs.by_name(Col.PROPENSITY, require_all=False)
            events = events.sort(pair, Col.MOMENT, Col.SLATE, Col.PART, *Col.FLAGS, chance)
            add_events(events)
            add_slates(slates)
            clicked, liked = (events.filter(flag).select(pair.n_unique()).item() for flag in (Col.CLICK, Col.LIKE))
            clicks, likes, slate_count = clicks + clicked, likes + liked, slate_count + len(slates)
    return clicks, likes


def event_pieces(table: Path, doing: str) -> Iterator[pl.DataFrame]:
    """The pieces of a table of events, with a progress bar."""
    with _progress(doing, store.scan(table).select(pl.len()).collect().item()) as bar:
        for piece in store.pieces(schemas.EVENTS, table):
            yield piece
            bar.update(len(piece))


def _progress(doing: str, rows: int) -> tqdm:
    return tqdm(desc=doing, total=rows, unit="row", unit_scale=True, leave=False, disable=None, delay=1)


def _moment(census: Census) -> pl.Expr:
    """Events go by time, or else by place in the files. Untimed rows of a timed log come first, an hour apart."""
    time = pl.col(Col.TIME).cast(pl.Int64)
    if census.timed in (0, census.rows):
        return time if census.timed else pl.col(Col.MOMENT).cast(pl.Int64)
    later_untimed = time.is_null().cum_sum(reverse=True).over(Col.USER).cast(pl.Int64)
    return time.fill_null(pl.lit(census.first, schemas.Time).cast(pl.Int64) - _HOUR * later_untimed)


def _by_user(rows: pl.LazyFrame, census: Census, scratch: Path) -> Iterator[pl.DataFrame]:
    """All the rows of one range of users after another, each in the order of the files."""
    counts = census.users[ROWS].to_numpy()
    ranges = (counts.cumsum() - counts) // limits.PIECE_ROWS
    if not ranges[-1]:
        yield rows.collect()
        return
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    files: dict[int, list[Path]] = {number: [] for number in np.unique(ranges).tolist()}
    with _progress("sort by user", 2 * census.rows) as bar:
        for count, batch in enumerate(rows.collect_batches(chunk_size=limits.PIECE_ROWS, engine="streaming")):
            marked = batch.rechunk().with_columns(pl.Series(_RANGE, ranges[batch[Col.USER].to_numpy()]))
            for (number,), some in marked.partition_by(_RANGE, include_key=False, as_dict=True).items():
                files[number].append(scratch / f"{number}-{count}.arrow")
                some.write_ipc(files[number][-1], compression="lz4")
            bar.update(len(batch))
        for paths in files.values():
            piece = pl.concat((pl.read_ipc(path.read_bytes()) for path in paths), rechunk=True)
            for path in paths:
                path.unlink()
            yield piece
            bar.update(len(piece))
