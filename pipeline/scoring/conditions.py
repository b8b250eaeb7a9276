"""SQL conditions over one row, evaluated by polars: those of a study, and a request's `where`.

Each column is read as what the condition compares it with: a number, a time or text. So `id = '007'` keeps its
zeros, `rating >= 4` takes `4,5`, and a day's file with an empty column is read like any other day's.

Only this module of the package needs polars and sqlglot, so it is imported when a condition is first met.
"""

import re
from collections.abc import Callable
from typing import Literal

import polars as pl
import sqlglot
from sqlglot import exp

from .errors import RequestError

Use = Literal["number", "time", "text"]
Reader = Callable[[str, Use], pl.Series]

QUOTING = " In a condition, text goes in 'single quotes' and an unusual column name in \"double quotes\"."
_DIALECT = "postgres"
_MAX_LENGTH = 10_000
_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_EQUALITIES = (exp.EQ, exp.NEQ, exp.In)
_TEXT_FUNCTIONS = (exp.Length, exp.Lower, exp.Upper, exp.Trim, exp.Substring, exp.Left, exp.Right, exp.Is)
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod)
_LOGIC = (exp.And, exp.Or, exp.Not, exp.Paren)
_CLOCK_NODES = (
    exp.CurrentDate,
    exp.CurrentTime,
    exp.CurrentTimestamp,
    exp.CurrentDatetime,
    exp.Localtime,
    exp.Localtimestamp,
    exp.Interval,
)
_CLOCK_FUNCTIONS = r"now|today|curdate|sysdate|get(utc)?date|\w+_timestamp|age"
_CLOCK_WORDS = ("now", "today", "yesterday", "tomorrow")


