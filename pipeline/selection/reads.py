"""Counting how often the test rows have been read to confirm a challenger, so that each read asks for more.

A challenger that is no better passes one read in 40 by luck, so a nightly read of the same rows would let one in within
weeks. The n-th read has a one-sided level of 0.05 / (n(n + 1)), and those levels add up to 0.05 however many follow.
"""

from statistics import fmean
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from data_contracts import Col, Parts, Views, schemas, store
from pipeline.config.settings import Settings
from pipeline.dataset.assembly import Dataset
from pipeline.metrics.statistics import ALPHA
from pipeline.splits.hash_sampler import HashSampler, hash_ids

_SAMPLE = 128
_HASHES = 2**40


class TestReads(Settings):
    """`reads` counts the reads of a sample of the last read's rows: those with the lowest hashes, by hash.

    `last` identifies that read, and `number` is its place in the series.
    """

    format: Literal[1] = 1
    reads: dict[int, int] = Field(default_factory=dict)
    last: str = ""
    number: int = 0

    @property
    def alpha(self) -> float:
        """The two-sided level of the last read."""
        return 2 * ALPHA / (self.number * (self.number + 1))

    def after(self, read: str, rows: list[int]) -> "TestReads":
        """The record after a read of these `sampled_rows`. Rows that nothing has read bring the count down again."""
        if read == self.last:
            return self
        covered = max(self.reads) if len(self.reads) == _SAMPLE else _HASHES
        known = [self.reads.get(row, 0) for row in rows if row <= covered]
        earlier = round(fmean(known)) if known else 0
        reads = {row: 1 + (self.reads.get(row, 0) if row <= covered else earlier) for row in rows}
        return TestReads(reads=reads, last=read, number=earlier + 1)


def sampled_rows(dataset: Dataset) -> list[int]:
    """The lowest hashes of the objective's test pairs. They depend on ids alone, so they last as the log grows."""
    draws = []
    for period in dataset.split.periods[Parts.TEST]:
        if dataset.objective.view == Views.OFF_POLICY:
            draws.append(_impression_draws(store.read(schemas.IMPRESSIONS, period.impressions)))
            continue
        rows = store.read(schemas.VIEW_ROWS, period.views).filter(pl.col(Col.VIEW) == dataset.objective.view)
        users, items = (store.read(schema, period.ids(str(schema.name))) for schema in (schemas.USERS, schemas.ITEMS))
        sampler = HashSampler(0, {Col.USER: hash_ids(users[Col.USER_ID]), Col.ITEM: hash_ids(items[Col.ITEM_ID])})
        draws.append(sampler.draw("look", rows, *Col.PAIR))
    return np.unique((np.concatenate(draws) * _HASHES).astype(np.int64))[:_SAMPLE].tolist()


def _impression_draws(impressions: pl.DataFrame) -> NDArray[np.float64]:
    """The same pair shown at another time is a new row."""
    keys = impressions.select(pl.concat_str(Col.USER_ID, Col.ITEM_ID, Col.TIME, separator=" ", ignore_nulls=True))
    return hash_ids(keys.to_series()) / 2.0**64
