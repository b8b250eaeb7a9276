"""Asking a model a period's logged requests again, through the code that serves them."""

import json
from contextlib import suppress
from itertools import groupby

import polars as pl
from torch import Tensor

from data_contracts import Col, Views, schemas, store
from pipeline.config.study import Study
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.packing import PACKED_TABLES, pack, with_controls
from pipeline.dataset.periods import load_known
from pipeline.ingest.numbering import rows_of
from pipeline.ingest.tables import ids_of
from pipeline.scoring.errors import RequestError
from pipeline.scoring.lists import queries_per_chunk, rank
from pipeline.scoring.ragged import PADDING, Ragged
from pipeline.scoring.recommender import Recommender
from pipeline.scoring.request import Request
from pipeline.scoring.rules.recent import Together
from pipeline.scoring.scorer import Scorer
from pipeline.splits.split import Period

OWN_ITEM = "own_item"
_NUMBER = "number"
# Raise it when `replay` gives other lists, so that only the evaluations with this view are made again.
_REPLAY_VERSION = 2


def logged_inputs(dataset: Dataset, part: str) -> object:
    """Return what identifies the result of `replay`, beside what the other views read, or False without that view."""
    if Views.OFF_POLICY not in dataset.views(part):
        return False
    digests = [
        [
            period.split.digest(f"{period.name}_showings", f"{period.name}_requests"),
            period.tables.digest(*PACKED_TABLES),
        ]
        for period in dataset.split.periods[part]
    ]
    return [_REPLAY_VERSION, digests]


def served_in(
    study: Study, dataset: Dataset, period: Period, scorer: Scorer, device: str, together: Together | None = None
) -> Recommender:
    """The model that a server would have had in a held-out period."""
    model = pack(period.tables, load_known(dataset.known[period.name], device), scorer, together=together)
    return with_controls(model, study, dataset.likeness[period.name])


def replay(period: Period, model: Recommender) -> pl.DataFrame:
    """The period's impressions, each with the `item` that was shown and the model's `OWN_ITEM` for that position.

    Either is `PADDING` if the model does not know the item, or would have left the position empty.
    """
    rows = store.read(schemas.IMPRESSIONS, period.impressions)
    if rows.is_empty():
        return rows
    if period.requests.exists():
        key, logged = Col.REQUEST_ID, store.read(schemas.REQUESTS, period.requests).drop(Col.KNOWN_UNTIL)
    else:
        key, logged = Col.USER_ID, rows.select(Col.USER_ID).unique(maintain_order=True)
    # Requests that ask the same thing are answered once.
    fields = [name for name in logged.columns if name not in (Col.REQUEST_ID, Col.USER_ID)]
    asked = logged.group_by(Col.USER_ID, *fields, maintain_order=True).agg(keys=key).with_row_index(_NUMBER)
    rows = rows.join(asked.select(_NUMBER, pl.col("keys").alias(key)).explode(key), key, maintain_order="left")
    position, device = rows[Col.POSITION].to_numpy() - 1, str(model.available.device)
    k = int(position.max()) + 1
    requests = [Request.from_logged({"k": k} | each) for each in asked.drop("keys").iter_rows(named=True)]

    past = store.read(schemas.PAST, period.past)
    past_items = tensors.lists(past, max(len(model.user_ids), past[Col.USER].to_numpy().max(initial=0) + 1), device)
    lists = _lists(model, asked[Col.USER_ID].to_list(), requests, past_items, k)
    shown = rows_of(rows[Col.ITEM_ID], ids_of(period.tables)[1]).fill_null(PADDING).cast(pl.Int64)
    own = pl.Series(OWN_ITEM, lists.cpu().numpy()[rows[_NUMBER].to_numpy(), position])
    return rows.with_columns(shown.alias(Col.ITEM), own)


def _lists(model: Recommender, users: list[str], requests: list[Request], past: Ragged, k: int) -> Tensor:
    """The first k items of each request, without the `past` ones. A `where` that the model cannot test lists none."""
    controls = json.loads(model.controls)
    requests = [request.with_defaults(controls) for request in requests]

    def kind(number: int) -> tuple[str, bool]:
        return requests[number].batch, model.scorer_for(requests[number]) is model.scorer

    lists = model.known.clicks.new_full((len(users), k), PADDING)
    for _, group in groupby(sorted(range(len(users)), key=kind), kind):
        numbers = list(group)
        step = queries_per_chunk(max(model.known.items, *(32 * len(requests[n].candidates or ()) for n in numbers)))
        with suppress(RequestError):
            for some in (numbers[start : start + step] for start in range(0, len(numbers), step)):
                query, offer = model.ask([users[n] for n in some], [requests[n] for n in some])
                if requests[some[0]].repeats is None:
                    offer = offer._replace(excluded=query.seen.union(past.take(query.users)))
                top = rank(model.scorer_for(requests[some[0]]), query, requests[some[0]].k, offer).items[:, :k]
                lists[some, : top.shape[1]] = top
    return lists
