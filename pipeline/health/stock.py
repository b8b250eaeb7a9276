"""Whether the item file's news can be trusted on a night when the log cannot."""

from collections.abc import Sequence

from data_contracts import Col, schemas
from pipeline.config.findings import Finding
from pipeline.health.history import DataHistory, hashes_of
from pipeline.ingest.tables import Tables, ids_of, read_optional

_OF_THE_ITEMS = ("items", "kept column")
_MOST_DELISTED = 0.05


def stock_is_sound(findings: Sequence[Finding], tables: Tables, past: DataHistory | None) -> bool:
    """Rows whose items the file lacks are the log's fault, unless the file has lost items that the champion had."""
    severe, unlisted = {each.kind for each in findings if each.severe}, read_optional(tables, schemas.UNLISTED_ITEMS)
    if unlisted is None or any(kind.startswith(_OF_THE_ITEMS) for kind in severe):
        return False
    # A stray time makes items too old, which a version cannot tell from their being sold out.
    if "future" in severe and read_optional(tables, schemas.ITEM_AGES) is not None:
        return False
    sample = past.samples.get("items", []) if past and "unlisted" in severe else []
    lost = hashes_of(ids_of(tables)[1].gather(unlisted[Col.ITEM])).intersection(sample)
    return len(lost) <= _MOST_DELISTED * len(sample)
