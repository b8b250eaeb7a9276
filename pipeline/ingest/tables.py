"""The stage that turns all of a study's files into `events`, `users`, `items` and the tables beside them."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import polars as pl
from pandera.polars import DataFrameSchema

from data_contracts import Col, schemas, store
from data_contracts.store import Sizes
from pipeline.config.errors import InputError
from pipeline.config.findings import Finding, collapse_repeats
from pipeline.config.study import Study
from pipeline.ingest.account import AccountLine, Kind, add_up, close_account
from pipeline.ingest.attributes import read_users, users_without_a_row
from pipeline.ingest.catalogue import LISTED, catalogue
from pipeline.ingest.census import Census, apply_minimums, take_census
from pipeline.ingest.events import write_events
from pipeline.ingest.forgotten import Forgotten
from pipeline.ingest.freshness import in_window, item_ages, newest_time
from pipeline.ingest.item_file import ItemFile, read_item_file
from pipeline.ingest.log_files import IngestedLog, ingest_log
from pipeline.ingest.numbering import ROW_NUMBER, known_rows
from pipeline.ingest.served import not_explored
from pipeline.ingest.unbiased import RandomisedRules, randomised_pairs, read_truth
from pipeline.sources.file_stages import local_files
from pipeline.storage.digests import digest_of
from pipeline.storage.file_digests import FileChanged, file_digests, retry_if_file_changed, watch_files
from pipeline.storage.limits import BYTES_PER_CLICK, require_memory
from pipeline.storage.stage import Executor, Record, Stage, StageResult, StoredTables, run_serially
from pipeline.storage.workspace import Workspace

_REASONS_COUNTED = 10
# Stores a table in the folder of the stage that is being built.
_Write = Callable[[DataFrameSchema, pl.DataFrame], None]


class Counts(Record):
    """The size of a log, which the summary has as `data`.

    Attributes:
        rows: The rows that were read.
        rejected: Those that have a fault.
        anonymous: Those that were left out as guests'.
        users: This and the counts below are of what every filter has left.
        clicks: The distinct pairs of a user and an item that they clicked.
        likes: The same for likes.
    """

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
        """All but the times."""
        return {key: value for key, value in self if isinstance(value, int)}

    @property
    def sentence(self) -> str:
        """The main counts, for a message."""
        clicks = f"{self.clicks:,} clicks by {self.users:,} users on {self.items:,} items"
        if self.first_time:
            clicks += f", from {self.first_time} to {self.last_time}"
        return f"The log's {self.rows:,} rows give {clicks}."


class TablesRecord(Record):
    """What the tables hold, and what became of the rows that they lack.

    Attributes:
        account: The fate of every row that was read, for each kind of event.
        kinds: The usable rows of each kind in the files, before `window`, the minimums and the search for duplicates.
        catalogue: A digest of the items' ids.
        attributes: The names of the users' attributes.
        context: The names of the columns of the context.
        item_timezone: The zone of the item file, in which a request's `where` means its dates.
        rejections: The number of rejected rows, for each of the commonest reasons.
        left_out: The number of users that the "window" removed, and that the "minimums" did.
        newest: The time from which `window` and `max_age` count back, or None if the study has neither.
        findings: The warnings.
        severe_findings: What is known to be wrong. The health check decides what comes of it.
    """

    data: Counts
    account: list[AccountLine]
    kinds: list[Kind]
    sizes: Sizes
    catalogue: str
    timed: bool
    has_categories: bool
    attributes: list[str]
    context: list[str]
    item_timezone: str
    rejections: dict[str, int]
    left_out: dict[str, int]
    newest: datetime | None
    findings: list[Finding]
    severe_findings: list[Finding]


Tables = StageResult[TablesRecord]


def build_tables(study: Study, workspace: Workspace, executor: Executor = run_serially) -> Tables:
    """Return `events`, `users`, `items`, `item_traits`, `slates`, `rejected`, and any others that the study asks for.

    Raises:
        InputError: A file cannot be read, or the log is left without clicks.
    """
    return tables_of(study, workspace, ingest_log(study, workspace, executor))


def tables_of(study: Study, workspace: Workspace, log: IngestedLog) -> Tables:
    """Return the tables of the whole log."""
    (tables,) = tables_before(study, workspace, log, [None])
    return tables


@retry_if_file_changed
def tables_before(
    study: Study, workspace: Workspace, log: IngestedLog, times: Sequence[datetime | None]
) -> list[Tables]:
    """Return for each time the tables that the log's earlier rows would have given then. None stands for all rows."""
    side_files = _list_side_files(study, workspace)
    confirm = watch_files([path for paths in side_files.values() for path in paths])
    digests = {table: list(file_digests(workspace, paths).values()) for table, paths in side_files.items()}
    # The item file may be far larger than the log, so it is read at most once for all the times.
    read_once = cache(partial(read_item_file, study, workspace))
    stages = [TablesStage(study, workspace, log, time, side_files, digests, confirm, read_once) for time in times]
    return [workspace.result_of(stage) for stage in stages]


