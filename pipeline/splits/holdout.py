"""The four ways of giving each event a part."""

from datetime import datetime

import numpy as np
import polars as pl

from data_contracts.names import Col, Parts
from data_contracts.schemas import Part, Time
from pipeline.config.errors import InputError
from pipeline.config.study import Holdout, Split
from pipeline.ingest.times import read_times
from pipeline.splits.balance import draw_balanced
from pipeline.splits.hash_sampler import HashSampler


def assign_parts(
    events: pl.DataFrame, holdout: Holdout, split: Split, sampler: HashSampler
) -> tuple[pl.DataFrame, list[datetime] | None]:
    """The events with their parts, and under the `time` hold-out the two cuts."""
    if holdout == "given":
        return events, None
    if holdout == "time":
        return _by_time(events, split)
    numbers = _at_random(events, split, sampler) if holdout == "random" else _intervened(events, split, sampler)
    return events.with_columns(_named(numbers)), None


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


def _by_time(events: pl.DataFrame, split: Split) -> tuple[pl.DataFrame, list[datetime]]:
    start = events[Col.TIME]
    counted = start
    if events[Col.SLATE].count():
        by_slate = pl.when(pl.col(Col.SLATE).is_null()).then(Col.TIME).otherwise(pl.min(Col.TIME).over(Col.SLATE))
        start = events.select(by_slate).to_series()
        # Rows outside slates are histories. Counting them could leave no slate to train on.
        counted = start.filter(events[Col.SLATE].is_not_null() & start.is_not_null())
    if split.cuts:
        cuts = read_cuts(split)
    else:
        ordered = (counted if len(counted) else start).drop_nulls().sort()
        if ordered.is_empty():
            raise InputError('holdout = "time" needs rows with times, and none is left.')
        cuts = ordered.gather([int(len(ordered) * share + 1e-6) for share in np.cumsum(split.shares[:2])]).cast(Time)
    numbers = ((start >= cuts[0]).cast(pl.UInt8) + (start >= cuts[1]).cast(pl.UInt8)).fill_null(0)
    return events.with_columns(_named(numbers)), cuts.to_list()


def _intervened(events: pl.DataFrame, split: Split, sampler: HashSampler) -> pl.Series:
    """DICE's protocol: a balanced draw of the clicked pairs goes 1 : 1 : 2 to the parts, and all else to train."""
    pairs = events.filter(Col.CLICK).select(*Col.PAIR).unique()
    item = pairs[Col.ITEM].to_numpy()
    drawn = pairs.filter(
        draw_balanced(np.bincount(item)[item], sampler.draw("balance", pairs, *Col.PAIR), split.balanced_share)
    )
    quarter = 4 * sampler.draw("part", drawn, *Col.PAIR).argsort().argsort() // len(drawn)
    drawn = drawn.with_columns(number=np.minimum(quarter, 2))
    return events.select(*Col.PAIR).join(drawn, Col.PAIR, "left", maintain_order="left")["number"].fill_null(0)
