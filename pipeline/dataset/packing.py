"""A scorer with all that serving needs beside it: ids, the period's record, availability and the items' columns."""

from dataclasses import replace

from data_contracts import Col, schemas, store
from pipeline.dataset import tensors
from pipeline.dataset.cohorts import cohorts_in
from pipeline.dataset.snapshot import Snapshot
from pipeline.ingest.tables import Tables, read_optional
from pipeline.scoring.query import Known
from pipeline.scoring.recommender import Recommender
from pipeline.scoring.rules.recent import Together
from pipeline.scoring.scorer import Scorer
from pipeline.storage.digests import digest_of

PACKED_TABLES = ("users", "items", "item_traits", "item_ages", "item_columns", "user_attributes")


def served_data(snapshot: Snapshot) -> str:
    """The digest of all that a recommender of this snapshot holds besides its scorers."""
    return digest_of([snapshot.tables.digest(*PACKED_TABLES), snapshot.graph.stage.digest()])


def pack(
    tables: Tables, known: Known, scorer: Scorer, fallback: Scorer | None = None, together: Together | None = None
) -> Recommender:
    """The trained scorers, as a refresh would serve them with these tables and their record."""
    users, items = (store.read(schema, tables.table(str(schema.name))) for schema in (schemas.USERS, schemas.ITEMS))
    model = Recommender(
        user_ids=tuple(users[Col.USER_ID].to_list()),
        item_ids=tuple(items[Col.ITEM_ID].to_list()),
        scorer=scorer.current(known),
        known=known,
        modelled=known.history.items.sizes > 0,
        available=tensors.servable(tables, str(known.clicks.device)),
        fallback=fallback and fallback.current(known),
        together=together and together.current(known),
        titles=tuple(items[Col.TITLE]) if items[Col.TITLE].count() else (),
        columns=tensors.item_columns(tables),
    )
    if (described := read_optional(tables, schemas.USER_ATTRIBUTES)) is None:
        return model
    ids, objects = described.join(users, Col.USER_ID, "anti", maintain_order="left")
    cohorts = cohorts_in(objects, known.attributes[: len(tables.record.attributes)], str(known.clicks.device))
    return replace(model, newcomers=tuple(ids), newcomer_cohorts=cohorts)
