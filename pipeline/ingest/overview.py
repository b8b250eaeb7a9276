"""What was read, in a few lines that a person can check, and warnings where that looks absurd."""

from collections.abc import Iterator, Sequence

import polars as pl

from data_contracts.names import Col
from pipeline.config.wording import listed, per_cent
from pipeline.ingest.census import CLICKS, Census
from pipeline.ingest.kinds import Kind, meaning_of
from pipeline.ingest.times import PLAUSIBLE_YEARS, is_plausible
from pipeline.storage.workspace import Record

_EXAMPLES = 3
# One id is absurdly busy with this share of the clicks, if that is also this many times its due.
_BUSY_SHARE, _BUSY_TIMES = 0.2, 5
_FEWEST_CLICKS = 100
_ODD_IDS = {
    r"^-?\d([.,]\d+)?[eE]\+\d+$|^-?\d[.,]\d+[eE]\d+$": "were rounded by a spreadsheet. Export them again as text",
    r"^\d{4}-\d\d-\d\d([ T]\d\d:|$)": "are times. Check `{key}`",
    r"^[\[{]|^\d+([ ,;|]+\d+){2,}$": "are lists or objects. In `{key}`, name a field or use STRING_TO_ARRAY",
}


class Ids(Record):
    """A few ids, and the one with most clicks and its `share` of them."""

    examples: list[str]
    busiest: str
    share: float


class Overview(Record):
    user: Ids
    item: Ids
    events: list[Kind]

    def as_json(self) -> dict[str, object]:
        return self.model_dump() | {"events": [kind._asdict() for kind in self.events]}


def ids_of(counts: pl.DataFrame) -> Ids:
    """From the census's `users` or `items`."""
    ids, _, clicks = counts.filter(pl.col(CLICKS) > 0)
    examples, busiest = ids.gather_every(max(1, len(ids) // _EXAMPLES)).head(_EXAMPLES), int(clicks.to_numpy().argmax())
    return Ids(examples=examples.to_list(), busiest=ids[busiest], share=clicks[busiest] / clicks.sum())


def absurdities(overview: Overview, rows: pl.LazyFrame, census: Census, item_ids: pl.Series) -> Iterator[str]:
    """`item_ids` are those of the catalogue."""
    for key, found, counts, ids in (
        (Col.USER, overview.user, census.users, census.users[Col.USER_ID]),
        (Col.ITEM, overview.item, census.items, item_ids),
    ):
        distinct = int((counts[CLICKS] > 0).sum())
        remedy = f"If it is no real one, leave it out with `{'anonymous' if key == Col.USER else 'where'}`"
        if found.share > max(_BUSY_SHARE, _BUSY_TIMES / distinct):
            yield f"The {key} '{found.busiest}' has {per_cent(found.share)} of the clicks. {remedy}."
        if census.clicks >= _FEWEST_CLICKS and not 1 < distinct < 0.95 * census.clicks:
            yield f"The {census.clicks:,} clicks have {distinct:,} different {key}s. Check `{key}`."
        yield from _of_ids(key, ids)
    yield from _of_times(rows, census)
    if wrong := _wrong_kinds(overview.events):
        yield f"Events of the kind {listed(wrong)} count as clicks. If they are none, set `click`."


def _of_ids(key: str, ids: pl.Series) -> Iterator[str]:
    for pattern, fault in _ODD_IDS.items():
        if len(odd := ids.filter(ids.str.contains(pattern))):
            yield f"{len(odd):,} {key} ids, such as '{odd[0]}', {fault.format(key=key)}."
    tailed = ids.filter(ids.str.contains(r"^-?\d+\.0+$"))
    if len(twins := tailed.filter(tailed.str.replace(r"\.0+$", "").is_in(ids.implode()))):
        yield (
            f"The {key}s '{twins[0].partition('.')[0]}' and '{twins[0]}' both occur, one of {len(twins):,} such "
            f"""pairs. To join them, set {key} = "SPLIT_PART(column, '.', 1)" with your column's name"""
            f"{', and [items] id likewise' * (key == Col.ITEM)}."
        )


def _of_times(rows: pl.LazyFrame, census: Census) -> Iterator[str]:
    if census.timed and not is_plausible(pl.Series([census.first, census.last])).all():
        time = pl.col(Col.TIME)
        odd = rows.filter(~time.dt.year().is_between(*PLAUSIBLE_YEARS))
        count, first, last = odd.select(pl.len(), first=time.min(), last=time.max()).collect(engine="streaming").row(0)
        yield (
            f"{count:,} events are dated {first!s:.10} to {last!s:.10}. Unless those times only "
            "give an order, check `time` and `time_format`."
        )
    elif census.timed >= _FEWEST_CLICKS and census.first == census.last:
        yield f"Every event has the time {census.first}. Check `time`."


def _wrong_kinds(kinds: Sequence[Kind]) -> list[str]:
    return [f"'{each.kind}'" for each in kinds if each.clicks == each.rows and meaning_of(each.kind) == "no click"]
