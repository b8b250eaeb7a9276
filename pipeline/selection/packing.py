"""A scorer with all that serving needs beside it: ids, histories, availability and the items' columns."""

from data_contracts import schemas, store
from data_contracts.names import Col
from pipeline.dataset import tensors
from pipeline.dataset.snapshot import Snapshot
from pipeline.scoring.query import Update
from pipeline.scoring.recommender import Recommender
from pipeline.scoring.scorer import Scorer
from pipeline.storage.digests import digest_of


def served_data(known: Snapshot) -> str:
    """The digest of all that `pack` reads."""
    return digest_of(
        [known.tables.digest("users", "items", "item_traits", "item_ages", "item_columns"), known.graph.stage.digest()]
    )


def pack(known: Snapshot, scorer: Scorer, fallback: Scorer, update: Update | None = None) -> Recommender:
    """The scorers must use the snapshot's row numbers. Given their `update`, its arrays are stored only once."""
    users, items = (
        store.read(schema, known.tables.table(str(schema.name))) for schema in (schemas.USERS, schemas.ITEMS)
    )
    history = update.history if update else tensors.click_history(known, "cpu")[0]
    return Recommender(
        user_ids=tuple(users[Col.USER_ID]),
        item_ids=tuple(items[Col.ITEM_ID]),
        scorer=scorer,
        clicks=history.items.values.bincount(minlength=len(items)),
        seen=update.seen if update else tensors.seen_items(known, "cpu"),
        modelled=history.items.offsets.diff() > 0,
        available=tensors.servable(known.tables, "cpu"),
        history=history,
        fallback=fallback,
        titles=tuple(items[Col.TITLE]) if items[Col.TITLE].count() else (),
        columns=tensors.item_columns(known.tables),
    )
