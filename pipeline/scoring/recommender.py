"""A scorer that answers in the original ids: what is registered and served."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .counts import Popularity
from .errors import RequestError
from .exploration import CATALOGUE, MOST_PLACES, SUBSET, Exploration, with_sample
from .frozen import Frozen
from .item_columns import ItemColumn, items_where
from .linear import ItemScores
from .query import ClickHistory, Query
from .ragged import PADDING, Ragged
from .ranker import mask, queries_per_chunk, top_k
from .scorer import Scorer

FILE_NAME = "recommender"
COLUMNS = ("user_id", "item_id", "rank", "score", "source")
EXPLANATIONS = ("parts", "because")
MOST_HISTORY = 10_000
_REASONS = 3
_CLICKS_EXPLAINED = 100

Row = dict[str, Any]


class _Request(NamedTuple):
    """What all the users of one call share, in row numbers. `alike` scores the items like the one asked about.

    Each list is ranked to `depth`. With `sampling`, as many of the other items follow, in random order.
    """

    depth: int
    sampling: random.Random | None
    slate: Tensor | None
    hidden: Tensor
    fresh: Tensor
    alike: Scorer | None
    explain: bool


class _Listed(NamedTuple):
    """One user's rows, and how many items they could be given in all."""

    rows: list[Row]
    servable: int


