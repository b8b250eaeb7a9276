"""How far the item file's news can be trusted on a night when the log cannot."""

from data_contracts import Col, schemas
from pipeline.config.promotion import StockNews
from pipeline.health.check import Health
from pipeline.health.history import DataHistory, hashes_of
from pipeline.ingest.tables import Tables, ids_of, read_optional

_OF_THE_ITEMS = ("items", "kept column")
_MOST_DELISTED = 0.05


def stock_news(health: Health, tables: Tables, past: DataHistory | None) -> StockNews:
    """Return what the items of a held version are good for. `past` is the history of the data that is being served.

    A version cannot tell an item that is over `max_age` from one that is sold out, so a log whose end is wrong counts
    against its stock too.
    """
    severe = {finding.kind for finding in health.findings if finding.severe}
    unlisted = read_optional(tables, schemas.UNLISTED_ITEMS)
    has_max_age = read_optional(tables, schemas.ITEM_AGES) is not None
    if unlisted is None or any(kind.startswith(_OF_THE_ITEMS) for kind in severe):
        return "none"
    if has_max_age and "future" in severe:
        return "none"
    if past and "unlisted" in severe:
        # Rows whose items the file lacks are the log's fault, unless the file has lost items that the champion had.
        sample = past.samples.get("items", [])
        lost = hashes_of(ids_of(tables)[1].gather(unlisted[Col.ITEM])).intersection(sample)
        if len(lost) > _MOST_DELISTED * len(sample):
            return "none"
    if has_max_age and past and _ends_earlier(health.history, past):
        return "withdrawals"
    return "all"


def _ends_earlier(today: DataHistory, past: DataHistory) -> bool:
    span, past_span = today.recent[-1].span, past.recent[-1].span
    return span is None or past_span is None or span[1] < past_span[1]
