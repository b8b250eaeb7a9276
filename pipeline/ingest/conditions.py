"""A study's SQL conditions, evaluated by polars on cells that are still text.

Each column is read as what the condition compares it with: a number, a time or text. So `id = '007'` keeps its
zeros, `rating >= 4` takes `4,5`, and a day's file with an empty column is read like any other day's.
"""

import re
from typing import Literal, NamedTuple

import polars as pl
import sqlglot
from sqlglot import exp

from pipeline.config.errors import InputError
from pipeline.config.study import FileSpec
from pipeline.ingest.numbers import present, read_numbers
from pipeline.ingest.raw import RawTable, as_text
from pipeline.ingest.times import read_times

Use = Literal["number", "time", "text"]

_DIALECT = "postgres"
_MAX_LENGTH = 10_000
_QUOTING = " In a condition, text goes in 'single quotes' and an unusual column name in \"double quotes\"."
_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_EQUALITIES = (exp.EQ, exp.NEQ, exp.In)
_TEXT_FUNCTIONS = (exp.Length, exp.Lower, exp.Upper, exp.Trim, exp.Substring, exp.Left, exp.Right, exp.Is)
_LOGIC = (exp.And, exp.Or, exp.Not, exp.Paren)


class Outcome(NamedTuple):
    """Which rows meet the condition, and for each row that could not be tested, why."""

    met: pl.Series
    fault: pl.Series


class Condition:
    """`key` is the study key that holds `text`, for messages."""

    def __init__(self, key: str, text: str) -> None:
        self._name = f'{key} = "{text[:200]}"'
        try:
            if len(text) > _MAX_LENGTH:
                raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
            self._tree = sqlglot.parse_one(text, dialect=_DIALECT, into=exp.Condition)
        except (sqlglot.errors.SqlglotError, ValueError, RecursionError) as error:
            problem = error if type(error) is ValueError else "it is not a SQL condition, such as rating >= 4"
            raise InputError(f"{self._name} cannot be read: {problem}.{_QUOTING}") from None
        if self._tree.find(exp.Query, exp.Table, exp.AggFunc, exp.Window, exp.Star, exp.Block):
            raise InputError(f"{self._name} may look only at the row itself: no subquery, aggregate or window.")
        self.columns = [_name_of(column) for column in self._tree.find_all(exp.Column)]

    def on(self, table: RawTable, spec: FileSpec) -> Outcome:
        tree = exp.Paren(this=self._tree.copy())
        fault = pl.repeat(None, len(table.rows), dtype=pl.String, eager=True)
        columns = {"fault": fault}
        uses = [(node, _use_of(node)) for node in tree.find_all(exp.Column)]
        for number, (node, use) in enumerate(uses):
            cells = table.column(_name_of(node), _QUOTING)
            columns[f"c{number}"], wrong = _read(table, cells, use, spec)
            if wrong is not None:
                fault = fault.set(wrong, f"{cells.name} is not a {use}")
            if use == "text":
                self._warn_of_letter_case(table, node, columns[f"c{number}"])
            else:
                _literals_to_numbers(_comparison_of(node), use, self._name)
            renamed = exp.column(f"c{number}")
            node.replace(exp.paren(renamed.neq(0)) if _stands_alone(node) else renamed)
        try:
            met = pl.DataFrame(columns).with_columns(met=pl.sql_expr(tree.sql(_DIALECT)))["met"]
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{self._name} fails on {table.name}: {str(error).splitlines()[0]}") from None
        if met.dtype != pl.Boolean:
            raise InputError(f"{self._name} must be true or false for each row, as rating >= 4 is.")
        return Outcome(met.fill_null(False), fault)

    def _warn_of_letter_case(self, table: RawTable, column: exp.Column, cells: pl.Series) -> None:
        if isinstance(column.parent, _EQUALITIES) and (words := _strings(column.parent)):
            near = cells.filter(cells.str.to_lowercase().is_in([word.lower() for word in words]) & ~cells.is_in(words))
            if len(near):
                table.warnings.append(
                    f"{table.name}: {len(near)} cells such as '{near[0]}' differ from the text in {self._name} only in "
                    f"letter case, and do not match it. LOWER({_name_of(column)}) ignores case."
                )


def _read(table: RawTable, cells: pl.Series, use: Use, spec: FileSpec) -> tuple[pl.Series, pl.Series | None]:
    if use == "number":
        return read_numbers(table, cells, spec.decimal)
    if use == "text":
        return as_text(cells), None
    times = read_times(cells, spec.time_format, f"{table.name}, column '{cells.name}'")
    return times.cast(pl.Int64), times.is_null() & present(cells).is_not_null()


def _name_of(column: exp.Column) -> str:
    return ".".join(part.name for part in column.parts)


def _comparison_of(column: exp.Column) -> exp.Expr:
    return column.find_ancestor(exp.Predicate) or column.find_ancestor(exp.Func) or column


def _strings(node: exp.Expr) -> list[str]:
    return [literal.name for literal in node.find_all(exp.Literal) if literal.is_string]


def _stands_alone(column: exp.Column) -> bool:
    """Whether the column is itself a condition, as in `liked AND NOT shared` or `liked IS TRUE`."""
    node = column.parent
    while isinstance(node, exp.Paren):
        node = node.parent
    return (
        node is None
        or isinstance(node, _LOGIC)
        or (isinstance(node, exp.Is) and isinstance(node.expression, exp.Boolean))
    )


def _use_of(column: exp.Column) -> Use:
    if _stands_alone(column):
        return "number"
    comparison = _comparison_of(column)
    words = _strings(comparison)
    if words and comparison is column.parent and isinstance(comparison, _ORDERINGS + _EQUALITIES):
        if all(re.match(r"\d{4}-\d\d-\d\d($|[ T]\d\d:)", word) for word in words):
            return "time"
        if all(word.lower() in ("true", "false") for word in words):
            return "number"
        if isinstance(comparison, _ORDERINGS) and all(re.fullmatch(r"-?\d+(\.\d+)?", word) for word in words):
            return "number"
    two_columns = isinstance(comparison, exp.EQ | exp.NEQ) and all(
        isinstance(side, exp.Column) for side in comparison.iter_expressions()
    )
    return "text" if words or two_columns or isinstance(column.parent, _TEXT_FUNCTIONS) else "number"


def _literals_to_numbers(comparison: exp.Expr, use: Use, where: str) -> None:
    """Write what a column is compared with as the numbers that the column was turned into."""
    if not isinstance(comparison, _ORDERINGS + _EQUALITIES):
        return
    for literal in list(comparison.iter_expressions()):
        if not isinstance(literal, exp.Literal | exp.Boolean):
            continue
        word = str(literal.this).lower()
        if use == "time":
            value = read_times(pl.Series([str(literal.this)]), "", where).cast(pl.Int64)[0]
            if value is None:
                raise InputError(f"{where}: '{literal.this}' is not a time.")
        else:
            value = float({"true": "1", "false": "0"}.get(word, word))
        literal.replace(exp.Literal.number(value))