@dataclass(frozen=True, eq=False)
class Recommender(Frozen):
    """Users in `modelled`, and anyone with a history, are answered by `scorer`. All others get the `fallback`.

    A model of format 1 has none of the fields that have defaults here.
    """

    user_ids: tuple[str, ...]
    item_ids: tuple[str, ...]
    scorer: Scorer
    clicks: Tensor
    seen: Ragged
    modelled: Tensor
    available: Tensor
    history: ClickHistory | None = None
    fallback: Scorer | None = None
    titles: tuple[str | None, ...] = ()
    columns: tuple[ItemColumn, ...] = ()

    def recommend(
        self,
        users: Sequence[str] = (),
        k: int = 10,
        *,
        candidates: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        explain: bool = False,
        history: Sequence[str] | None = None,
        similar_to: str | None = None,
        where: str | None = None,
        explore: Exploration | None = None,
    ) -> list[Row]:
        """The best items for each user, without their past items and without unavailable ones. Ids are text.

        Args:
            users: Whom to answer. With `history` or `similar_to` it may be empty, and `user_id` is then None.
            k: The most items for each user.
            candidates: Rank only these. Any that the model does not know come last, unless there is a `where`.
            exclude: Leave these out.
            explain: Add the `parts` of each score, and under `because` the past items that weighed most.
            history: What the visitor has just clicked, oldest first. These items change the list and are left out
                of it, and unknown ids are skipped. It goes with at most one user, who may be a stranger.
            similar_to: Rank by likeness to this item. `users` and `history` then only say what to leave out.
            where: A SQL condition on the item columns that the study lists in `[items] keep`.
            explore: Give some places to random items. k may then be up to 100. Each row gains its `propensity`, the
                chance that its item stands there, and `drawn_from`: `catalogue`, `subset`, or None if it was not drawn.

        Returns:
            Rows of `user_id`, `item_id`, `rank`, `score` and `source`, in the users' order. The source is `model`, or
            `fallback` where the model knows nothing of the visitor or of the item.

        Raises:
            ValueError: The request cannot be answered. The message says why.
        """
        options: dict[str, Any] = {"history": history, "similar_to": similar_to, "where": where, "explore": explore}
        chunks = self.chunks(users, k, candidates=candidates, exclude=exclude, explain=explain, **options)
        return [row for chunk in chunks for row in chunk]

    def chunks(
        self,
        users: Sequence[str] = (),
        k: int = 10,
        *,
        candidates: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        explain: bool = False,
        history: Sequence[str] | None = None,
        similar_to: str | None = None,
        where: str | None = None,
        explore: Exploration | None = None,
    ) -> Iterator[list[Row]]:
        """The rows of `recommend`, a bounded number at a time."""
        if k < 1:
            raise RequestError(f"k must be at least 1, not {k}")
        if explore and k > MOST_PLACES:
            raise RequestError(f"With exploration, k may be at most {MOST_PLACES}, not {k}.")
        if not all(text is None or isinstance(text, str) for text in (similar_to, where)):
            raise TypeError("similar_to and where must be text")
        asked: list[str | None] = [*_ids("users", users)]
        clicked = self._checked_history(history, len(asked))
        if not asked and (history is not None or similar_to is not None):
            asked = [None]
        left_out = {*_ids("exclude", exclude), *clicked, *filter(None, [similar_to])}
        hidden = ~self.available
        hidden[self._known(left_out)] = True
        if where:
            hidden |= ~items_where(where, self.columns, len(self.item_ids)).to(hidden.device)
        slate, unknown = None, []
        if candidates is not None:
            offered = list(dict.fromkeys(_ids("candidates", candidates)))
            slate = known if len(known := self._known(offered)) else self._tensor([PADDING])
            unknown = [item for item in offered if item not in self._item_rows and item not in left_out and not where]
        alike = None if similar_to is None else self._alike(similar_to)
        # The whole catalogue is too long to rank for a draw, so a random sample stands for all but its first k items.
        is_sampled = explore is not None and explore.short_list is None and slate is None
        depth = k if explore is None or is_sampled else max(k, explore.short_list or len(self.item_ids))
        sampling = explore.generator if explore and is_sampled else None
        request = _Request(depth, sampling, slate, hidden, self._known(dict.fromkeys(clicked)), alike, explain)
        # A row of the answer weighs about as much as 64 scores.
        step = queries_per_chunk(max(len(self.item_ids), 64 * min(depth, len(self.item_ids))))
        for start in range(0, len(asked), step):
            some, chunk = asked[start : start + step], []
            for user_id, (rows, servable) in zip(some, self._lists(some, request), strict=True):
                last = {"score": rows[-1]["score"] if rows else 0.0, "source": "fallback"}
                rows += [
                    {"item_id": item, **last} | ({"parts": {}, "because": []} if explain else {}) for item in unknown
                ]
                if explore:
                    pool = CATALOGUE if is_sampled and not where else SUBSET
                    rows = _explored(_Listed(rows, servable + len(unknown)), k, explore, is_sampled, pool)
                chunk += [
                    {"user_id": user_id, "item_id": row["item_id"], "rank": place} | row
                    for place, row in enumerate(rows[:k], 1)
                ]
            yield chunk

    def title_of(self, item_id: str) -> str | None:
        """The title that the item file gave this item, if any."""
        return self.titles[self._item_rows[item_id]] if self.titles and item_id in self._item_rows else None

    def _checked_history(self, history: Sequence[str] | None, users: int) -> list[str]:
        clicked = [] if history is None else _ids("history", history)
        if clicked and users > 1:
            raise RequestError(f"A history goes with at most one user, not {users}.")
        if len(clicked) > MOST_HISTORY:
            raise RequestError(f"A history may have at most {MOST_HISTORY:,} items, not {len(clicked):,}.")
        if clicked and self.history is None:
            raise RequestError(
                "This model was stored by an earlier recause, and needs a new run before it can use a history."
            )
        return clicked

    def _lists(self, asked: list[str | None], request: _Request) -> list[_Listed]:
        users = self._tensor([self._user_rows.get(user, PADDING) for user in asked])
        modelled = (users != PADDING) & self.modelled[users]
        lists = [_Listed([], 0) for _ in asked]
        for among, has_past in ((modelled, True), (~modelled, False)):
            if len(rows := users[among]):
                for position, listed in zip(
                    among.nonzero()[:, 0].tolist(), self._rank(rows, has_past, request), strict=True
                ):
                    lists[position] = listed
        return lists

    def _rank(self, users: Tensor, has_past: bool, request: _Request) -> list[_Listed]:
        """The lists of users who all have past clicks, or who all have none."""
        rows, personal = users, request.alike is None and (has_past or bool(len(request.fresh)))
        scorer = self.scorer if personal else request.alike or self._fallback
        source = "fallback" if scorer is self._fallback else "model"
        if personal and len(request.fresh):
            query = self._query(users, has_past, request.fresh)
            scorer, rows = scorer.answering(query), query.rows
        slate = request.slate
        candidates = None if slate is None else slate.expand(len(users), -1)
        scores = mask(scorer.score(rows, candidates), users, candidates, self.seen if has_past else None)
        scores.masked_fill_(request.hidden if slate is None else request.hidden[slate], -torch.inf)
        top = top_k(scores, users, request.depth, candidates)
        if request.sampling:
            top = with_sample(top, scores, request.sampling)
        lists = [
            [
                {"item_id": self.item_ids[item], "score": value, "source": source}
                for item, value in zip(*each, strict=True)
                if item != PADDING
            ]
            for each in zip(top.items.tolist(), top.scores.tolist(), strict=True)
        ]
        if request.explain:
            parts = {
                name: values.gather(1, top.columns).tolist()
                for name, values in scorer.explain(rows, candidates).items()
            }
            for number, listed in enumerate(lists):
                reasons: list[list[str]] = [[] for _ in listed]
                if personal and listed and self.history is not None:
                    query = self._query(users[number, None], has_past, request.fresh)
                    reasons = self._reasons(query, top.items[number, : len(listed)])
                for place, row in enumerate(listed):
                    row |= {
                        "parts": {name: part[number][place] for name, part in parts.items()},
                        "because": reasons[place],
                    }
        servable = (scores if request.sampling else top.scores).isfinite().sum(1).tolist()
        return [_Listed(*each) for each in zip(lists, servable, strict=True)]

    def _query(self, user: Tensor, has_past: bool, fresh: Tensor) -> Query:
        assert self.history is not None
        asked = user if has_past else self._tensor([PADDING])
        return Query.of(asked, Ragged(self._tensor([0, len(fresh)]), fresh), self.history, self.seen, self._newest)

    def _reasons(self, query: Query, items: Tensor) -> list[list[str]]:
        """For each listed item, the ids of the recent clicks without which its score would fall most."""
        count = len(query.history.moments)
        history = query.history.only(torch.arange(count, device=items.device) >= count - _CLICKS_EXPLAINED)
        clicks, recent = history.items.values, replace(query, history=history)
        weights, places = self.scorer.influence(recent, items).T.topk(min(_REASONS, len(clicks)))
        return [
            [self.item_ids[item] for item, weight in zip(*each, strict=True) if weight > 0]
            for each in zip(clicks[places].tolist(), weights.tolist(), strict=True)
        ]

    def _alike(self, item_id: str) -> Scorer:
        """A rule without item vectors, such as `trending`, gets the cosine between the sets of users who clicked."""
        item = self._known([item_id])
        if not len(item):
            return self._fallback
        if (likeness := self.scorer.likeness(item)) is not None:
            return ItemScores(likeness[0])
        clicks = self.history.items if self.history else self.seen
        users = torch.searchsorted(clicks.offsets, (clicks.values == item).nonzero()[:, 0], right=True) - 1
        together = clicks.pairs(users)[1].bincount(minlength=len(self.item_ids))
        return ItemScores(together / (len(users) * self.clicks).clamp(min=1).sqrt()) if len(users) else self._fallback

    def _known(self, item_ids: Iterable[str]) -> Tensor:
        return self._tensor([self._item_rows[item] for item in item_ids if item in self._item_rows])

    def _tensor(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, dtype=torch.long, device=self.clicks.device)

    @cached_property
    def _fallback(self) -> Scorer:
        return self.fallback or Popularity.of(self.clicks)

    @cached_property
    def _newest(self) -> Tensor:
        assert self.history is not None
        return self.history.moments.max()

    @cached_property
    def _user_rows(self) -> dict[str | None, int]:
        return {user: row for row, user in enumerate(self.user_ids)}

    @cached_property
    def _item_rows(self) -> dict[str, int]:
        return {item: row for row, item in enumerate(self.item_ids)}


def _explored(listed: _Listed, k: int, explore: Exploration, is_sampled: bool, pool: str) -> list[Row]:
    sample = iter(listed.rows[k:])
    return [
        (next(sample) if is_sampled and place.rank >= k else listed.rows[place.rank])
        | {"propensity": place.chance, "drawn_from": pool if place.is_drawn else None}
        for place in explore.places(k, listed.servable)
    ]


def _ids(name: str, values: Iterable[str]) -> list[str]:
    """Refuse what would otherwise pass for strangers: numbers, or one string taken letter by letter."""
    ids = list(values)
    if isinstance(values, str) or not all(isinstance(value, str) for value in ids):
        raise TypeError(f"{name} must be a list of ids as text, such as ['42']")
    return ids
