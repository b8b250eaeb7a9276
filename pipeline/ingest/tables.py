"""The tables stage: all of a study's files to `events`, `users`, `items` and the tables beside them."""

from datetime import datetime
from pathlib import Path

import polars as pl
from pandera.polars import DataFrameSchema

from data_contracts import schemas, store
from data_contracts.names import Col
from data_contracts.store import Sizes
from pipeline.config.errors import InputError
from pipeline.config.study import FileSpec, Study
from pipeline.ingest.catalogue import LISTED, catalogue
from pipeline.ingest.census import census_of
from pipeline.ingest.events import write_events
from pipeline.ingest.freshness import first_rows, in_window, item_ages
from pipeline.ingest.item_file import item_tables
from pipeline.ingest.log_files import Log, LogFiles, ingest_log
from pipeline.ingest.minimums import apply_minimums
from pipeline.ingest.numbering import known_rows
from pipeline.ingest.numbers import read_numbers
from pipeline.ingest.overview import Overview, absurdities, ids_of
from pipeline.ingest.showings import drawn_pairs, showing_tables, with_lone_slates
from pipeline.sources.file_stages import local_files
from pipeline.storage.digests import digest_of
from pipeline.storage.file_digests import FileChanged, file_digests, rereading, watch
from pipeline.storage.job import Executor, Job, in_turn
from pipeline.storage.limits import BYTES_PER_CLICK, require_memory
from pipeline.storage.workspace import Record, Stage


class Counts(Record):
    """Rows read, rejected and anonymous; then users, items, clicked and liked pairs, and times, after every filter."""

    rows: int
    rejected: int
    anonymous: int
    users: int
    items: int
    clicks: int
    likes: int
    first_time: str | None
    last_time: str | None

    @property
    def numbers(self) -> dict[str, int]:
        return {key: value for key, value in self if isinstance(value, int)}

    @property
    def sentence(self) -> str:
        times = f", from {self.first_time} to {self.last_time}" if self.first_time else ""
        clicks = f"{self.clicks:,} clicks by {self.users:,} users on {self.items:,} items"
        return f"The log's {self.rows:,} rows give {clicks}{times}."


class TablesRecord(Record):
    """`catalogue` is the digest of the items' ids, and `rejections` counts the commonest reasons."""

    data: Counts
    overview: Overview
    sizes: Sizes
    catalogue: str
    timed: bool
    has_categories: bool
    rejections: dict[str, int]
    warnings: list[str]


Tables = Stage[TablesRecord]


def build_tables(job: Job, executor: Executor = in_turn) -> Tables:
    """Write `events`, `users`, `items`, `item_traits`, `slates`, `rejected`, and the tables that the study asks for."""
    return tables_of(job, ingest_log(job, executor))


@rereading
def tables_of(job: Job, log: Log, before: datetime | None = None) -> Tables:
    """The tables of the whole log, or those that its rows `before` a time would have given then."""
    study, panel = job.study, job.study.randomised_source

    def files() -> list[list[Path]]:
        return [list(local_files(job, spec)) if spec else [] for spec in (study.items, study.truth)]

    items, truth = files()
    confirm = watch([*items, *truth])

    def build(folder: Path) -> TablesRecord:
        try:
            return _build(folder, job, log, before)
        finally:
            confirm()
            if files() != [items, truth]:
                raise FileChanged("The item files changed while they were being read. Try again.")

    def content(spec: FileSpec | None, paths: list[Path]) -> object:
        return spec and [spec.but(path=()), list(file_digests(job.workspace, paths).values())]

    inputs = {
        "log": [log.inputs, study.log.window, before, study.has_propensities and study.holdout],
        "randomised": [log.randomised.inputs, panel and bool(panel.like)],
        "minimums": [study.log.min_user_clicks, study.log.min_item_clicks],
        "items": content(study.items, items),
        "truth": content(study.truth, truth),
    }
    name = f"tables:before {before}" if before else "tables"
    return job.workspace.stage(name, TablesRecord, build, version=6, inputs=inputs)


