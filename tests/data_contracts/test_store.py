import pandera.polars as pa
import polars as pl
import pyarrow.parquet as pq
import pytest
from pandera.errors import SchemaError, SchemaErrors

from data_contracts import schemas, store
from data_contracts.store import ContractError, Sizes
from data_contracts.validation import condensed

SIZES = Sizes(user=2, item=3)
EDGES = pl.DataFrame(
    {"user": [0, 1], "item": [2, 0], "click": True, "engaged": False, "like": [True, False]},
    schema_overrides={"user": pl.Int32, "item": pl.Int32},
)


def test_a_table_reads_back_as_it_was_written(tmp_path):
    store.write(schemas.EDGES, EDGES, tmp_path / "[edges].parquet", SIZES)
    assert store.read(schemas.EDGES, tmp_path / "[edges].parquet").equals(EDGES)


@pytest.mark.parametrize(
    "table",
    [
        EDGES.with_columns(click=False),
        EDGES.with_columns(pl.col("item") - 1),
        EDGES.with_columns(pl.col("item") + 1),
        EDGES.with_columns(pl.col("user").cast(pl.Int64)),
        EDGES.with_columns(engaged=pl.lit(None, pl.Boolean)),
        EDGES.with_columns(extra=1),
        EDGES.drop("like"),
        EDGES[[0, 0]],
    ],
    ids=["like without click", "negative", "unknown item", "type", "null", "extra", "missing", "repeat"],
)
def test_values_and_keys_are_checked(table, tmp_path):
    with pytest.raises(ContractError, match="edges table"):
        store.write(schemas.EDGES, table, tmp_path / "edges.parquet", SIZES)


ODD_CELLS = {
    "number": [None, -1, 0, 1, 2],
    "float": [None, -0.5, 0.0, 0.5, 1.0, 1.5, float("nan")],
    "text": [None, "", "model", "catalogue", "control"],
    "other": [None],
}
COLUMNS = {
    (str(column.dtype), column.nullable, str(column.checks)): column
    for schema in schemas.ALL
    for column in schema.columns.values()
    if column.dtype and not column.regex
}


@pytest.mark.parametrize("key", COLUMNS, ids=str)
def test_the_condensed_check_passes_exactly_the_cells_that_the_schema_does(key):
    column, kind = COLUMNS[key], COLUMNS[key].dtype.type
    schema = pa.DataFrameSchema({"cell": column}, name=str(key))
    group = (
        "float"
        if kind.is_float()
        else "number"
        if kind.is_signed_integer()
        else "text"
        if kind == pl.String
        else "other"
    )

    def passes(schema, cell):
        try:
            schema.validate(pl.DataFrame({"cell": [cell]}, {"cell": kind}))
        except (SchemaError, SchemaErrors):
            return False
        return True

    cells = ODD_CELLS[group]
    assert [passes(condensed(schema), each) for each in cells] == [passes(schema, each) for each in cells]


def test_a_table_of_another_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        store.write(schemas.EDGES, EDGES, tmp_path / "edges.parquet", SIZES)
    with pytest.raises(ContractError, match="table format 2"):
        store.read(schemas.EDGES, tmp_path / "edges.parquet")


def test_a_file_is_checked_again_when_its_bytes_or_its_schema_differ(tmp_path):
    store.write(schemas.EDGES, EDGES, path := tmp_path / "edges.parquet", SIZES)
    for schema, paths in ((schemas.PAST, [path]), (schemas.EDGES, [path, path])):
        with pytest.raises(ContractError, match="breaks its contract"):
            store.read(schema, *paths)
    pq.write_table(EDGES.with_columns(click=False).to_arrow().replace_schema_metadata({"recause.format": "1"}), path)
    with pytest.raises(ContractError, match="imply click"):
        store.read(schemas.EDGES, path)


def test_a_ranking_metric_is_never_negative():
    table = pl.DataFrame({"method": "m", "view": "natural", "user_id": "u", "auc": 0.5, "hit@5": [None, -0.1]})
    with pytest.raises(ContractError, match="not negative"):
        store.check(schemas.PER_USER, table.cast({"view": schemas.ViewName}))
