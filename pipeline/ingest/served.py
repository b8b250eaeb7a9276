"""The files that `recause serve` wrote, joined to the team's own log by user, item and time."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import polars as pl

from data_contracts import schemas, store
from data_contracts.names import Col
from pipeline.config.durations import microseconds
from pipeline.config.errors import InputError
from pipeline.config.paths import scheme_of
from pipeline.config.study import FileSpec
from pipeline.ingest.freshness import Frame
from pipeline.scoring.exploration import CATALOGUE
from pipeline.sources.file_stages import FileStages
from pipeline.sources.listing import files_named
from pipeline.sources.remote import File
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage

_IDS = [Col.USER_ID, Col.ITEM_ID]
_TIME = pl.col(Col.TIME)
# A time in whole seconds may lie anywhere in its second, and so after a showing that seems later.
_LATEST = pl.when(_TIME.dt.microsecond() == 0).then(_TIME + timedelta(microseconds=999_999)).otherwise(_TIME)


class Joined(NamedTuple):
    """The log's `rows`, and the `served` rows with the click and the like that answered each.

    A row of the log that answers a showing has its propensity. It is `drawn` if the item came at random from the
    whole catalogue, and so are that user's later rows on that item.
    """

    rows: pl.DataFrame
    served: pl.DataFrame | None = None
    warnings: tuple[str, ...] = ()

    @property
    def undrawn(self) -> pl.DataFrame:
        """The rows that may be trained or measured on."""
        return undrawn(self.rows)


def undrawn(rows: Frame) -> Frame:
    """Drawn rows belong to the randomised log. In training they would hide its positives, as items already seen."""
    return rows.filter(~pl.col(Col.DRAWN)).drop(Col.DRAWN) if Col.DRAWN in rows.collect_schema() else rows


@dataclass(frozen=True)
class ServedFiles:
    stages: tuple[Stage[Record], ...]
    within: str

    @property
    def inputs(self) -> object:
        return [[stage.digest() for stage in self.stages], self.within]

    def joined_to(self, rows: pl.DataFrame) -> Joined:
        if not self.stages:
            return Joined(rows, warnings=("[served] names no file yet. `recause serve --log` writes them.",))
        every = store.read(schemas.SERVED, *(stage.table("served") for stage in self.stages))
        every = every.unique([Col.REQUEST_ID, Col.POSITION]).sort(Col.TIME, Col.REQUEST_ID, Col.POSITION)
        # What a version knew of the users' clicks dates from before its first request.
        every = every.with_columns(_TIME.min().over(Col.VERSION).alias(Col.KNOWN_UNTIL)).drop_nulls(Col.ITEM_ID)
        # Outside the log's own span, a showing without a click says nothing.
        first, last = rows.select(first=_TIME.min(), last=_LATEST.max()).row(0)
        served = every.drop_nulls(Col.USER_ID).filter(_TIME.is_between(first, last)).with_row_index("showing")

        rows = rows.with_row_index("row")
        timed = rows.select("row", *_IDS, *Col.FLAGS, _LATEST.alias(Col.TIME)).drop_nulls(Col.TIME).sort(Col.TIME)
        answers = timed.join_asof(
            served.select("showing", *_IDS, Col.TIME, Col.PROPENSITY, Col.DRAWN_FROM),
            on=Col.TIME,
            by=_IDS,
            tolerance=timedelta(microseconds=microseconds(self.within)),
            check_sortedness=False,
        ).drop_nulls("showing")
        rewards = answers.group_by("showing").agg(pl.col(Col.CLICK, Col.LIKE).any())
        served = served.join(rewards, "showing", "left", maintain_order="left").drop("showing")
        served = served.with_columns(pl.col(Col.CLICK, Col.LIKE).fill_null(False))

        drawn = answers.filter(pl.col(Col.DRAWN_FROM) == CATALOGUE).group_by(_IDS).agg(since=_TIME.min())
        rows = rows.join(answers.select("row", Col.PROPENSITY), "row", "left", maintain_order="left")
        rows = rows.join(drawn, _IDS, "left", maintain_order="left")
        rows = rows.with_columns((pl.col("since") <= _LATEST).fill_null(False).alias(Col.DRAWN)).drop("row", "since")
        return Joined(rows, served, _warnings(every, served))


def ingest_served(job: Job) -> ServedFiles | None:
    study = job.study
    if study.served is None:
        return None

    def build(path: Path, name: str, folder: Path) -> Record:
        try:
            store.write(schemas.SERVED, store.read(schemas.SERVED, path), folder / "served.parquet")
        except store.ContractError as error:
            raise InputError(f"{name}, under [served], is not as `recause serve --log` writes it. {error}") from None
        return Record()

    names = {file: name for pattern in study.served.path for file, name in _files(pattern, study.folder).items()}
    stages = FileStages(job.workspace, "served", Record, build, 1, None).of(names)
    return ServedFiles(tuple(stages.values()), study.served.within)


def _files(pattern: str, folder: Path) -> dict[File, str]:
    """A study may name the folder before any server has written to it."""
    try:
        return files_named(FileSpec(path=(pattern,)), folder)
    except InputError:
        if scheme_of(pattern) or any((folder / pattern).glob("[!.]*")):
            raise
        return {}


def _warnings(every: pl.DataFrame, served: pl.DataFrame) -> tuple[str, ...]:
    warnings = []
    if nobody := every[Col.USER_ID].null_count():
        warnings.append(
            f"{nobody:,} served rows have no user_id, so no click can be joined to them. They are left out."
        )
    if not served[Col.CLICK].any():
        warnings.append(
            f"No click of the log answers any of the {len(every):,} served rows. Check that the log covers the time "
            "of serving, has the same ids, and has times of day in UTC."
        )
    return tuple(warnings)
