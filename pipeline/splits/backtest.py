"""The `backtest` hold-out: the log's last periods are replayed, each as if the model had been refreshed just before it.

Each period has its own tables of what was known at its start. They are numbered from earlier rows alone, so no later
row can reach a model, even through a row number. The first half of the periods are validation, and the rest are test.
Training has all that came before the first period.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import polars as pl

from data_contracts import Col, Parts, schemas, store
from data_contracts.columns import Time
from data_contracts.store import Sizes
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.config.study_settings import Signal, SplitSettings
from pipeline.ingest.duplicates import split_off_duplicates
from pipeline.ingest.events import event_pieces
from pipeline.ingest.log_files import IngestedLog, ingest_log
from pipeline.ingest.numbering import known_rows, number_slates, numbered
from pipeline.ingest.periods import boundaries
from pipeline.ingest.served import not_explored
from pipeline.ingest.tables import Tables, read_optional, read_table, tables_before
from pipeline.ingest.unbiased import RandomisedRules, randomised_pairs
from pipeline.splits.defaults import Defaults
from pipeline.splits.description import PartRecord, SlateCounts, SplitRecord, describe_part
from pipeline.splits.holdout import part_at
from pipeline.splits.impressions import ImpressionPeriod, impressions_between, write_impressions
from pipeline.splits.pairs import collapse_to_pairs, known_pairs, pairs_by_part, pairs_of_users, past_pairs
from pipeline.splits.post_click_signal import choose_signal
from pipeline.splits.rules import SplitRules
from pipeline.splits.sampling import HashSampler, IdHashes
from pipeline.splits.split import Period, Split
from pipeline.splits.view_inputs import Slates, later_clicks
from pipeline.splits.views import PeriodViews, ViewBuilder
from pipeline.storage.stage import Record, Stage, StoredTables
from pipeline.storage.workspace import Workspace


def split_by_periods(study: Study, workspace: Workspace, tables: Tables, defaults: Defaults) -> Split:
    """Split the log of these tables for a backtest, first building the tables that were known before each period."""
    periods_stage = PeriodsStage(
        events=tables.only("events"),
        period=defaults.choice.period,
        count=study.split.periods,
        has_window=bool(study.log.window),
    )
    bounds = workspace.result_of(periods_stage).record
    log = ingest_log(study, workspace, before=bounds.times[0])

    tables_at_starts = tables_before(study, workspace, log, bounds.times[:-1])

    spans = []
    tables_by_period: dict[str, Tables] = {}
    for number, (start, end) in enumerate(pairwise(bounds.times), start=1):
        part = Parts.VALIDATION if number <= study.split.periods // 2 else Parts.TEST
        name = f"{part}_{number}"
        tables_by_period[name] = tables_at_starts[number - 1]
        known_tables = tables_by_period[name].only("events", "users", "items", "truth")
        spans.append(PeriodSpan(part=part, name=name, start=start, end=end, known_tables=known_tables))

    rules = SplitRules.from_study(study, defaults)
    backtest_stage = BacktestStage(
        rules=_without_unread_keys(rules),
        randomised_rules=RandomisedRules.from_study(study),
        log=log,
        tables=tables.only("events", "users", "items", "showings", "requests"),
        sizes=tables.record.sizes,
        bounds=bounds,
        spans=tuple(spans),
    )
    stage = workspace.result_of(backtest_stage)

    periods = {}
    for part in Parts.HELD_OUT:
        names = [span.name for span in spans if span.part == part]
        periods[part] = tuple(Period(stage, name, tables_by_period[name], as_served=True) for name in names)
    training_tables = tables_by_period[spans[0].name]
    return Split(
        log=tables,
        tables=training_tables,
        stage=stage,
        periods=periods,
        training_events=training_tables.only("events"),
        rules=rules,
        defaults=defaults,
    )


def _without_unread_keys(rules: SplitRules) -> SplitRules:
    """Reset the keys that `BacktestStage` does not read, so that a change to one does not build it again."""
    settings = SplitSettings(holdout="backtest", balanced_share=rules.settings.balanced_share)
    return replace(rules, settings=settings, mask_validation=True)


class PeriodBounds(Record):
    """Where a backtest's periods lie.

    Attributes:
        times: The start of each period, and the end of the last.
        clicks_after: The number of clicks after the last period. They are too few for a period of their own.
    """

    times: list[datetime]
    clicks_after: int


@dataclass(frozen=True)
class PeriodsStage(Stage[PeriodBounds]):
    """Finds the last `count` periods of the log.

    Attributes:
        period: The length of each period, such as "1d".
        has_window: Whether a `window` has removed older events. Training may then have clicks that `events` lacks.
    """

    name = "periods"
    version = 1
    record_type = PeriodBounds

    events: StoredTables
    period: str
    count: int
    has_window: bool

    def build(self, folder: Path) -> PeriodBounds:
        clicks = store.scan(self.events.only_table).filter(Col.CLICK)
        click_times = clicks.select(Col.TIME).drop_nulls().collect(engine="streaming").to_series()
        if click_times.is_empty():
            raise InputError('holdout = "backtest" needs clicks with times, and none is left.')

        microseconds = click_times.cast(pl.Int64).to_numpy()
        bounds = pl.Series(boundaries(microseconds, self.period, self.count)).cast(Time)
        has_earlier_clicks = (click_times < bounds[0]).any()
        if not has_earlier_clicks and not self.has_window:
            raise InputError(
                f'{self.count} periods of "{self.period}" start at {bounds[0]}, and leave no clicks to train on: the '
                f"log runs from {click_times.min()!s} to {click_times.max()!s}. Shorten [split] period."
            )
        clicks_after = int((click_times >= bounds[-1]).sum())
        return PeriodBounds(times=bounds.to_list(), clicks_after=clicks_after)


@dataclass(frozen=True)
class PeriodSpan:
    """One period of a backtest, from `start` until before `end`.

    Attributes:
        name: What the names of its tables begin with.
        known_tables: The tables that are built from the rows before `start`.
    """

    part: str
    name: str
    start: datetime
    end: datetime
    known_tables: StoredTables

    def read_known_pairs(self, randomised: pl.DataFrame | None = None) -> pl.DataFrame:
        """Return the `known_pairs` of the events before the period."""
        pieces = event_pieces(self.known_tables.table("events"), self.name)
        return pl.concat(known_pairs(collapse_to_pairs(piece), randomised) for piece in pieces)


class _PeriodEvents(NamedTuple):
    """A period's events, and the tables that their row numbers refer to: the known ids first, and then the new ones."""

    events: pl.DataFrame
    users: pl.DataFrame
    items: pl.DataFrame


