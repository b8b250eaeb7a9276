"""Opening a user's table, by the ending of its name."""

import codecs
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl
from bs4.dammit import UnicodeDammit

from pipeline.config.errors import InputError, suggest
from pipeline.config.study import FileSpec
from pipeline.ingest.delimited import read_delimited
from pipeline.ingest.header import HEAD_ROWS, find_header
from pipeline.ingest.raw import FAULT_COLUMNS, LINE, LIST_SEPARATOR, RawTable, keep_wanted
from pipeline.storage.limits import BYTES_PER_LOG_ROW, memory_limit, require_memory

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
# Real logs shrink 5 to 30 times. Past this, a file that unpacks to more than `_SMALL` is taken for a bomb.
MAX_EXPANSION = 200
_SMALL = 2**26
_COPIES_WHILE_READING = 5
_ADVICE = "Split it into several files, or use a larger machine."


def read_file(path: Path, name: str, spec: FileSpec, wanted: Sequence[str] | None) -> RawTable:
    """The `wanted` columns, or all if that is None. `name` is what messages call the file."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix in PARQUET_SUFFIXES:
            return _parquet(path, name, wanted)
        if suffix in WORKBOOK_SUFFIXES:
            return _workbook(path, name, spec, wanted)
        data, warnings = read_text(path, name, spec.encoding)
    except (OSError, EOFError, zlib.error, pl.exceptions.PolarsError, fastexcel.FastExcelError) as error:
        raise InputError(f"Cannot read {name}: {str(error).splitlines()[0]}") from None
    require_memory(f"Reading {name}", data.count(b"\n") * BYTES_PER_LOG_ROW, _ADVICE)
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    table = _json_lines(name, data, wanted) if is_json else read_delimited(name, data, spec, wanted)
    return replace(table, warnings=warnings)


def read_text(path: Path, name: str, encoding: str) -> tuple[bytes, list[str]]:
    """A file's text as UTF-8, and a warning if its encoding was a guess."""
    data = _unzipped(path, name) if path.suffix.lower() == ".gz" else _plain(path, name)
    warnings = []
    if encoding:
        try:
            text = codecs.decode(data, encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError, TypeError) as error:
            raise InputError(f'{name} cannot be read with encoding = "{encoding}": {error}') from None
    else:
        decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"])
        text = decoded.unicode_markup or ""
        if not (decoded.original_encoding or "utf").startswith("utf"):
            warnings.append(f"{name} is not UTF-8 and was read as Windows-1252. If that is wrong, set `encoding`.")
    if "\0" in text:
        raise InputError(f'{name} is not plain text. If it is UTF-16 without a BOM, set encoding = "utf-16-le".')
    return text.encode(), warnings


def _plain(path: Path, name: str) -> bytes:
    require_memory(f"Reading {name}", path.stat().st_size * _COPIES_WHILE_READING, _ADVICE)
    return path.read_bytes()


def _most_unpacked(path: Path) -> int:
    return min(max(_SMALL, MAX_EXPANSION * path.stat().st_size), memory_limit() // _COPIES_WHILE_READING)


def _refuse_bomb(path: Path, name: str, unpacked: int) -> None:
    if unpacked > (limit := _most_unpacked(path)):
        raise InputError(f"{name} unpacks to more than {limit / 1e6:,.0f} MB, the limit for its size and this machine.")


def _unzipped(path: Path, name: str) -> bytes:
    data = io.BytesIO()
    with gzip.open(path) as file:
        while block := file.read(2**24):
            data.write(block)
            _refuse_bomb(path, name, data.tell())
    return data.getvalue()


def _parquet(path: Path, name: str, wanted: Sequence[str] | None) -> RawTable:
    table = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    require_memory(f"Reading {name}", table.select(pl.len()).collect().item() * BYTES_PER_LOG_ROW, _ADVICE)
    header = table.collect_schema().names()
    columns = [pl.nth(header.index(column)) for column in keep_wanted(header, wanted)]
    return RawTable(name, header, table.select(pl.int_range(1, pl.len() + 1).alias(LINE), *columns).collect())


def _workbook(path: Path, name: str, spec: FileSpec, wanted: Sequence[str] | None) -> RawTable:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _refuse_bomb(path, name, sum(member.file_size for member in archive.infolist()))
    book = fastexcel.read_excel(path)
    if spec.sheet and spec.sheet not in book.sheet_names:
        raise InputError(f"{name} has no sheet '{spec.sheet}'. {suggest(spec.sheet, book.sheet_names)}")
    sheets = {
        sheet: book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="string").to_polars().fill_null("")
        for sheet in ([spec.sheet] if spec.sheet else book.sheet_names)
    }
    headers = {
        sheet: find_header(cells.head(HEAD_ROWS).rows(), wanted or ()) for sheet, cells in sheets.items() if len(cells)
    }
    if not headers:
        raise InputError(f"{name} is empty.")
    most = max(header.matches for header in headers.values())
    sheet, *rivals = (sheet for sheet, header in headers.items() if header.matches == most)
    if rivals and most:
        raise InputError(f"{name} has such a table on several sheets ({', '.join([sheet, *rivals])}). Set `sheet`.")
    cells = sheets[sheet]
    names, skipped = (list(spec.columns), 0) if spec.columns else (headers[sheet].names, headers[sheet].row + 1)
    if len(names) != cells.width:
        raise InputError(f"{name} has {cells.width} columns, and `columns` names {len(names)}.")
    filled = pl.any_horizontal(pl.col(cells.columns).str.strip_chars() != "")
    kept = {column: pl.nth(names.index(column)) for column in keep_wanted(names, wanted)}
    rows = cells.with_columns(pl.int_range(1, pl.len() + 1).alias(LINE)).slice(skipped).filter(filled)
    return RawTable(name, names, rows.select(LINE, **kept))


def _json_lines(name: str, data: bytes, wanted: Sequence[str] | None) -> RawTable:
    # Numbers stay as written, so that an id of 20 digits loses none.
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    header: dict[str, Any] = {}
    pieces, faults = [pl.DataFrame(schema={LINE: pl.Int64})], []
    lines = enumerate(io.BytesIO(data), 1)
    while chunk := list(islice(lines, 100_000)):
        records = {}
        for number, line in chunk:
            try:
                records[number] = record = {**decode(line.decode())}
                header.update(record)
            except (ValueError, TypeError, RecursionError):
                if line.strip():
                    faults.append((number, "is not a JSON object on one line", line.decode().strip()))
        columns = {key: [_cell(record.get(key)) for record in records.values()] for key in keep_wanted(header, wanted)}
        pieces.append(
            pl.DataFrame({LINE: list(records), **columns}, {LINE: pl.Int64, **dict.fromkeys(columns, pl.String)})
        )
    if not header:
        raise InputError(f"{name} is not JSON Lines, which has one object on each line.")
    return RawTable(
        name, list(header), pl.concat(pieces, how="diagonal"), pl.DataFrame(faults, FAULT_COLUMNS, orient="row")
    )


def _cell(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return LIST_SEPARATOR.join(map(str, value)) if isinstance(value, list) else json.dumps(value)