def read_table(tables: StageResult[Record] | StoredTables, schema: DataFrameSchema) -> pl.DataFrame:
    """Return the whole of the table that has this schema."""
    return store.read(schema, tables.table(str(schema.name)))


def read_optional(tables: Tables | StoredTables, schema: DataFrameSchema) -> pl.DataFrame | None:
    """Return a table that only some studies have, or None."""
    if tables.table(str(schema.name)).exists():
        return read_table(tables, schema)
    return None


def ids_of(tables: Tables | StoredTables) -> tuple[pl.Series, pl.Series]:
    """Return the ids of the users and of the items, by row number."""
    return read_table(tables, schemas.USERS)[Col.USER_ID], read_table(tables, schemas.ITEMS)[Col.ITEM_ID]


def servable_ids(tables: Tables) -> set[str]:
    """Return the items that are available and not too old."""
    items = read_table(tables, schemas.ITEMS)
    is_servable = items[Col.AVAILABLE]
    ages = read_optional(tables, schemas.ITEM_AGES)
    if ages is not None:
        is_servable &= ~ages[Col.TOO_OLD]
    return set(items[Col.ITEM_ID].filter(is_servable))


def _list_side_files(study: Study, workspace: Workspace) -> dict[str, list[Path]]:
    """Return the files of each table that the study has besides its logs."""
    specs = {"items": study.items, "truth": study.truth, "users": study.users}
    return {table: list(local_files(study, workspace, spec)) for table, spec in specs.items() if spec}


class _FilteredRows(NamedTuple):
    """The rows that `window` and the minimums leave. `left_out` and `newest` are as in `TablesRecord`."""

    rows: pl.LazyFrame
    census: Census
    left_out: dict[str, int]
    newest: datetime | None


