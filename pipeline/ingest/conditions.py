"""A study's SQL conditions, on a file whose cells are still text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import polars as pl

from pipeline.config.errors import InputError
from pipeline.config.study import FileSpec
from pipeline.ingest.numbers import present, read_numbers
from pipeline.ingest.raw import RawTable, as_text
from pipeline.ingest.times import read_times
from pipeline.scoring.conditions import QUOTING, Condition, Use
from pipeline.scoring.errors import RequestError


class Outcome(NamedTuple):
    """Which rows meet the condition, and for each row that could not be tested, why."""

    met: pl.Series
    fault: pl.Series


class FileCondition:
    """`key` is the study key that holds `text`, for messages."""

    def __init__(self, key: str, text: str) -> None:
        with _as_input_error():
            self._condition = Condition(key, text)
        self.columns = self._condition.columns

    def on(self, table: RawTable, spec: FileSpec) -> Outcome:
        fault = pl.repeat(None, len(table.rows), dtype=pl.String, eager=True)

        def read(column: str, use: Use) -> pl.Series:
            nonlocal fault
            cells = table.column(column, QUOTING)
            values, wrong = read_as(table, cells, use, spec)
            if wrong is not None:
                fault = fault.set(wrong, f"{cells.name} is not a {use}")
            return values

        def time_of(word: str) -> int | None:
            return read_times(pl.Series([word]), "", self._condition.name).cast(pl.Int64)[0]

        with _as_input_error():
            met = self._condition.met(len(table.rows), read, time_of, table.name)
        self._warn_of_letter_case(table)
        return Outcome(met, fault)

    def _warn_of_letter_case(self, table: RawTable) -> None:
        for column, words in self._condition.words():
            if not words:
                continue
            cells = table.text(column)
            near = cells.filter(cells.str.to_lowercase().is_in([word.lower() for word in words]) & ~cells.is_in(words))
            if len(near):
                table.warnings.append(
                    f"{table.name}: {len(near)} cells such as '{near[0]}' differ from the text in "
                    f"{self._condition.name} only in letter case, and do not match it. LOWER({column}) ignores case."
                )


def read_as(table: RawTable, cells: pl.Series, use: Use, spec: FileSpec) -> tuple[pl.Series, pl.Series | None]:
    """A column as floats, microseconds or text, and which of its cells are neither that nor empty."""
    if use == "number":
        return read_numbers(table, cells, spec.decimal)
    if use == "text":
        return as_text(cells), None
    times = read_times(cells, spec.time_format, f"{table.name}, column '{cells.name}'")
    return times.cast(pl.Int64), times.is_null() & present(cells).is_not_null()


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise InputError(str(error)) from None
