"""A scorer that answers in the original ids: what is registered and served."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .frozen import Frozen
from .linear import ItemScores
from .ragged import PADDING, Ragged
from .ranker import mask, queries_per_chunk, top_k
from .scorer import Scorer

FILE_NAME = "recommender"
COLUMNS = ("user_id", "item_id", "rank", "score", "source")

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Recommender(Frozen):
    """Users in `modelled` are answered by `scorer`. All others get the most clicked items, marked `fallback`."""

    user_ids: tuple[str, ...]
    item_ids: tuple[str, ...]
    scorer: Scorer
    clicks: Tensor
    seen: Ragged
    modelled: Tensor
    available: Tensor

    def recommend(
        self,
        users: Sequence[str],
        k: int = 10,
        *,
        candidates: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        explain: bool = False,
    ) -> list[Row]:
        """Up to `k` rows of user_id, item_id, rank, score and source for each user, in the users' order.

        A user's past items, unavailable items and those in `exclude` are left out. `candidates` limits the choice;
        any that the model does not know come last, as `fallback`. `explain` adds the score's `parts`.
        """
        chunks = self.chunks(users, k, candidates=candidates, exclude=exclude, explain=explain)
        return [row for chunk in chunks for row in chunk]

    def chunks(
        self,
        users: Sequence[str],
        k: int = 10,
        *,
        candidates: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        explain: bool = False,
    ) -> Iterator[list[Row]]:
        """The rows of `recommend`, a bounded number at a time."""
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        users, excluded = _ids("users", users), set(_ids("exclude", exclude))
        hidden = ~self.available
        hidden[self._tensor([self._item_rows[item] for item in excluded if item in self._item_rows])] = True
        slate, unknown = None, []
        if candidates is not None:
            offered = list(dict.fromkeys(_ids("candidates", candidates)))
            slate = self._tensor([self._item_rows[item] for item in offered if item in self._item_rows] or [PADDING])
            unknown = [item for item in offered if item not in self._item_rows and item not in excluded]
        # A row of the answer weighs about as much as 64 scores.
        step = queries_per_chunk(max(len(self.item_ids), 64 * min(k, len(self.item_ids))))
        for start in range(0, len(users), step):
            asked = users[start : start + step]
            chunk = []
            for user_id, rows in zip(asked, self._lists(asked, k, slate, hidden, explain), strict=True):
                last = {"score": rows[-1]["score"] if rows else 0.0, "source": "fallback"}
                rows += [{"item_id": item, **last} | ({"parts": {}} if explain else {}) for item in unknown]
                chunk += [
                    {"user_id": user_id, "item_id": row["item_id"], "rank": place} | row
                    for place, row in enumerate(rows[:k], 1)
                ]
            yield chunk

    def _lists(self, asked: list[str], k: int, slate: Tensor | None, hidden: Tensor, explain: bool) -> list[list[Row]]:
        users = self._tensor([self._user_rows.get(user, PADDING) for user in asked])
        known = users != PADDING
        modelled = known & self.modelled[users]
        fallback = ItemScores(self.clicks.float())
        lists: list[list[Row]] = [[] for _ in asked]
        for among, scorer, seen, source in (
            (modelled, self.scorer, self.seen, "model"),
            (~modelled, fallback, None, "fallback"),
        ):
            rows = users[among]
            if not len(rows):
                continue
            candidates = None if slate is None else slate.expand(len(rows), -1)
            scores = mask(scorer.score(rows, candidates), rows, candidates, seen)
            top = top_k(
                scores.masked_fill_(hidden if slate is None else hidden[slate], -torch.inf), rows, k, candidates
            )
            explained = scorer.explain(rows, candidates) if explain else {}
            parts = {name: values.gather(1, top.columns).tolist() for name, values in explained.items()}
            found = zip(among.nonzero()[:, 0].tolist(), top.items.tolist(), top.scores.tolist(), strict=True)
            for query, (position, items, values) in enumerate(found):
                lists[position] = [
                    {"item_id": self.item_ids[item], "score": value, "source": source}
                    | ({"parts": {name: part[query][place] for name, part in parts.items()}} if explain else {})
                    for place, (item, value) in enumerate(zip(items, values, strict=True))
                    if item != PADDING
                ]
        return lists

    def _tensor(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, dtype=torch.long, device=self.clicks.device)

    @cached_property
    def _user_rows(self) -> dict[str, int]:
        return {user: row for row, user in enumerate(self.user_ids)}

    @cached_property
    def _item_rows(self) -> dict[str, int]:
        return {item: row for row, item in enumerate(self.item_ids)}


def _ids(name: str, values: Iterable[str]) -> list[str]:
    """Refuse what would otherwise pass for strangers: numbers, or one string taken letter by letter."""
    ids = list(values)
    if isinstance(values, str) or not all(isinstance(value, str) for value in ids):
        raise TypeError(f"{name} must be a list of ids as text, such as ['42']")
    return ids
