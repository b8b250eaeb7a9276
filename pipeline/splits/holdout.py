"""The four ways of giving each event a part."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts.names import Col, Parts
from data_contracts.schemas import Part, Time
from pipeline.config.errors import InputError
from pipeline.config.study import Holdout, Split
from pipeline.ingest.times import read_times
from pipeline.splits.balance import draw_balanced
from pipeline.splits.hash_sampler import HashSampler

_HOUR = 3_600_000_000


class Dealer(NamedTuple):
    """`parts` gives the part of each event in a piece. The `time` hold-out also has its two `cuts`."""

    parts: Callable[[pl.DataFrame], pl.Series]
    cuts: list[datetime] | None = None


def dealer_of(events: pl.LazyFrame, holdout: Holdout, split: Split, sampler: HashSampler) -> Dealer:
    """Whatever a hold-out must know of all the events is found here, once."""
    if holdout == "given":
        return Dealer(lambda piece: piece[Col.PART])
    if holdout == "random":
        return Dealer(lambda piece: _named(_at_random(piece, split, sampler)))
    if holdout == "intervened":
        return Dealer(partial(_as_drawn, _intervened(events, split, sampler)))
    cuts = read_cuts(split) if split.cuts else _cuts(events, split)
    return Dealer(partial(_by_time, cuts), cuts.to_list())


def read_cuts(split: Split) -> pl.Series:
    cuts = read_times(pl.Series([str(cut) for cut in split.cuts or ()]), "", "[split] cuts")
    if cuts.has_nulls() or cuts[0] >= cuts[1]:
        raise InputError("[split] cuts must be two times in rising order, such as [2024-03-01, 2024-03-08].")
    return cuts


def _named(numbers: pl.Series) -> pl.Series:
    return pl.Series(Col.PART, Parts.ALL, Part).gather(numbers)


def _at_random(events: pl.DataFrame, split: Split, sampler: HashSampler) -> pl.Series:
    number = sampler.draw("part", events, *Col.PAIR)
    if events[Col.SLATE].count():
        number = np.where(
            events[Col.SLATE].is_null().to_numpy(), number, sampler.draw("part", events, Col.USER, Col.SLATE)
        )
    return pl.Series(np.searchsorted(np.cumsum(split.shares[:2]), number).astype(np.uint8))


def _by_time(cuts: pl.Series, events: pl.DataFrame) -> pl.Series:
    """A slate goes whole to the part in which it began."""
    start = events[Col.TIME]
    if events[Col.SLATE].count():
        by_slate = pl.when(pl.col(Col.SLATE).is_null()).then(Col.TIME).otherwise(pl.min(Col.TIME).over(Col.SLATE))
        start = events.select(by_slate).to_series()
    return _named(((start >= cuts[0]).cast(pl.UInt8) + (start >= cuts[1]).cast(pl.UInt8)).fill_null(0))


def _cuts(events: pl.LazyFrame, split: Split) -> pl.Series:
    """The times before which the shares of the rows lie, found by the hour first so that no row is held."""
    time, rows = pl.col(Col.TIME).cast(pl.Int64), pl.col("rows")
    # Rows outside slates are histories. Counting them could leave no slate to train on.
    slates = events.drop_nulls(Col.SLATE).group_by(Col.SLATE).agg(time.min(), rows=pl.len()).drop_nulls(Col.TIME)
    starts = slates.select(Col.TIME, rows).collect(engine="streaming")
    counted = starts.lazy() if len(starts) else events.drop_nulls(Col.TIME).select(time, rows=1)

    def counts(some: pl.LazyFrame, by: pl.Expr) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        values, sizes = some.group_by(by).agg(rows.cast(pl.Int64).sum()).collect(engine="streaming").sort(Col.TIME)
        return values.to_numpy(), sizes.to_numpy().cumsum()

    hours, by_hour = counts(counted, time // _HOUR)
    if not len(hours):
        raise InputError('holdout = "time" needs rows with times, and none is left.')
    cuts = []
    for share in np.cumsum(split.shares[:2]):
        place = int(by_hour[-1] * share + 1e-6)
        hour = int(np.searchsorted(by_hour, place, "right"))
        times, by_time = counts(counted.filter(time // _HOUR == hours[hour]), time)
        cuts.append(times[np.searchsorted(by_time + by_hour[hour] - by_time[-1], place, "right")])
    return pl.Series(cuts).cast(Time)


def _as_drawn(drawn: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
    drawn = drawn.filter(pl.col(Col.USER).is_between(events[Col.USER].min(), events[Col.USER].max()))
    return _named(events.select(*Col.PAIR).join(drawn, Col.PAIR, "left", maintain_order="left")["number"].fill_null(0))


def _intervened(events: pl.LazyFrame, split: Split, sampler: HashSampler) -> pl.DataFrame:
    """DICE's protocol: a balanced draw of the clicked pairs goes 1 : 1 : 2 to the parts, and all else to train."""
    pairs = events.filter(Col.CLICK).select(*Col.PAIR).unique().collect(engine="streaming")
    item = pairs[Col.ITEM].to_numpy()
    drawn = pairs.filter(
        draw_balanced(np.bincount(item)[item], sampler.draw("balance", pairs, *Col.PAIR), split.balanced_share)
    )
    quarter = 4 * sampler.draw("part", drawn, *Col.PAIR).argsort().argsort() // len(drawn)
    return drawn.with_columns(number=np.minimum(quarter, 2))
