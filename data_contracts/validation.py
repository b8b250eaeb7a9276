"""Checking a table against its schema, in few queries.

pandera runs two or three queries for each rule of each column, and a run checks hundreds of small tables. So the
columns' rules are first tried as one. Only a table that fails that meets the schema itself, which says what is wrong.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pandera.polars as pa
import polars as pl
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError, SchemaErrors

from data_contracts.schemas import answer, whole_table

# pandera's checks of a column, by their names and with their arguments.
_RULES: dict[str | None, Callable[..., pl.Expr]] = {
    "greater_than_or_equal_to": lambda cells, min_value: cells >= min_value,
    "isin": lambda cells, allowed_values: cells.is_in(list(allowed_values)),
    "str_length": lambda cells, min_value, **_: cells.str.len_chars() >= min_value,
    "in_range": lambda cells, min_value, max_value, include_min, **_: cells.is_between(
        min_value, max_value, "both" if include_min else "right"
    ),
}
_condensed: dict[Any, pa.DataFrameSchema] = {}
# pandera's settings are the whole process's.
_configuring = threading.Lock()


def validate(schema: pa.DataFrameSchema, table: pl.DataFrame) -> None:
    """Raises pandera's error if the table breaks the schema."""
    with _configuring, config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        with suppress(SchemaError, SchemaErrors):
            condensed(schema).validate(table)
            return
        schema.validate(table)


def condensed(schema: pa.DataFrameSchema) -> pa.DataFrameSchema:
    """A schema that passes the same tables, with one check for the values of all columns."""
    if schema.name not in _condensed:
        types = {
            name: pa.Column(each.dtype, nullable=True, required=each.required, regex=each.regex)
            for name, each in schema.columns.items()
        }
        values = whole_table("values", lambda table: answer(table, *_rules(schema, table.collect_schema())))
        _condensed[schema.name] = pa.DataFrameSchema(types, [values, *schema.checks], name=schema.name, strict=True)
    return _condensed[schema.name]


def _rules(schema: pa.DataFrameSchema, types: pl.Schema) -> Iterator[pl.Expr]:
    for name, column in schema.columns.items():
        if column.regex or name in types:
            cells = pl.col(name)
            yield from (_RULES[each.name](cells, **each.statistics) for each in column.checks)
            if not column.nullable:
                yield cells.is_not_null() & (cells.is_not_nan() if types[name].is_float() else True)
