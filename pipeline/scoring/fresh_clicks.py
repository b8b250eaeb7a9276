"""Adding the clicks that requests bring to those that a model holds, so that none counts twice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

import torch

from .history import History
from .names import MARKS
from .query import Query
from .ragged import Ragged
from .request import Click, Request, microseconds, session_key


def with_fresh_clicks(query: Query, requests: Sequence[Request], item_rows: Mapping[str, int]) -> Query:
    """Each query with its request's history and time. Unknown items are skipped, and untimed ones are its basket."""
    stored, newest = query.history, query.known.newest
    items, moments, marks = stored.items.values.tolist(), stored.moments.tolist(), stored.marks.clone()
    fresh: list[tuple[int, ...]] = []
    nows, baskets, values = [], [], []
    for row, (request, (start, end)) in enumerate(zip(requests, pairwise(stored.items.offsets.tolist()), strict=True)):
        clicks = [click for click in request.clicks if click.item_id in item_rows]
        now = microseconds("now", request.now)
        now = max([newest, *(click.time for click in clicks if click.time is not None)]) if now is None else now
        past = items[start:end]
        had, at = set(past), {(items[number], moments[number]): number for number in range(start, end) if clicks}
        ordered = sorted(_after_overlap(clicks, past, item_rows), key=lambda click: _time_of(click, now))
        for click, moment in zip(ordered, _moments(ordered, now, None if stored.timed else newest), strict=True):
            item = item_rows[click.item_id]
            # What is not said of a first click is assumed, or a model that reads only likes would never see it.
            said = [item not in had if (mark := getattr(click, name)) is None else mark for name in MARKS]
            if stored.timed and (item, click.time) in at:
                marks[at[item, click.time]] |= marks.new_tensor(said)
            else:
                fresh.append((row, item, moment, session_key(click.session), *said))
                values.append(click.value or 0.0)
        nows.append(now if stored.timed else newest)
        baskets.append({item_rows[click.item_id] for click in clicks if click.time is None})
    table = query.users.new_tensor(fresh).view(-1, 4 + len(MARKS))
    whose, which, when, session = table[:, :4].T.contiguous()
    flags, worth = table[:, 4:].to(torch.bool), table.new_tensor(values, dtype=torch.float32)
    brought = History.of(whose, which, when, flags, len(query), stored.timed, session, values=worth)
    basket = Ragged.of(map(sorted, baskets), query.users.device)
    return replace(query, history=replace(stored, marks=marks)).followed_by(
        brought, query.users.new_tensor(nows), basket
    )


def _moments(ordered: list[Click], now: int, last_row: int | None) -> Iterator[int]:
    """Clicks at one moment have no order, so each that has no time comes a microsecond after the one before it.

    In a log without times, which has a `last_row`, those of a request only give the order.
    """
    moment = -(2**62)
    for number, click in enumerate(ordered):
        if last_row is not None:
            is_tied = number > 0 and click.time is not None and click.time == ordered[number - 1].time
            moment = max(moment, last_row) + (not is_tied)
        else:
            moment = max(moment, now) + 1 if click.time is None else max(moment, click.time)
        yield moment


def _time_of(click: Click, now: int) -> int:
    return now if click.time is None else click.time


def _after_overlap(clicks: list[Click], past: list[int], item_rows: Mapping[str, int]) -> Iterator[Click]:
    """Leading bare ids that repeat the end of `past` are dropped, since clients often send the last few clicks."""
    bare = [item_rows[click.item_id] for click in takewhile(lambda click: click == Click(click.item_id), clicks)]
    lengths = range(min(len(bare), len(past)), 0, -1)
    yield from clicks[next((n for n in lengths if past[-n] == bare[0] and past[-n:] == bare[:n]), 0) :]