def _build(folder: Path, job: Job, files: Log, before: datetime | None) -> TablesRecord:
    study, log, randomised = job.study, files.main, files.randomised
    rows, shown, drawn, notes = _rows_and_showings(study, files, before)
    firsts = first_rows(rows) if study.max_age else None
    rows = in_window(rows, study.log.window)
    census = census_of(rows)
    if not census.clicks:
        keys = (
            "[split] period and periods"
            if before
            else "`window`, `where` and `click`"
            if study.log.window
            else "`where` and `click`"
        )
        raise InputError(
            f"The log has no clicks{f' before {before}' if before else ''}: {log.total.rows:,} rows were read and "
            f"{census.rows:,} kept. Check {keys}{', and `anonymous`' * bool(log.total.anonymous)}."
        )
    advice = "Keep fewer with `window`, `where` or a narrower `path`."
    require_memory(f"A log of {census.clicks:,} clicks", census.clicks * BYTES_PER_CLICK, advice)
    if study.log.min_user_clicks or study.log.min_item_clicks:
        rows = apply_minimums(rows, census, study.log)
        census = census_of(rows)

    users = census.users.select(pl.int_range(pl.len(), dtype=pl.Int32).alias(Col.USER), Col.USER_ID)
    items, kept_columns, warnings = catalogue(job, census.items[Col.ITEM_ID], before)
    sizes = Sizes(len(users), len(items))
    clicks, likes = write_events(folder, rows, census, items[Col.ITEM_ID])
    rejected = store.read(schemas.REJECTED, *(stage.table("rejected") for stage in (*log.stages, *randomised.stages)))

    written = [(schemas.REJECTED, rejected), (schemas.USERS, users)]
    written += [(schema, items.select(list(schema.columns))) for schema in (schemas.ITEMS, schemas.ITEM_TRAITS)]
    if study.item_file:
        written.append((schemas.UNLISTED_ITEMS, items.filter(~pl.col(LISTED)).select(Col.ITEM)))
    if kept_columns is not None:
        written.append((schemas.ITEM_COLUMNS, kept_columns))
    if firsts is not None:
        ages = item_ages(items, firsts, study.max_age)
        written.append((schemas.ITEM_AGES, ages))
        if not before and not (items[Col.AVAILABLE] & ~ages[Col.TOO_OLD]).any():
            raise InputError(
                f'No available item is as young as max_age = "{study.max_age}", counted back from the newest event.'
            )
    written += shown
    if (pairs := _randomised_pairs(study, randomised, drawn)) is not None:
        known = known_rows(pairs, users, items)
        written.append((schemas.RANDOMISED, known))
        if lost := len(pairs) - len(known):
            warnings.append(
                f"{lost:,} of the randomised log's {len(pairs):,} pairs have an unknown user or item, and are left out."
            )
    if study.truth:
        written.append((schemas.TRUTH, known_rows(read_truth(job, study.truth), users, items)))
    for schema, table in written:
        store.write(schema, table, folder / f"{schema.name}.parquet", sizes)

    read = log.total
    if read.rejected:
        warnings.append(f"{read.rejected:,} rows were rejected, and are listed in {schemas.REJECTED.name}.parquet.")
    if read.anonymous:
        warnings.append(f"{read.anonymous:,} rows have no user, by the ids under `anonymous`, and are left out.")
    overview = Overview(user=ids_of(census.users), item=ids_of(census.items), events=read.kinds)
    warnings += absurdities(overview, rows, census, items[Col.ITEM_ID])
    return TablesRecord(
        data=Counts(
            rows=read.rows,
            rejected=read.rejected,
            anonymous=read.anonymous,
            users=sizes.user,
            items=len(census.items),
            clicks=clicks,
            likes=likes,
            first_time=census.first and f"{census.first.isoformat()}Z",
            last_time=census.last and f"{census.last.isoformat()}Z",
        ),
        overview=overview,
        sizes=sizes,
        catalogue=digest_of(items[Col.ITEM_ID].to_list()),
        timed=bool(census.timed),
        has_categories=bool(items[Col.CATEGORY].count()),
        rejections=dict(rejected[Col.REASON].value_counts().sort("count", Col.REASON, descending=True).head(10).rows()),
        warnings=[*read.warnings, *randomised.total.warnings, *notes, *warnings],
    )


def _rows_and_showings(
    study: Study, files: Log, before: datetime | None
) -> tuple[pl.LazyFrame, list[tuple[DataFrameSchema, pl.DataFrame]], pl.DataFrame | None, tuple[str, ...]]:
    """The log's rows; and if it has propensities, the tables of its showings, the drawn pairs and any warnings."""
    earlier = (pl.col(Col.TIME) < before).fill_null(True) if before else pl.lit(True)
    if not study.has_propensities:
        return files.main.scan().filter(earlier), [], None, ()
    joined = files.joined()
    if study.holdout == "random" and any(source.propensity for source in study.log.all_sources):
        joined = joined._replace(rows=with_lone_slates(joined.rows))
    rows = joined.undrawn.filter(earlier) if before else joined.rows
    return rows.lazy(), [] if before else showing_tables(study, joined), drawn_pairs(study, joined), joined.warnings


def _randomised_pairs(study: Study, files: LogFiles, drawn: pl.DataFrame | None) -> pl.DataFrame | None:
    """The pairs of the randomised log and those that the server drew, each once."""
    tables = [] if drawn is None else [drawn]
    if panel := study.randomised_source:
        relevant = pl.col(Col.LIKE if panel.like else Col.CLICK).alias(Col.RELEVANT)
        tables.append(files.scan().select(Col.USER_ID, Col.ITEM_ID, relevant).collect())
    return pl.concat(tables).group_by(Col.USER_ID, Col.ITEM_ID).agg(pl.any(Col.RELEVANT)) if tables else None


def read_optional(tables: Tables, schema: DataFrameSchema) -> pl.DataFrame | None:
    """A table that only some studies have."""
    path = tables.table(str(schema.name))
    return store.read(schema, path) if path.exists() else None


def servable_ids(tables: Tables) -> set[str]:
    """The items that are available and not too old."""
    items, ages = store.read(schemas.ITEMS, tables.table("items")), read_optional(tables, schemas.ITEM_AGES)
    return set(items.filter(Col.AVAILABLE, True if ages is None else ~ages[Col.TOO_OLD])[Col.ITEM_ID])


def read_truth(job: Job, spec: FileSpec) -> pl.DataFrame:
    pieces, ids = [], (Col.USER_ID, Col.ITEM_ID)
    for table in item_tables(job, spec, Col.ITEM_ID, [Col.USER_ID, Col.PROBABILITY]):
        probability = read_numbers(table, table.column(Col.PROBABILITY), spec.decimal)[0]
        if not probability.is_between(0, 1).fill_null(False).all():
            raise InputError(f"{table.name}: every probability must be a number from 0 to 1.")
        pieces.append(pl.DataFrame({**{key: table.text(key) for key in ids}, Col.PROBABILITY: probability}))
    return pl.concat(pieces).group_by(ids).agg(pl.mean(Col.PROBABILITY).cast(pl.Float32))