@dataclass(frozen=True)
class BacktestStage(Stage[SplitRecord]):
    """Writes `pairs`, and for each period the tables that a `Period` names, with its own `users` and `items`.

    Attributes:
        log: The rows from which each period's events are taken. They have ids in place of row numbers, and are not yet
            filtered.
        tables: The whole log's tables, from which `pairs` and the impressions are made.
        sizes: The numbers of users and items in `tables`.
    """

    name = "split"
    version = 2
    record_type = SplitRecord

    rules: SplitRules
    randomised_rules: RandomisedRules
    log: IngestedLog
    tables: StoredTables
    sizes: Sizes
    bounds: PeriodBounds
    spans: tuple[PeriodSpan, ...]

    def build(self, folder: Path) -> SplitRecord:
        validation_spans = [span for span in self.spans if span.part == Parts.VALIDATION]
        test_spans = [span for span in self.spans if span.part == Parts.TEST]
        validation_start = validation_spans[0].start
        test_start = test_spans[0].start
        cuts = [validation_start, test_start]
        self._write_pairs(folder, cuts)

        choice = choose_signal(self.rules, validation_spans[0].read_known_pairs())
        return SplitRecord(
            cuts=cuts,
            boundaries=self.bounds.times,
            clicks_after_boundaries=self.bounds.clicks_after,
            validation=self._write_part(folder, validation_spans, choice.signal, hidden_from=test_start),
            test=self._write_part(folder, test_spans, choice.signal, hidden_from=None),
            holdout=self.rules.holdout,
            post_click=choice.signal,
            bought_likes=choice.likes_look_bought,
            explored=self.rules.only_explores,
            sessions_are_users=self.rules.sessions_are_users,
        )

    def _write_pairs(self, folder: Path, cuts: Sequence[datetime]) -> None:
        """Write the whole log's pairs by part, for the report and the user. Nothing is trained or measured on them."""
        part = part_at(pl.col(Col.TIME), cuts)
        with store.writing(schemas.PAIRS, folder / "pairs.parquet", self.sizes) as add_pairs:
            for events in event_pieces(self.tables.table("events"), "split"):
                add_pairs(pairs_by_part(events.with_columns(part)))

    def _write_part(
        self, folder: Path, spans: Sequence[PeriodSpan], signal: Signal, hidden_from: datetime | None
    ) -> PartRecord:
        """Write the tables of one part's periods, and return its record.

        Args:
            hidden_from: Impressions and explored rows from this time on are left out, and so are such late clicks on
                earlier ones. This keeps test out of validation. None hides nothing.
        """
        periods = []
        for span in spans[:-1]:
            periods.append(self._write_period(folder, span, signal, truth=None, randomised=None))
        # The truth and the randomised log belong to no period, so they are measured once for each part, at its end.
        last_span = spans[-1]
        truth = read_optional(last_span.known_tables, schemas.TRUTH)
        randomised = self._read_randomised(last_span, hidden_from)
        periods.append(self._write_period(folder, last_span, signal, truth, randomised))

        slate_counts = [period.slate_counts for period in periods if period.slate_counts is not None]
        slates = SlateCounts.from_periods(slate_counts) if slate_counts else None
        impressions = write_impressions(folder, self.rules, self.tables, _impression_periods(spans, hidden_from))
        return describe_part(pl.concat(period.rows for period in periods), slates, impressions)

    def _read_randomised(self, span: PeriodSpan, hidden_from: datetime | None) -> pl.DataFrame | None:
        """Return the randomised pairs whose user and item are known at the period's start.

        The result is None if the study has neither a randomised log nor explored rows.
        """
        pairs = randomised_pairs(self.randomised_rules, self.log, hidden_from)
        if pairs is None:
            return None
        users = read_table(span.known_tables, schemas.USERS)
        items = read_table(span.known_tables, schemas.ITEMS)
        return known_rows(pairs, users, items)

    def _write_period(
        self,
        folder: Path,
        span: PeriodSpan,
        signal: Signal,
        truth: pl.DataFrame | None,
        randomised: pl.DataFrame | None,
    ) -> PeriodViews:
        """Write a period's tables. Return its views as `describe_part` needs them: by id, and with popularity."""
        known_items = read_table(span.known_tables, schemas.ITEMS)
        events, users, items = self._read_events(span, known_items)
        sizes = Sizes(len(users), len(items))
        hashes = {Col.USER: IdHashes(users[Col.USER_ID]), Col.ITEM: IdHashes(items[Col.ITEM_ID])}
        builder = ViewBuilder(
            rules=self.rules,
            training_pairs=span.read_known_pairs(randomised),
            training_events=store.scan(span.known_tables.table("events")),
            sizes=sizes,
            sampler=HashSampler(self.rules.seed, hashes),
            truth=truth,
            signal=signal,
            known_items=len(known_items),
        )

        past = past_pairs(pairs_of_users(builder.training_pairs, events[Col.USER]), self.rules.exclude)
        moment = pl.col(Col.TIME).cast(pl.Int64).alias(Col.MOMENT)
        clicks = later_clicks(self.rules, events.with_columns(moment), is_held_out=pl.lit(True))
        views = builder.build(
            span.part, collapse_to_pairs(events), Slates.from_events(events, past), clicks, past, randomised
        )

        store.write(schemas.VIEW_ROWS, views.rows, folder / f"{span.name}.parquet", sizes)
        store.write(schemas.PAST, past, folder / f"{span.name}_past.parquet", sizes)
        store.write(schemas.LATER_CLICKS, clicks, folder / f"{span.name}_clicks.parquet", sizes)
        store.write(schemas.USERS, users, folder / f"{span.name}_users.parquet", sizes)
        store.write(schemas.ITEMS, items, folder / f"{span.name}_items.parquet", sizes)

        # Each period numbers its own users, items and slates. Ids let the rows of several periods be counted together.
        rows_by_id = builder.with_popularity(views.rows).with_columns(
            slate=pl.format(f"{span.name} {{}}", Col.SLATE),
            user=users[Col.USER_ID].gather(views.rows[Col.USER]),
            item=items[Col.ITEM_ID].gather(views.rows[Col.ITEM]),
        )
        return PeriodViews(rows_by_id, views.slate_counts)

    def _read_events(self, span: PeriodSpan, known_items: pl.DataFrame) -> _PeriodEvents:
        """Read the period's events, and give row numbers to the users and items that are new in it."""
        is_in_period = pl.col(Col.TIME).is_between(span.start, span.end, "left")
        rows = not_explored(self.log.scan()).filter(is_in_period).collect(engine="streaming")
        rows, _ = split_off_duplicates(rows)

        users = _append_new_ids(read_table(span.known_tables, schemas.USERS), rows, Col.USER, Col.USER_ID)
        items = _append_new_ids(known_items, rows, Col.ITEM, Col.ITEM_ID)
        # No list could have held an item that was not known, so a click on a new item is a miss.
        items = items.with_columns(pl.col(Col.AVAILABLE).fill_null(False))

        numbered_rows = numbered(rows.lazy(), users[Col.USER_ID], items[Col.ITEM_ID]).collect()
        events, _ = number_slates(numbered_rows)
        return _PeriodEvents(events, users, items)


def _append_new_ids(table: pl.DataFrame, rows: pl.DataFrame, number_column: str, id_column: str) -> pl.DataFrame:
    """Return the `users` or `items` table, and after it a row for each id of `rows` that it lacks."""
    newcomers = rows.select(id_column).unique().join(table, id_column, "anti").sort(id_column)
    row_numbers = pl.int_range(pl.len(), dtype=pl.Int32).alias(number_column)
    return pl.concat([table, newcomers], how="diagonal").with_columns(row_numbers)


def _impression_periods(spans: Sequence[PeriodSpan], hidden_from: datetime | None) -> Iterator[ImpressionPeriod]:
    """Yield the periods one at a time, since each holds all the pairs that were known at its start."""
    for span in spans:
        yield ImpressionPeriod(
            name=span.name,
            select=partial(impressions_between, start=span.start, end=span.end),
            known_tables=span.known_tables,
            known_pairs=span.read_known_pairs(),
            held_out_from=span.start,
            hidden_from=hidden_from,
        )
