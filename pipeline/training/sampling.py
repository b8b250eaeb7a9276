"""Negative sampling. Draws come directly from a user's unclicked items, so none has to be rejected and redrawn."""

from functools import cached_property

import torch
from torch import Generator, Tensor

from pipeline.scoring.model.ragged import Ragged
from pipeline.training.data import TrainingData

# A uniform integer below `limit` is drawn as (bits × limit) >> RANDOM_BITS, where `bits` has this many random bits.
RANDOM_BITS = 31
# Up to this many users times items, a sampler lists every user's unclicked items.
_MAX_LISTED_KEYS = 2**21


def draw_bits(rows: Tensor, count: int, generator: Generator) -> Tensor:
    """Return `count` random integers of `RANDOM_BITS` bits for each of `rows`, (rows, count).

    Only the length and the device of `rows` are read.
    """
    return torch.randint(2**RANDOM_BITS - 1, (len(rows), count), generator=generator, device=rows.device)


def draw_below(limits: Tensor, count: int, generator: Generator) -> Tensor:
    """Return uniform integers from 0 up to but not including their limits, (rows, count).

    Args:
        limits: One for each row, (rows, 1), or for each draw, (rows, count). A limit of 0 gives 0.
        count: The number of draws in a row.
        generator: The source of randomness.
    """
    return (draw_bits(limits, count, generator) * limits) >> RANDOM_BITS


def toss_coins(rows: Tensor, count: int, generator: Generator) -> Tensor:
    """Return `count` fair random booleans for each of `rows`, (rows, count), on the device of `rows`."""
    return torch.rand(len(rows), count, generator=generator, device=rows.device) < 0.5


def draw_from_lists(lists: Ragged, users: Tensor, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Draw `count` items from each user's list, uniformly and with replacement.

    Returns:
        The items, (users, count), and whether each user's list has any, (users, 1). Where it has none, the items are
        valid row numbers that mean nothing.
    """
    lengths = lists.lengths(users)[:, None]
    has_items = lengths > 0
    places = lists.offsets[users, None] + draw_below(lengths, count, generator)
    if not len(lists.values):
        return torch.zeros_like(places), has_items
    last_place = len(lists.values) - 1
    return lists.values[places.clamp(max=last_place)], has_items


class NegativeSampler:
    """Draws items that a user has not clicked.

    An item's *rank* is its place in the catalogue, sorted from the least popular up. A user's unclicked items are
    *numbered* from 0 in that order, so that a range of popularity is a range of numbers. A draw picks a number. The
    drawn item's rank is that number plus the count of the user's clicked items that rank below it. For a user who
    clicked the ranks 1 and 2:

        rank      0   1   2   3   4
        number    0   ·   ·   1   2

    Args:
        data: The training data.
        skip_unclicked_items: Whether `uniform` leaves out the items that nobody clicked. A method that scores
            them from their media must not learn that being new is bad.
    """

    def __init__(self, data: TrainingData, *, skip_unclicked_items: bool = False) -> None:
        self._item_count = data.items
        self._offsets = data.clicked.offsets
        self._unclicked_counts = data.items - data.clicked.sizes
        # New items have the lowest ranks, and so the lowest numbers for every user.
        self._first_number = int((data.popularity == 0).sum()) if skip_unclicked_items else 0

        sorted_popularity, self._item_at_rank = data.popularity.sort(stable=True)
        # `_items_under[p]` is the number of items with fewer than p clicks. Its last entry counts every item.
        popularities = torch.arange(int(sorted_popularity[-1]) + 2, device=data.device)
        self._items_under = torch.searchsorted(sorted_popularity, popularities)

        # A *key* is user × items + a value, and there is one for each click. So one sorted tensor holds every user's
        # values, and one binary search serves a whole batch.
        rank_of_item = self._item_at_rank.argsort()
        # In a rank key, the value is the rank of the clicked item.
        self._rank_keys = (data.user * data.items + rank_of_item[data.item]).sort().values
        # In a number key, the value is how many of the user's unclicked items rank below the clicked item.
        clicks_below = torch.arange(len(data.user), device=data.device) - self._offsets[data.user]
        self._number_keys = self._rank_keys - clicks_below

    def has_negatives(self, users: Tensor) -> Tensor:
        """Return whether each user has any item that can be drawn."""
        return self._unclicked_counts[users] > self._first_number

    def uniform(self, users: Tensor, count: int, generator: Generator) -> Tensor:
        """Draw `count` of each user's unclicked items, uniformly and with replacement, (users, count)."""
        choices = self._unclicked_counts[users, None] - self._first_number
        numbers = self._first_number + draw_below(choices, count, generator)
        return self._items_numbered(users, numbers)

    def by_popularity(
        self, users: Tensor, below: Tensor, above: Tensor, pool: int, count: int, generator: Generator
    ) -> Tensor:
        """Draw `count` of each user's unclicked items from the two ends of popularity, (users, count).

        A fair coin chooses the end for each draw. If only one end is large enough, every draw is from that one. If
        neither is, the draws are from all of the user's unclicked items.

        Args:
            users: The users, who may repeat.
            below: For each user, the unpopular end is the items with fewer clicks than this.
            above: For each user, the popular end is the items with more clicks than this.
            pool: An end is large enough if the user has at least this many unclicked items in it.
            count: The number of draws for each user.
            generator: The source of randomness.
        """
        unclicked_count = self._unclicked_counts[users, None]
        unpopular_count = self._count_unclicked_under(users, below)[:, None]
        first_popular = self._count_unclicked_under(users, above + 1)[:, None]
        popular_count = unclicked_count - first_popular
        has_popular = popular_count >= pool
        has_unpopular = unpopular_count >= pool

        coins = toss_coins(users, count, generator)
        draws_popular = has_popular & (coins | ~has_unpopular)
        other_count = torch.where(has_unpopular, unpopular_count, unclicked_count)
        choices = torch.where(draws_popular, popular_count, other_count)
        # The unpopular end starts at the number 0, as do all the unclicked items.
        first_number = draws_popular * first_popular
        numbers = first_number + draw_below(choices, count, generator)
        return self._items_numbered(users, numbers)

    def _count_unclicked_under(self, users: Tensor, popularity: Tensor) -> Tensor:
        """Return how many of each user's unclicked items have under this many clicks."""
        items_under = self._items_under[popularity.clamp(0, len(self._items_under) - 1)]
        keys = users * self._item_count + items_under
        clicked_under = torch.searchsorted(self._rank_keys, keys) - self._offsets[users]
        return items_under - clicked_under

    def _items_numbered(self, users: Tensor, numbers: Tensor) -> Tensor:
        """Return the items that have these numbers among each user's unclicked ones, (users, count)."""
        keys = users[:, None] * self._item_count + numbers
        if self._item_of_key is not None:
            return self._item_of_key.take(keys)
        return self._search_items(keys)

    @cached_property
    def _item_of_key(self) -> Tensor | None:
        """The item of every user and number, which is far quicker to read than to search for. None if it is large."""
        key_count = len(self._unclicked_counts) * self._item_count
        if key_count > _MAX_LISTED_KEYS:
            return None
        return self._search_items(torch.arange(key_count, device=self._offsets.device))

    def _search_items(self, keys: Tensor) -> Tensor:
        """Return the item of each key of a user and a number. A number that the user lacks gets an arbitrary item."""
        users = keys // self._item_count
        numbers = keys - users * self._item_count
        skipped_clicks = torch.searchsorted(self._number_keys, keys, right=True) - self._offsets[users]
        return self._item_at_rank[(numbers + skipped_clicks).clamp_(max=self._item_count - 1)]
