"""JSON Lines, or one JSON array of objects."""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import polars as pl

from pipeline.config.errors import InputError
from pipeline.ingest.raw import FAULT_COLUMNS, LINE, LIST_SEPARATOR, RawTable, keep_wanted

# Numbers stay as written, so that an id of 20 digits loses none.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


def read_json_rows(name: str, data: bytes, wanted: Sequence[str] | None, earlier: int = 0) -> RawTable:
    """In an array, an object's place stands for its line."""
    header: dict[str, Any] = {}
    joined: set[str] = set()
    pieces, faults = [pl.DataFrame(schema={LINE: pl.Int64})], []
    is_array = data[:100].lstrip().startswith(b"[")
    lines: Iterator[tuple[int, Any]] = enumerate(_elements(name, data) if is_array else io.BytesIO(data), earlier + 1)
    while chunk := list(islice(lines, 100_000)):
        records = {}
        for number, line in chunk:
            try:
                records[number] = record = _flat({**(line if is_array else _decode(line.decode()))})
                header.update(record)
            except (ValueError, TypeError, RecursionError):
                if text := json.dumps(line) if is_array else line.decode().strip():
                    faults.append((number, "is not a JSON object" + " on one line" * (not is_array), text))
        columns = {key: [_cell(record.get(key)) for record in records.values()] for key in keep_wanted(header, wanted)}
        joined.update(key for key in columns if any(type(record.get(key)) is list for record in records.values()))
        types = {LINE: pl.Int64, **dict.fromkeys(columns, pl.String)}
        pieces.append(pl.DataFrame({LINE: list(records), **columns}, types))
    if not header:
        raise InputError(f"{name} is neither JSON Lines, which has one object on each line, nor an array of objects.")
    rows = pl.concat(pieces, how="diagonal")
    return RawTable(
        name, list(header), rows, pl.DataFrame(faults, FAULT_COLUMNS, orient="row"), joined=frozenset(joined)
    )


def _elements(name: str, data: bytes) -> Iterator[Any]:
    try:
        return iter(_decode(data.decode()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """An object's fields are added as `user.id`, and those of a list of objects as a list for each."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if type(value) is dict:
            fields |= {f"{key}.{name}": each for name, each in _flat(value).items()}
        elif type(value) is list and value and all(type(each) is dict for each in value):
            inner = list(map(_flat, value))
            names = dict.fromkeys(name for each in inner for name in each)
            fields |= {f"{key}.{name}": [each.get(name) for each in inner] for name in names}
    return fields | record if fields else record


def _cell(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        # JSON can spell half a character, which UTF-8 cannot.
        return value if value is None or value.isascii() else value.encode(errors="replace").decode()
    return LIST_SEPARATOR.join(_cell(each) or "" for each in value) if isinstance(value, list) else json.dumps(value)
