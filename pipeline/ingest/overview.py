"""What was read, in a few lines that a person can check, and warnings where that looks absurd."""

from collections.abc import Iterator, Sequence

import polars as pl

from data_contracts.names import Col
from pipeline.config.wording import listed, per_cent
from pipeline.ingest.kinds import Kind, meaning_of
from pipeline.ingest.times import is_plausible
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


def ids_of(events: pl.DataFrame, key: str, ids: pl.Series) -> Ids:
    """`key` is `user` or `item`, and `ids` are those of its rows."""
    counts = events.filter(Col.CLICK)[key].value_counts().sort("count", key, descending=[True, False])
    row, clicks = counts.row(0)
    examples = ids.gather(counts[key].sort().gather_every(max(1, len(counts) // _EXAMPLES)).head(_EXAMPLES))
    return Ids(examples=examples.to_list(), busiest=ids[row], share=clicks / counts["count"].sum())


def absurdities(overview: Overview, events: pl.DataFrame, ids: dict[str, pl.Series]) -> Iterator[str]:
    """`ids` has those of the `user` and the `item`."""
    clicks = events.filter(Col.CLICK)
    for key, found in ((Col.USER, overview.user), (Col.ITEM, overview.item)):
        distinct = clicks[key].n_unique()
        remedy = f"If it is no real one, leave it out with `{'anonymous' if key == Col.USER else 'where'}`"
        if found.share > max(_BUSY_SHARE, _BUSY_TIMES / distinct):
            yield f"The {key} '{found.busiest}' has {per_cent(found.share)} of the clicks. {remedy}."
        if len(clicks) >= _FEWEST_CLICKS and not 1 < distinct < 0.95 * len(clicks):
            yield f"The {len(clicks):,} clicks have {distinct:,} different {key}s. Check `{key}`."
        yield from _of_ids(key, ids[key])
    yield from _of_times(events[Col.TIME].drop_nulls())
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


def _of_times(times: pl.Series) -> Iterator[str]:
    if len(odd := times.filter(~is_plausible(times))):
        yield (
            f"{len(odd):,} events are dated {odd.min()!s:.10} to {odd.max()!s:.10}. Unless those times only "
            "give an order, check `time` and `time_format`."
        )
    elif len(times) >= _FEWEST_CLICKS and times.n_unique() == 1:
        yield f"Every event has the time {times[0]}. Check `time`."


def _wrong_kinds(kinds: Sequence[Kind]) -> list[str]:
    return [f"'{each.kind}'" for each in kinds if each.clicks == each.rows and meaning_of(each.kind) == "no click"]
