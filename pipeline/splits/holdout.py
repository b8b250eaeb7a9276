"""The ways of giving each event a part, but for the backtest."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts import Col, Parts
from data_contracts.schemas import Part, Time
from pipeline.config.errors import InputError
from pipeline.config.study import Holdout, SplitSettings
from pipeline.ingest.times import read_times
from pipeline.splits.balance import draw_balanced
from pipeline.splits.hash_sampler import HashSampler

_HOUR = 3_600_000_000
_SESSION = pl.col(Col.SESSION)
_IN_ONE_OF_SEVERAL_SESSIONS = (_SESSION > 0) & (_SESSION.min() != _SESSION.max()).over(Col.USER)


class Splitter(NamedTuple):
    """`parts` gives the part of each event in a piece. The `time` hold-out also has its two `cuts`."""

    parts: Callable[[pl.DataFrame], pl.Series]
    cuts: list[datetime] | None = None


def splitter_of(events: pl.LazyFrame, holdout: Holdout, split: SplitSettings, sampler: HashSampler) -> Splitter:
    """Whatever a hold-out must know of all the events is found here, once."""
    if holdout == "given":
        return Splitter(lambda piece: piece[Col.PART])
    if holdout == "last":
        return Splitter(_last)
    if holdout == "random":
        return Splitter(partial(_at_random, split, sampler))
    if holdout == "intervened":
        return Splitter(partial(_as_drawn, _intervened(events, split, sampler)))
    cuts = (read_cuts(split) if split.cuts else _cuts(events, split)).to_list()
    return Splitter(lambda piece: piece.select(part_at(slate_start(Col.SLATE), cuts)).to_series(), cuts)


def read_cuts(split: SplitSettings) -> pl.Series:
    cuts = read_times(pl.Series([str(cut) for cut in split.cuts or ()]), "", "[split] cuts")
    if cuts.has_nulls() or cuts[0] >= cuts[1]:
        raise InputError("[split] cuts must be two times in rising order, such as [2024-03-01, 2024-03-08].")
    return cuts


def slate_start(*slate: str) -> pl.Expr:
    """When a row's slate began, since a slate goes whole to one part. The last of its columns is null outside one."""
    return pl.when(pl.col(slate[-1]).is_null()).then(Col.TIME).otherwise(pl.min(Col.TIME).over(slate))


def part_at(time: pl.Expr, cuts: Sequence[datetime]) -> pl.Expr:
    """A row without a time goes to training."""
    held_out = pl.when(time >= cuts[1]).then(pl.lit(Parts.TEST)).when(time >= cuts[0]).then(pl.lit(Parts.VALIDATION))
    return held_out.otherwise(pl.lit(Parts.TRAIN)).cast(Part).alias(Col.PART)


def part_of_draw(uniform: NDArray[np.float64], split: SplitSettings) -> pl.Series:
    return _named(pl.Series(np.searchsorted(np.cumsum(split.shares[:2]), uniform)))


def _named(numbers: pl.Series) -> pl.Series:
    return pl.Series(Col.PART, Parts.ALL, Part).gather(numbers)


def _at_random(split: SplitSettings, sampler: HashSampler, events: pl.DataFrame) -> pl.Series:
    uniform = sampler.draw("part", events, *Col.PAIR)
    if Col.SESSION in events.columns:
        is_one_of_several = events.select(_IN_ONE_OF_SEVERAL_SESSIONS).to_series()
        uniform = np.where(is_one_of_several, sampler.draw("part", events, Col.USER, Col.SESSION), uniform)
    if events[Col.SLATE].count():
        uniform = np.where(events[Col.SLATE].is_null(), uniform, sampler.draw("part", events, Col.USER, Col.SLATE))
    return part_of_draw(uniform, split)


def _last(events: pl.DataFrame) -> pl.Series:
    """A user's last session with a click is test, and the one before is validation. Their first always trains.

    Outside sessions, a slate or else a moment stands for one.
    """
    moment, start = pl.col(Col.MOMENT), pl.col("start")
    starts = pl.when(pl.col(Col.SLATE).is_null()).then(moment).otherwise(moment.min().over(Col.SLATE))
    if Col.SESSION in events.columns:
        starts = pl.when(_IN_ONE_OF_SEVERAL_SESSIONS).then(moment.min().over(Col.USER, Col.SESSION)).otherwise(starts)
    rows = events.select(Col.USER, Col.CLICK, start=starts)
    clicked = rows.filter(Col.CLICK).unique().filter(start > start.min().over(Col.USER)).sort(start)
    cuts = clicked.group_by(Col.USER).agg(test=start.last(), validation=start.tail(2).first())
    rows = rows.join(cuts, Col.USER, "left", maintain_order="left")
    return _named(rows.select(pl.sum_horizontal(start >= pl.col(*Parts.HELD_OUT))).to_series())


def _cuts(events: pl.LazyFrame, split: SplitSettings) -> pl.Series:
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
        rank = int(by_hour[-1] * share + 1e-6)
        hour = int(np.searchsorted(by_hour, rank, "right"))
        times, by_time = counts(counted.filter(time // _HOUR == hours[hour]), time)
        cuts.append(times[np.searchsorted(by_time + by_hour[hour] - by_time[-1], rank, "right")])
    return pl.Series(cuts).cast(Time)


def _as_drawn(drawn: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
    drawn = drawn.filter(pl.col(Col.USER).is_between(events[Col.USER].min(), events[Col.USER].max()))
    return _named(events.select(*Col.PAIR).join(drawn, Col.PAIR, "left", maintain_order="left")["number"].fill_null(0))


def _intervened(events: pl.LazyFrame, split: SplitSettings, sampler: HashSampler) -> pl.DataFrame:
    """DICE's protocol: a balanced draw of the clicked pairs goes 1 : 1 : 2 to the parts, and all else to train."""
    pairs = events.filter(Col.CLICK).select(*Col.PAIR).unique().collect(engine="streaming")
    item = pairs[Col.ITEM].to_numpy()
    uniform = sampler.draw("balance", pairs, *Col.PAIR)
    drawn = pairs.filter(draw_balanced(np.bincount(item)[item], uniform, split.balanced_share))
    quarter = 4 * sampler.draw("part", drawn, *Col.PAIR).argsort().argsort() // len(drawn)
    return drawn.with_columns(number=np.minimum(quarter, 2))
