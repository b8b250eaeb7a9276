"""Files that are not a row per event or per item, reshaped until they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from pipeline.config.errors import InputError
from pipeline.config.study import FileSpec
from pipeline.ingest.files import READING_ERRORS, read_file, read_text
from pipeline.ingest.raw import LINE, RawTable, keep_wanted


def read_table(path: Path, name: str, spec: FileSpec, wanted: Sequence[str] | None) -> RawTable:
    """The `wanted` columns of a file, or all if that is None, after any reshaping that its `layout` asks for."""
    if not spec.layout:
        return read_file(path, name, spec, wanted)
    try:
        table = _LAYOUTS[spec.layout](path, name, spec)
    except READING_ERRORS as error:
        raise InputError(f"{name} does not have the layout '{spec.layout}': {str(error).splitlines()[0]}") from None
    header = [column for column in table.rows.columns if column != LINE]
    return replace(table, header=header, rows=table.rows.select(LINE, *keep_wanted(header, wanted)))


def _vectors(path: Path, name: str, spec: FileSpec) -> RawTable:
    """Line n holds the numbers of item n."""
    data, findings = read_text(path, name, spec.encoding)
    rows = pl.Series("vector", [line for line in data.decode().splitlines() if line.strip()], pl.String).to_frame()
    number = pl.int_range(pl.len())
    return RawTable(name, [], rows.with_columns((number + 1).alias(LINE), item=number), findings=findings)


def _matrix(path: Path, name: str, spec: FileSpec) -> RawTable:
    """A line per user and a rating per item, with 0 for none."""
    table = _vectors(path, name, spec)
    cells = table.rows.select(LINE, user="item", rating=pl.col("vector").str.extract_all(r"\S+")).explode("rating")
    cells = cells.with_columns(item=pl.int_range(pl.len()).over("user"))
    return replace(table, rows=cells.filter(pl.col("rating").cast(pl.Float64) != 0))


def _lists(path: Path, name: str, spec: FileSpec) -> RawTable:
    """A line per user: their id, and then their items."""
    table = _vectors(path, name, spec)
    ids = pl.col("vector").str.extract_all(r"[^\s,;|]+")
    rows = table.rows.select(LINE, user=ids.list.first(), item=ids.list.slice(1))
    return replace(table, rows=rows.filter(pl.col("item").list.len() > 0))


def _recbole(path: Path, name: str, spec: FileSpec) -> RawTable:
    """Headers read `name:type`."""
    table = read_file(path, name, spec.but(separator=spec.separator or "\t"), None)
    return replace(table, rows=table.rows.rename({column: column.partition(":")[0] for column in table.header}))


def _mind(path: Path, name: str, spec: FileSpec) -> RawTable:
    columns = ("impression", "user_id", "time", "history", "impressions")
    return read_file(path, name, spec.but(columns=columns, separator="\t"), None)


def _mind_slates(path: Path, name: str, spec: FileSpec) -> RawTable:
    """`impressions` lists what was shown, as `N1-0 N2-1`."""
    table = _mind(path, name, spec)
    listed = pl.col("impressions").str.extract_all(r"\S+")
    shown = table.rows.drop("history").with_columns(listed).explode("impressions")
    if not shown["impressions"].str.contains("-[01]$").any():
        raise InputError(f"{name} has no click labels, as in MIND's test set. Name the train and dev folders only.")
    rows = shown.select(
        LINE,
        "user_id",
        "time",
        # Impressions are numbered afresh in each folder.
        impression=pl.concat_str("impression", "time", separator=" "),
        news_id=pl.col("impressions").str.extract("^(.+)-[01]$"),
        click=pl.col("impressions").str.tail(1),
    )
    return replace(table, rows=rows)


def _mind_history(path: Path, name: str, spec: FileSpec) -> RawTable:
    """`history` lists earlier clicks, oldest first, and is repeated on each of a user's rows."""
    table = _mind(path, name, spec)
    once = table.rows.unique(["user_id", "history"], keep="first", maintain_order=True)
    clicks = once.select(LINE, "user_id", news_id=pl.col("history").str.extract_all(r"\S+"), click=1).explode("news_id")
    rows = clicks.drop_nulls("news_id").unique(["user_id", "news_id"], keep="first", maintain_order=True)
    # The slates' source reports the faults of this same file.
    return replace(table, rows=rows, faults=table.faults.clear())


def _ebnerd_slates(path: Path, name: str, spec: FileSpec) -> RawTable:
    """`next_read_time` is the time spent on the article clicked; `read_time` belongs to the page it was shown on."""
    lists = "article_ids_inview", "article_ids_clicked"
    columns = ["impression_id", "user_id", "impression_time", *lists, "next_read_time"]
    table = read_file(path, name, spec, columns)
    shown = table.rows.rename({"impression_time": "time", "article_ids_inview": "article_id"}).explode("article_id")
    click = pl.col("article_ids_clicked").list.contains(pl.col("article_id"))
    rows = shown.with_columns(click=click, read_time=pl.when(click).then("next_read_time"))
    return replace(table, rows=rows.drop("article_ids_clicked", "next_read_time"))


def _ebnerd_history(path: Path, name: str, spec: FileSpec) -> RawTable:
    lists = {"article_id_fixed": "article_id", "impression_time_fixed": "time", "read_time_fixed": "read_time"}
    table = read_file(path, name, spec, ["user_id", *lists])
    rows = table.rows.rename(lists).explode(*lists.values()).drop_nulls("article_id")
    return replace(table, rows=rows.with_columns(click=True))


_LAYOUTS: dict[str, Callable[[Path, str, FileSpec], RawTable]] = {
    "lists": _lists,
    "vectors": _vectors,
    "matrix": _matrix,
    "recbole": _recbole,
    "mind-slates": _mind_slates,
    "mind-history": _mind_history,
    "ebnerd-slates": _ebnerd_slates,
    "ebnerd-history": _ebnerd_history,
}
