"""A scorer that answers in the original ids: what is registered and served."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .attributes import with_context
from .errors import RequestError
from .exploration import CATALOGUE, MOST_POSITIONS, SUBSET, Exploration, with_sample
from .fresh_clicks import with_fresh_clicks
from .frozen import Builder, Frozen
from .item_columns import ItemColumn, items_where
from .lists import Offer, Ranking, make_lists, queries_per_chunk
from .migrations import Migration
from .query import Known, Query
from .ragged import PADDING, Ragged
from .request import Request, ids_in
from .rules.counts import ItemValues, Popularity
from .rules.recent import Together
from .scorer import Scorer

FILE_NAME = "recommender"
COLUMNS = ("user_id", "item_id", "rank", "score", "source")
EXPLANATIONS = ("parts", "because")
_REASONS = 3
_CLICKS_EXPLAINED = 100
_CONDITIONS_REMEMBERED = 32

Row = dict[str, Any]


class Recommender(Frozen):
    """Users in `modelled`, and anyone with a history, are answered by `scorer`. All others get the `fallback`.

    A log with sessions also gives `together`, which finds similar items and may answer baskets. The `newcomers` are in
    the file of users and not in the log, and have a row each in `newcomer_cohorts`.
    """

    user_ids: tuple[str, ...]
    item_ids: tuple[str, ...]
    scorer: Scorer
    known: Known
    modelled: Tensor
    available: Tensor
    fallback: Scorer | None = None
    titles: tuple[str | None, ...] = ()
    columns: tuple[ItemColumn, ...] = ()
    reads_histories: bool = True
    together: Together | None = None
    newcomers: tuple[str, ...] = ()
    newcomer_cohorts: Tensor | None = None

    @classmethod
    def migration(cls) -> Builder:
        return Migration()

    def recommend(
        self, users: Sequence[str] = (), k: int = 10, *, explore: Exploration | None = None, **request: Any
    ) -> list[Row]:
        """The best items for each user, without unavailable ones, and as a rule without their past ones. Ids are text.

        Args:
            users: Whom to answer. With `history`, `context` or `similar_to` it may be empty, for a `user_id` of None.
            k: The most items for each user.
            explore: Give some positions to random items. k may then be up to 100. Each row gains its `propensity`, and
                `drawn_from`: `catalogue`, `subset`, or None if it was not drawn.
            request: Any other field of `recause.Request`, which describes each.

        Returns:
            Rows of `user_id`, `item_id`, `rank`, `score` and `source`, in the users' order. The source is `model`, or
            `fallback` where the model knows nothing of the visitor or of the item.

        Raises:
            ValueError: The request cannot be answered. The message says why.
        """
        return [row for chunk in self.chunks(users, k, explore=explore, **request) for row in chunk]

    def chunks(
        self, users: Sequence[str] = (), k: int = 10, *, explore: Exploration | None = None, **fields: Any
    ) -> Iterator[list[Row]]:
        """The rows of `recommend`, a bounded number at a time."""
        request, asked = Request(k=k, **fields), ids_in("users", users)
        if explore and k > MOST_POSITIONS:
            raise RequestError(f"With exploration, k may be at most {MOST_POSITIONS}, not {k}.")
        if request.clicks and len(asked) > 1:
            raise RequestError(f"A history goes with at most one user, not {len(asked)}.")
        if request.clicks and not self.reads_histories:
            raise RequestError(
                "This model was stored by an earlier recause, and needs a new run before it can use a history."
            )
        if not asked and request.is_for_a_visitor:
            asked = [None]
        alike = None if request.similar_to is None else self._alike(request.similar_to)
        # A row of the answer weighs about as much as 64 scores.
        step = queries_per_chunk(max(self.known.items, 64 * min(self._depth(request, explore), self.known.items)))
        for start in range(0, len(asked), step):
            some = asked[start : start + step]
            yield [
                {"user_id": user_id, "item_id": row["item_id"], "rank": rank} | row
                for user_id, rows in zip(some, self._lists(some, request, alike, explore), strict=True)
                for rank, row in enumerate(rows[:k], 1)
            ]

    def ask(self, users: Sequence[str | None], requests: Sequence[Request]) -> tuple[Query, Offer]:
        """What to ask the scorer for these users, and what may be listed. There is a request for each, or one for all.

        The requests have the same `where` and `repeats`, and either all of them have candidates or none has.
        """
        query = self.known.query(self._tensor([self._user_rows.get(user, PADDING) for user in users]))
        of_each = [*requests] * (len(users) // len(requests))
        if query.cohorts is not None:
            query = replace(query, cohorts=self._cohorts(query.cohorts, users, of_each))
        if any(request.clicks or request.now is not None for request in requests):
            query = with_fresh_clicks(query, of_each, self._item_rows)
        where, candidates = requests[0].where, None
        if requests[0].candidates is not None:
            candidates = self._item_lists(dict.fromkeys(each.candidates or ()) for each in requests).padded()
            candidates = candidates.expand(len(users), -1)
        listable = self.available & self._meeting(where).to(self.available) if where else self.available
        left_out = self._item_lists([*(each.exclude or ()), each.similar_to] for each in requests)
        hidden = (~listable).repeat(len(requests), 1)
        hidden[left_out.rows, left_out.values] = True
        return query, Offer(self.known.items, candidates, query.seen, hidden).under(requests[0].repeats, query)

    def scorer_for(self, request: Request) -> Scorer:
        """The champion, unless the request's history is a basket: items without a time, which are in hand now."""
        has_basket = any(click.time is None and click.item_id in self._item_rows for click in request.clicks)
        return self.together if has_basket and self.together and self.together.answers_baskets else self.scorer

    def title_of(self, item_id: str) -> str | None:
        """The title that the item file gave this item, if any."""
        return self.titles[self._item_rows[item_id]] if self.titles and item_id in self._item_rows else None

    def _cohorts(self, stored: Tensor, users: Sequence[str | None], requests: Sequence[Request]) -> Tensor:
        rows = stored.tolist()
        for row, user, request in zip(rows, users, requests, strict=True):
            if self.newcomer_cohorts is not None and user in self._newcomer_rows:
                row[: self.newcomer_cohorts.shape[1]] = self.newcomer_cohorts[self._newcomer_rows[user]].tolist()
            if request.context:
                row[:] = with_context(row, self.known.attributes, request.context)
        return stored.new_tensor(rows)

    def _depth(self, request: Request, explore: Exploration | None) -> int:
        if explore is None or _draws_from_all(request, explore):
            return request.k
        return max(request.k, explore.short_list or self.known.items)

    def _lists(
        self, users: list[str | None], request: Request, alike: Scorer | None, explore: Exploration | None
    ) -> list[list[Row]]:
        """Each user's rows: from the scorer for those of whom anything is known, and from the fallback for the rest."""
        has_fresh = any(click.item_id in self._item_rows for click in request.clicks)
        rows = self._tensor([self._user_rows.get(user, PADDING) for user in users])
        is_personal = ((rows != PADDING) & self.modelled[rows] | has_fresh).tolist()
        answers = {}
        for personal in set(is_personal):
            some = [user for user, each in zip(users, is_personal, strict=True) if each == personal]
            scorer = alike or (self.scorer_for(request) if personal else self._fallback)
            answers[personal] = self._answer(scorer, *self.ask(some, [request]), request, explore)
        return [next(answers[personal]) for personal in is_personal]

    def _answer(
        self, scorer: Scorer, query: Query, offer: Offer, request: Request, explore: Exploration | None
    ) -> Iterator[list[Row]]:
        scores = scorer.score(query, offer.to_score)
        top = make_lists(scores, query, offer, self._depth(request, explore))
        # The whole catalogue is too long to rank for a draw, so a random sample stands for all but its first k items.
        is_sampled = explore is not None and _draws_from_all(request, explore)
        top = with_sample(top, scores, explore.generator) if explore and is_sampled else top
        servable = (scores if is_sampled else top.scores).isfinite().sum(1).tolist()
        unknown = self._unknown_candidates(request)
        for rows, count in zip(self._rows(scorer, query, offer, top, request.explain), servable, strict=True):
            last = {"score": rows[-1]["score"] if rows else 0.0, "source": "fallback"}
            rows += [{"item_id": item, **last} | (_explanation({}, []) if request.explain else {}) for item in unknown]
            pool = CATALOGUE if is_sampled and not request.where and request.repeats != "only" else SUBSET
            yield _explored(rows, count + len(unknown), request.k, explore, is_sampled, pool) if explore else rows

    def _unknown_candidates(self, request: Request) -> list[str]:
        """Those that may be listed. Only the request's own history can tell that one is a repeat."""
        counts_all = self.known.exclude != "liked"
        had = {click.item_id for click in request.clicks if counts_all or click.like is not False}
        rule = request.repeats or ("include" if self.known.exclude == "none" else "exclude")
        offered = () if request.where else dict.fromkeys(request.candidates or ())
        wanted = (item for item in offered if rule == "include" or (item in had) == (rule == "only"))
        left_out = {*(request.exclude or ()), request.similar_to}
        return [item for item in wanted if item not in self._item_rows and item not in left_out]

    def _rows(self, scorer: Scorer, query: Query, offer: Offer, top: Ranking, explain: bool) -> Iterator[list[Row]]:
        source = "fallback" if scorer is self._fallback else "model"
        explained = scorer.explain(query, offer.to_score) if explain else {}
        parts = {name: part.gather(1, top.columns).tolist() for name, part in explained.items()}
        for number, (items, scores) in enumerate(zip(top.items.tolist(), top.scores.tolist(), strict=True)):
            listed = [(item, score) for item, score in zip(items, scores, strict=True) if item != PADDING]
            rows: list[Row] = [{"item_id": self.item_ids[n], "score": score, "source": source} for n, score in listed]
            if explain and rows:
                reasons: list[list[str]] = [[] for _ in rows]
                if scorer in (self.scorer, self.together) and self.reads_histories:
                    reasons = self._reasons(scorer, query.take(self._tensor([number])), top.items[number, : len(rows)])
                for at, row in enumerate(rows):
                    row |= _explanation({name: part[number][at] for name, part in parts.items()}, reasons[at])
            yield rows

    def _reasons(self, scorer: Scorer, query: Query, items: Tensor) -> list[list[str]]:
        """For each listed item, the ids of the recently clicked items without which its score would fall most."""
        recent = query.history.distinct.items.values[-_CLICKS_EXPLAINED:]
        query = replace(query, history=query.history.only(torch.isin(query.history.items.values, recent)))
        weights, best = scorer.influence(query, items).T.topk(min(_REASONS, len(recent)))
        return [
            [self.item_ids[item] for item, weight in zip(*each, strict=True) if weight > 0]
            for each in zip(recent[best].tolist(), weights.tolist(), strict=True)
        ]

    def _alike(self, item_id: str) -> Scorer:
        """A rule without item vectors, such as `trending`, gets the cosine between the sets of users who clicked."""
        if not len(item := self._item_lists([[item_id]]).values):
            return self._fallback
        for scorer in filter(None, (self.together, self.scorer)):
            if (likeness := scorer.likeness(self.known, item)) is not None:
                return ItemValues(likeness[0])
        clicks = self.known.history.items
        users = (torch.searchsorted(clicks.offsets, (clicks.values == item).nonzero()[:, 0], right=True) - 1).unique()
        if not len(users):
            return self._fallback
        together = self.known.history.take(users).distinct.items.values.bincount(minlength=self.known.items)
        return ItemValues(together / (len(users) * self.known.clicks).clamp(min=1).sqrt())

    def _item_lists(self, lists: Iterable[Iterable[str | None]]) -> Ragged:
        """The rows of the items that the model knows."""
        rows = ([self._item_rows[item] for item in items if item in self._item_rows] for items in lists)
        return Ragged.of(rows, self.available.device)

    def _tensor(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, dtype=torch.long, device=self.available.device)

    @cached_property
    def _meeting(self) -> Callable[[str], Tensor]:
        return lru_cache(_CONDITIONS_REMEMBERED)(partial(items_where, columns=self.columns, items=self.known.items))

    @cached_property
    def _fallback(self) -> Scorer:
        return self.fallback or Popularity.of(self.known.clicks)

    @cached_property
    def _user_rows(self) -> dict[str | None, int]:
        return {user: row for row, user in enumerate(self.user_ids)}

    @cached_property
    def _newcomer_rows(self) -> dict[str | None, int]:
        return {user: row for row, user in enumerate(self.newcomers)}

    @cached_property
    def _item_rows(self) -> dict[Any, int]:
        return {item: row for row, item in enumerate(self.item_ids)}


def _explanation(parts: dict[str, float], because: list[str]) -> Row:
    return {"parts": parts, "because": because}


def _draws_from_all(request: Request, explore: Exploration) -> bool:
    return explore.short_list is None and request.candidates is None


def _explored(rows: list[Row], servable: int, k: int, explore: Exploration, is_sampled: bool, pool: str) -> list[Row]:
    sample = iter(rows[k:])
    return [
        (next(sample) if is_sampled and position.rank >= k else rows[position.rank])
        | {"propensity": position.propensity, "drawn_from": pool if position.is_drawn else None}
        for position in explore.positions(k, servable)
    ]