class Condition:
    """`key` is the study key or argument that holds `text`, for messages."""

    def __init__(self, key: str, text: str) -> None:
        self.name = f'{key} = "{text[:200]}"'
        try:
            if len(text) > _MAX_LENGTH:
                raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
            self._tree = exp.Paren(this=sqlglot.parse_one(text, dialect=_DIALECT, into=exp.Condition))
        except (sqlglot.errors.SqlglotError, ValueError, RecursionError) as error:
            problem = error if type(error) is ValueError else "it is not a SQL condition, such as rating >= 4"
            raise RequestError(f"{self.name} cannot be read: {problem}.{QUOTING}") from None
        if self._tree.find(exp.Query, exp.Table, exp.AggFunc, exp.Window, exp.Star, exp.Block):
            raise RequestError(f"{self.name} may look only at the row itself: no subquery, aggregate or window.")
        if any(map(_reads_the_clock, self._tree.walk())):
            raise RequestError(
                f"{self.name} cannot use the clock or an INTERVAL: a row is tested once, and the result is kept. "
                'To keep recent rows, set `window` under [log], as in window = "90d". To serve recent items, set '
                "`max_age` under [items]. Or compare with a fixed time, such as '2024-03-01'."
            )
        for cast in list(self._tree.find_all(exp.Cast)):
            if cast.this.is_string and cast.to.this in exp.DataType.TEMPORAL_TYPES:
                if not isinstance(cast.parent, _ORDERINGS + _EQUALITIES):
                    raise RequestError(
                        f"{self.name} cannot calculate with a time. Work it out, and compare it as it is."
                    )
                cast.replace(cast.this)
        for comparison in list(self._tree.find_all(*_EQUALITIES)):
            _long_numbers_to_text(comparison)
        columns = list(self._tree.find_all(exp.Column))
        self.columns = [_name_of(column) for column in columns]
        self.columns_of_words = [_name_of(column) for column in columns if _is_compared_with_words(column)]

    def words(self) -> list[tuple[str, list[str]]]:
        """Each column that is tested for being equal to some text, with that text."""
        columns = (column for column in self._tree.find_all(exp.Column) if _use_of(column) == "text")
        return [(_name_of(each), _strings(each.parent)) for each in columns if isinstance(each.parent, _EQUALITIES)]

    def met(self, rows: int, read: Reader, time_of: Callable[[str], int | None], table: str) -> pl.Series:
        """Which rows meet the condition. An empty cell meets no comparison.

        Args:
            rows: How many there are.
            read: Gives a column as floats, as microseconds since 1970, or as text.
            time_of: Gives the microseconds of a time that the condition spells out, or None if it is no time.
            table: What messages call the table.
        """
        met = self._evaluate(rows, read, time_of, table, _use_of)
        if met.dtype != pl.Boolean:
            raise RequestError(f"{self.name} must be true or false for each row, as rating >= 4 is.")
        return met.fill_null(False)

    def value(self, rows: int, read: Reader, time_of: Callable[[str], int | None], table: str) -> pl.Series:
        """The value on each row. A column is text unless it is compared or calculated with."""

        def use_of(column: exp.Column) -> Use:
            return _use_of(column) if column.find_ancestor(exp.Predicate, *_ARITHMETIC) else "text"

        return self._evaluate(rows, read, time_of, table, use_of)

    def _evaluate(
        self,
        rows: int,
        read: Reader,
        time_of: Callable[[str], int | None],
        table: str,
        use_of: Callable[[exp.Column], Use],
    ) -> pl.Series:
        tree = self._tree.copy()
        columns = {"row": pl.int_range(rows, eager=True)}
        for number, (node, use) in enumerate([(node, use_of(node)) for node in tree.find_all(exp.Column)]):
            columns[f"c{number}"] = read(_name_of(node), use)
            if use != "text":
                self._literals_to_numbers(_comparison_of(node), time_of if use == "time" else None)
            renamed = exp.column(f"c{number}")
            node.replace(exp.paren(renamed.neq(0)) if use == "number" and _stands_alone(node) else renamed)
        try:
            return pl.DataFrame(columns).with_columns(result=pl.sql_expr(tree.sql(_DIALECT)))["result"]
        except pl.exceptions.PolarsError as error:
            raise RequestError(f"{self.name} fails on {table}: {str(error).splitlines()[0]}") from None

    def _literals_to_numbers(self, comparison: exp.Expr, time_of: Callable[[str], int | None] | None) -> None:
        """Write what a column is compared with as the numbers that the column was turned into."""
        if not isinstance(comparison, _ORDERINGS + _EQUALITIES):
            return
        for literal in list(comparison.iter_expressions()):
            if not isinstance(literal, exp.Literal | exp.Boolean):
                continue
            word = str(literal.this)
            value = time_of(word) if time_of else float({"true": "1", "false": "0"}.get(word.lower(), word))
            if value is None:
                raise RequestError(f"{self.name}: '{word}' is not a time.")
            literal.replace(exp.Literal.number(value))


def _long_numbers_to_text(comparison: exp.Expr) -> None:
    """A float cannot tell a whole number of 16 digits from its neighbours, and so long a number is an id."""
    numbers = {each: each.sql() for each in comparison.iter_expressions() if re.fullmatch(r"-?\d+", each.sql())}
    if any(len(digits.lstrip("-")) >= 16 for digits in numbers.values()):
        for node, digits in numbers.items():
            node.replace(exp.Literal.string(digits))


def _reads_the_clock(node: exp.Expr) -> bool:
    if isinstance(node, exp.Anonymous):
        return bool(re.fullmatch(_CLOCK_FUNCTIONS, node.name.lower()))
    if isinstance(node, exp.Literal):
        as_time = isinstance(node.parent, (*_ORDERINGS, exp.Func)) and not isinstance(node.parent, _TEXT_FUNCTIONS)
        return as_time and node.name.lower() in _CLOCK_WORDS
    return isinstance(node, _CLOCK_NODES) or (isinstance(node, exp.DataType) and node.is_type("interval"))


def _name_of(column: exp.Column) -> str:
    return ".".join(part.name for part in column.parts)


def _comparison_of(column: exp.Column) -> exp.Expr:
    return column.find_ancestor(exp.Predicate) or column.find_ancestor(exp.Func) or column


def _strings(node: exp.Expr) -> list[str]:
    return [literal.name for literal in node.find_all(exp.Literal) if literal.is_string]


def _is_compared_with_words(column: exp.Column) -> bool:
    return _use_of(column) == "text" and bool(_strings(_comparison_of(column)))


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
