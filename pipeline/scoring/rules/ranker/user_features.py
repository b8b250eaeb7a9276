"""The ranker's features from a user's own clicks. They are counted for each query, from the history that it brings.

Times are in periods. A visit is a session or, in a log without sessions, a moment at which the user clicked.
"""

import numpy as np

from ...model.compiling import to_array
from ...model.query import Query
from ...model.ragged import PADDING
from ...names import MARKS
from .arithmetic import MAX_HALF_LIVES, NEVER, TINY
from .feature_groups import ACTIVITY, AGE, DUE, HAD_BEFORE, VALUE
from .short_lists import ItemLists

SINCE_REFRESH_FEATURE = f"{ACTIVITY}: time since the refresh"
# The groups that `OwnClicks.repeat_features` adds to. Where repeats are not listed, no tree splits on its features.
REPEAT_GROUPS = frozenset([HAD_BEFORE, DUE, VALUE])

# How fast a user's clicks on an item fade: by time, and by their later visits.
_HALF_LIFE_IN_PERIODS = 6
_HALF_LIFE_IN_VISITS = 8

_PERIODS_SINCE = f"{DUE}: periods"
_VISITS_SINCE = f"{DUE}: visits"

Columns = dict[str, np.ndarray]


class OwnClicks:
    """The clicks of each query's user, and the features that are made from them.

    A pair is a query and an item its user has clicked. Most features are a sum over each pair's clicks, which is then
    looked up for the candidates.

    Attributes:
        items: For each query, its pairs' items in ascending order.
    """

    def __init__(self, query: Query, period: int) -> None:
        self._query = query
        self._period = np.float32(period)
        history = query.history

        # These have a value for each query.
        self._now = to_array(query.now)
        self._offsets = to_array(history.items.offsets)
        self._click_counts = self._offsets[1:] - self._offsets[:-1]
        queries = np.arange(len(self._offsets))

        # These have a value for each click.
        self._query_of_click = queries[:-1].repeat(self._click_counts)
        self._item_of_click = to_array(history.items.values)
        self._moments = to_array(history.moments)
        self._ages = self._in_periods(self._now[self._query_of_click] - self._moments)
        self._later_visits = to_array(history.count_later_moments(in_sessions=True)).astype(np.float32)
        self._visit_recency = _fade(self._later_visits, _HALF_LIFE_IN_VISITS)

        # In this order each pair's clicks lie together, oldest first.
        keys = (self._query_of_click << 32) + self._item_of_click
        self._by_pair = keys.argsort(kind="stable")
        sorted_keys = keys[self._by_pair]
        is_bound = np.ones(len(keys) + 1, dtype=bool)
        is_bound[1:-1] = sorted_keys[1:] != sorted_keys[:-1]
        self._pair_bounds = is_bound.nonzero()[0]

        # These have a value for each pair.
        self._first_clicks = self._by_pair[self._pair_bounds[:-1]]
        self._query_of_pair = self._query_of_click[self._first_clicks]
        self._times_in_last_visits = self._sum_by_pair(self._visit_recency)

        self.items = ItemLists(self._query_of_pair.searchsorted(queries), self._item_of_click[self._first_clicks])
        self._pair_counts = self.items.offsets[1:] - self.items.offsets[:-1]

    @property
    def most_items(self) -> int:
        """The most distinct items that any query has."""
        return int(self._pair_counts.max(initial=0))

    def likeliest_repeats(self, count: int) -> np.ndarray:
        """Return the `count` items that each user had most in their last visits, filled out with `PADDING`."""
        order = np.lexsort((-self._times_in_last_visits, self._query_of_pair))
        ranked = np.concatenate([self.items.items[order], [PADDING]])
        ranks = np.arange(max(1, min(count, self.most_items)))
        is_kept = ranks < np.minimum(self._pair_counts, count)[:, None]
        return ranked[np.where(is_kept, self.items.offsets[:-1, None] + ranks, PADDING)]

    def repeat_features(self, candidates: np.ndarray, usual_gap: np.ndarray) -> Columns:
        """Return the features of the user's own clicks on each candidate.

        Args:
            candidates: (queries, candidates). Each feature has this shape too.
            usual_gap: For each candidate, the mean time between repeats among all users.
        """
        pair_of_candidate = self.items.find(candidates, self._query.snapshot.items)
        times = (self._pair_bounds[1:] - self._pair_bounds[:-1]).astype(np.float32)
        return {
            **_look_up(self._had_before_features(times), pair_of_candidate),
            **self._due_features(pair_of_candidate, times, usual_gap),
            **_look_up(self._spending_features(), pair_of_candidate),
        }

    def activity_features(self) -> Columns:
        """Return the features of the user alone, each as (queries, 1)."""
        clicks = self._click_counts
        refreshed = self._query.snapshot.newest_moment
        last_clicks = np.where(clicks, self._offsets[1:] - 1, PADDING)
        features = {
            f"{ACTIVITY}: clicks": clicks,
            f"{ACTIVITY}: clicks of late": self._sum_by_query(_fade(self._ages, 1)),
            f"{ACTIVITY}: clicks since the refresh": self._sum_by_query(self._moments > refreshed),
            f"{ACTIVITY}: time since the last click": np.concatenate([self._ages, [NEVER]])[last_clicks],
            SINCE_REFRESH_FEATURE: self._in_periods(self._now - refreshed),
            f"{ACTIVITY}: share of repeats": 1 - self._pair_counts / np.maximum(clicks, 1),
        }
        return {name: values[:, None] for name, values in features.items()}

    def item_age_features(self, candidate_ages: np.ndarray, birth_times: np.ndarray) -> Columns:
        """Return the feature log(1 + candidate's age) − the user's mean log(1 + an item's age when they clicked it).

        Args:
            candidate_ages: (queries, candidates), in periods.
            birth_times: (items,), from `find_birth_times`.
        """
        ages_when_clicked = self._in_periods(self._moments - birth_times[self._item_of_click])
        usual_log_age = self._sum_by_query(np.log1p(ages_when_clicked)) / np.maximum(self._click_counts, 1)
        candidate_log_ages = np.log1p(np.maximum(candidate_ages, 0))
        return {f"{AGE}: over what they click": candidate_log_ages - usual_log_age[:, None]}

    def _had_before_features(self, times: np.ndarray) -> Columns:
        """Return how often the user has had each pair's item. `times` is each pair's number of clicks."""
        visits = 1 + self._later_visits[self._offsets[self._query_of_pair]]
        is_liked = to_array(self._query.history.marks)[:, MARKS.index("like")]
        return {
            f"{HAD_BEFORE}: times": times,
            f"{HAD_BEFORE}: times of late": self._sum_by_pair(_fade(self._ages, _HALF_LIFE_IN_PERIODS)),
            f"{HAD_BEFORE}: times in their last visits": self._times_in_last_visits,
            f"{HAD_BEFORE}: share of their visits": times / visits,
            f"{HAD_BEFORE}: times liked": self._sum_by_pair(is_liked),
        }

    def _due_features(self, pair_of_candidate: np.ndarray, times: np.ndarray, usual_gap: np.ndarray) -> Columns:
        """Return how long ago the user last had each candidate, also as a multiple of the time between repeats."""
        last_clicks = self._by_pair[self._pair_bounds[1:] - 1]
        age_of_last = self._ages[last_clicks]
        mean_gap = (self._ages[self._first_clicks] - age_of_last) / np.maximum(times - 1, 1)
        by_pair = {_PERIODS_SINCE: age_of_last, _VISITS_SINCE: self._later_visits[last_clicks], "gap": mean_gap}
        features = _look_up(by_pair, pair_of_candidate, default=NEVER)

        # The user's own gap between repeats is a better guide than the item's usual gap, but needs two clicks.
        personal_gap = features.pop("gap")
        gap = np.where(personal_gap > 0, personal_gap, usual_gap)
        periods = features[_PERIODS_SINCE]
        can_be_due = (periods >= 0) & (gap > 0)
        over_the_gap = np.divide(periods, gap, out=np.full_like(periods, NEVER), where=can_be_due)
        return features | {f"{DUE}: over the usual gap": over_the_gap}

    def _spending_features(self) -> Columns:
        """Return the mean value of the user's purchases of each pair's item, and its share of their recent spending."""
        if self._query.history.values is None:
            return {}

        values = to_array(self._query.history.values)
        purchases = self._sum_by_pair(values > 0)
        recent_values = values * self._visit_recency
        spent_by_query = self._sum_by_query(recent_values)
        share = self._sum_by_pair(recent_values) / (spent_by_query[self._query_of_pair] + TINY)
        return {
            f"{VALUE}: to them": self._sum_by_pair(values) / np.maximum(purchases, 1),
            f"{VALUE}: share of what they spend": share,
        }

    def _in_periods(self, microseconds: np.ndarray) -> np.ndarray:
        """Return lengths of time in periods, with 0 for any that is negative."""
        return np.maximum(microseconds, 0).astype(np.float32) / self._period

    def _sum_by_pair(self, click_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(click_values[self._by_pair], self._pair_bounds[:-1], dtype=np.float32)

    def _sum_by_query(self, click_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._query_of_click, click_values, minlength=len(self._now))


def _fade(ages: np.ndarray, half_life: int) -> np.ndarray:
    """Return what clicks of these ages count for: 2^(−age / half_life)."""
    return np.exp2(np.maximum(ages / -half_life, -MAX_HALF_LIVES))


def _look_up(pair_features: Columns, pair_of_candidate: np.ndarray, default: float = 0.0) -> Columns:
    """Return the features of each candidate's pair, or the default if the user has not had the candidate."""
    if not pair_features:
        return {}
    rows = list(pair_features.values())
    # Such a candidate's pair is `PADDING`, which is −1, and so reads the last column.
    table = np.full((len(rows), len(rows[0]) + 1), default, dtype=np.float32)
    table[:, :-1] = rows
    return dict(zip(pair_features, table.take(pair_of_candidate, axis=1), strict=True))
