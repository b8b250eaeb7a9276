"""The item columns that a model keeps, by which a request may filter."""

from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .errors import RequestError
from .frozen import Frozen

if TYPE_CHECKING:
    import polars as pl


class ItemColumn(Frozen):
    """A cell for each item, read in each way that a condition may ask for. NaN is a cell that is no number or time."""

    name: str
    texts: tuple[str | None, ...]
    numbers: Tensor
    times: Tensor

    @cached_property
    def series(self) -> "dict[str, pl.Series]":
        import polars as pl

        numbers, times = (pl.Series(values.cpu().numpy(), nan_to_null=True) for values in (self.numbers, self.times))
        return {"text": pl.Series(self.texts, dtype=pl.String), "number": numbers, "time": times.cast(pl.Int64)}


def items_where(text: str, columns: tuple[ItemColumn, ...], items: int) -> Tensor:
    """Which items meet a SQL condition on these columns, whose letter case does not count."""
    from .condition_limits import Limits
    from .conditions import QUOTING, Condition

    by_name = {column.name.strip().casefold(): column for column in columns}

    def read(name: str, use: str) -> "pl.Series":
        if (column := by_name.get(name.strip().casefold())) is None:
            kept = f"It keeps: {', '.join(each.name for each in columns)}.{QUOTING}" if columns else "It keeps none."
            raise RequestError(
                f"The model has no item column '{name}'. {kept} To add one, list it in [items] keep and run the study."
            )
        if column.series["text"].count() and not column.series[use].count():
            key = "decimal" if use == "number" else "time_format"
            raise RequestError(
                f"The item column '{column.name}' holds no {use}s. If it should, set `{key}` under [items]."
            )
        return column.series[use]

    met = Condition("where", text).met(items, read, _time_of, "the items", Limits(items))
    return torch.from_numpy(met.to_numpy(writable=True))


def _time_of(word: str) -> int | None:
    try:
        time = datetime.fromisoformat(word)
    except ValueError:
        return None
    return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1e6)