@dataclass(frozen=True)
class TablesStage(Stage[TablesRecord]):
    """Numbers the users and the items, and writes the study's tables.

    Attributes:
        before: The time up to which the log is read, as for a period of a backtest, or None for all of it.
        confirm: Raises `FileChanged` if a side file is no longer as it was when `side_digests` were taken.
        read_item_file: Returns the item file, or None if the study has none.
    """

    version = 2
    record_type = TablesRecord

    study: Study
    workspace: Workspace
    log: IngestedLog
    before: datetime | None
    side_files: dict[str, list[Path]]
    side_digests: dict[str, list[str]]
    confirm: Callable[[], None]
    read_item_file: Callable[[], ItemFile | None]

    @property
    def name(self) -> str:
        return f"tables:before {self.before}" if self.before else "tables"

    def cache_key(self) -> object:
        """Of the study, only these keys are read. Where its files are does not matter."""
        study = self.study
        side_specs = [spec.but(path=()) if spec else None for spec in (study.items, study.truth, study.users)]
        return {
            "log": [self.log, self.before, RandomisedRules.from_study(study)],
            "filters": [study.log.window, study.log.min_user_clicks, study.log.min_item_clicks],
            "side files": [side_specs, self.side_digests],
            "users": [study.context, Forgotten.of(self.workspace, study.name)],
        }

    def build(self, folder: Path) -> TablesRecord:
        try:
            return self._write_tables(folder)
        finally:
            self.confirm()
            if _list_side_files(self.study, self.workspace) != self.side_files:
                raise FileChanged("The item or user files changed while they were being read. Try again.")

    def _write_tables(self, folder: Path) -> TablesRecord:
        all_rows = self.log.scan()
        if self.before:
            all_rows = not_explored(all_rows).filter((pl.col(Col.TIME) < self.before).fill_null(True))
        rows, census, left_out, newest = self._filter(all_rows)

        users = census.users.select(ROW_NUMBER.alias(Col.USER), Col.USER_ID)
        items, kept_columns, findings = catalogue(self.study, self.read_item_file(), census.items, self.before)
        sizes = Sizes(len(users), len(items))

        def write(schema: DataFrameSchema, table: pl.DataFrame) -> None:
            store.write(schema, schemas.select_columns(schema, table), folder / f"{schema.name}.parquet", sizes)

        write(schemas.USERS, users)
        write(schemas.ITEMS, items)
        write(schemas.ITEM_TRAITS, items)
        if self.study.item_file:
            write(schemas.UNLISTED_ITEMS, items.filter(~pl.col(LISTED)))
        if kept_columns is not None:
            write(schemas.ITEM_COLUMNS, kept_columns)
        if self.study.max_age:
            write(schemas.ITEM_AGES, self._measure_ages(items, all_rows, newest))
        attributes, user_findings = self._write_user_attributes(write, users)
        findings += user_findings + self._write_unbiased_pairs(write, users, items)

        files = (*self.log.main.files, *self.log.randomised.files)
        rejected = store.read(schemas.REJECTED, *[file.stage.table("rejected") for file in files])
        write(schemas.REJECTED, rejected)
        reasons = rejected[Col.REASON].value_counts().sort("count", Col.REASON, descending=True)
        self._copy_impressions(folder)

        read = self.log.main.total.account
        events = write_events(folder, rows, census, items[Col.ITEM_ID], [line.kind for line in read])
        earlier_duplicates = self.log.joined.record.duplicates if self.log.joined else []
        account = close_account(read, events.account + earlier_duplicates)
        total = add_up(account)
        findings = self._list_findings_of_files() + findings

        return TablesRecord(
            data=Counts(
                rows=total.rows,
                rejected=total.rejected,
                anonymous=total.guests,
                users=sizes.user,
                items=len(census.items),
                clicks=events.clicked_pairs,
                likes=events.liked_pairs,
                first_time=_as_iso(census.first),
                last_time=_as_iso(census.last),
            ),
            account=account,
            kinds=[Kind(line.kind, line.kept, line.clicks, line.engaged, line.likes) for line in read if line.kept],
            sizes=sizes,
            catalogue=digest_of(items[Col.ITEM_ID].to_list()),
            timed=bool(census.timed),
            has_categories=bool(items[Col.CATEGORY].count()),
            attributes=attributes,
            context=self.study.context,
            item_timezone=self.study.items.timezone if self.study.items else "",
            rejections=dict(reasons.head(_REASONS_COUNTED).rows()),
            left_out=left_out,
            newest=newest,
            findings=[finding for finding in findings if not finding.severe],
            severe_findings=[finding for finding in findings if finding.severe],
        )

    def _filter(self, rows: pl.LazyFrame) -> _FilteredRows:
        """Apply `window`, and then the minimum counts."""
        log = self.study.log
        newest = newest_time(rows) if log.window or self.study.max_age else None
        users_outside_window = 0
        if log.window:
            all_users = rows.select(pl.n_unique(Col.USER_ID)).collect(engine="streaming").item()
            rows = rows.filter(in_window(log.window, newest))
            census = take_census(rows)
            users_outside_window = all_users - len(census.users)
        else:
            census = take_census(rows)

        if not census.clicks:
            raise InputError(self._explain_no_clicks(census))
        advice = "Keep fewer with `window`, `where` or a narrower `path`."
        require_memory(f"A log of {census.clicks:,} clicks", census.clicks * BYTES_PER_CLICK, advice)

        users_in_window = len(census.users)
        if log.min_user_clicks or log.min_item_clicks:
            rows = apply_minimums(rows, census, log)
            census = take_census(rows)
        left_out = {"window": users_outside_window, "minimums": users_in_window - len(census.users)}
        return _FilteredRows(rows, census, left_out, newest)

    def _explain_no_clicks(self, census: Census) -> str:
        total = add_up(self.log.main.total.account)
        counts = f"{total.rows:,} rows were read and {census.rows:,} kept"
        if self.before:
            return f"The log has no clicks before {self.before}: {counts}. Check [split] period and periods."
        keys = "`where` and `click`"
        if self.study.log.window:
            keys = f"`window`, {keys}"
        if total.guests:
            keys += ", and `anonymous`"
        return f"The log has no clicks: {counts}. Check {keys}."

    def _measure_ages(self, items: pl.DataFrame, all_rows: pl.LazyFrame, newest: datetime | None) -> pl.DataFrame:
        max_age = self.study.max_age
        ages = item_ages(items, all_rows, max_age, newest)
        is_servable = items[Col.AVAILABLE] & ~ages[Col.TOO_OLD]
        if not self.before and not is_servable.any():
            raise InputError(
                f'No available item is as young as max_age = "{max_age}", counted back from the newest event.'
            )
        return ages

    def _write_user_attributes(self, write: _Write, users: pl.DataFrame) -> tuple[list[str], list[Finding]]:
        """Write `user_attributes` if the study has a user file. Return the attributes' names, and any findings."""
        if not self.study.users:
            return [], []
        described, attributes, findings = read_users(self.study, self.workspace, self.study.users)
        described = Forgotten.of(self.workspace, self.study.name).left_out_of(described)
        write(schemas.USER_ATTRIBUTES, described)
        if self.before:
            return attributes, []
        return attributes, findings + users_without_a_row(described, users[Col.USER_ID])

    def _write_unbiased_pairs(self, write: _Write, users: pl.DataFrame, items: pl.DataFrame) -> list[Finding]:
        """Write `truth` and `randomised`, if the study has them. Return any finding."""
        if self.study.truth:
            truth = read_truth(self.study, self.workspace, self.study.truth)
            write(schemas.TRUTH, known_rows(truth, users, items))

        pairs = randomised_pairs(RandomisedRules.from_study(self.study), self.log, self.before)
        if pairs is None:
            return []
        known_pairs = known_rows(pairs, users, items)
        write(schemas.RANDOMISED, known_pairs)
        if len(known_pairs) == len(pairs):
            return []
        counted = f"{len(pairs) - len(known_pairs):,} of the randomised log's {len(pairs):,} pairs"
        return [Finding("unknown pairs", f"{counted} have an unknown user or item, and are left out.")]

    def _copy_impressions(self, folder: Path) -> None:
        if self.before or not self.log.joined:
            return
        for table in ("showings", "requests"):
            path = self.log.joined.table(table)
            if path.exists():
                shutil.copyfile(path, folder / path.name)

    def _list_findings_of_files(self) -> list[Finding]:
        log = self.log
        read = log.main.total
        findings = [*log.main.losses, *log.randomised.losses]
        findings += collapse_repeats([*read.findings, *log.randomised.total.findings])
        if log.joined:
            findings += log.joined.record.findings
        elif self.study.served:
            findings.append(Finding("nothing served", "[served] names no file yet. `recause serve --log` writes them."))

        total = add_up(read.account)
        counted_rows = [
            ("rejected", total.rejected, "were rejected, and are listed in rejected.parquet"),
            ("anonymous", total.guests, "have no user, by the ids under `anonymous`, and are left out"),
            ("guests", read.guests_kept, "name no user. Each goes to the user of its session, or else to a new one"),
        ]
        for kind, rows, what in counted_rows:
            if rows:
                findings.append(Finding(kind, f"{rows:,} rows {what}."))
        return findings


def _as_iso(time: datetime | None) -> str | None:
    if time is None:
        return None
    return f"{time.isoformat()}Z"
