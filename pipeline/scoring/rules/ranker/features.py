"""The ranker's features and its short lists. Training, the backtest, the refresh and the server all get them here.

Each feature is counted from a snapshot and a query alone, so it can be computed as of any earlier time. Times are in
units of `RankerFeatures.period`, and −1 stands for "never". In their order, the features describe

    the item                                 `count_item_features`, in item_features.py
    what follows the user's last clicks      `_covisit_features`, here
    the user's own clicks on the item        `OwnClicks.repeat_features`, in user_features.py
    the user                                 `OwnClicks.activity_features` and `item_age_features`
    the user's cohorts                       `RankerFeatures.features`, here
    the declared causes                      `ActingCauses.features`, in cause_features.py

What depends on the query is small, and is counted in NumPy on the CPU, whatever the snapshot's device.

To add a feature, add an entry to the dictionary in one of those functions. Name it `group: detail`, with a group from
feature_groups.py, and raise the `version` of the method that trains the trees. Stored trees find their features by
name, so they ignore a new one, and read 0 for one that was renamed or removed.
"""

from collections.abc import Set
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...lists.best_columns import fast_topk
from ...model.compiling import to_array
from ...model.covisitation import CovisitationCounter
from ...model.frozen import Frozen
from ...model.history import History
from ...model.query import Query
from ...model.snapshot import InteractionSnapshot
from ..cohorts import CohortClicks, cohort_part_name, count_cohorts
from ..covisit import Covisit, last_clicks
from .arithmetic import as_shares, fade, sum_by
from .cause_features import ActingCauses
from .feature_groups import FOLLOWS, GOES_WITH
from .item_features import (
    ITEM_AGE,
    TRENDING_SHARE,
    USUAL_GAP,
    count_item_features,
    estimate_click_prior,
    find_birth_times,
)
from .short_lists import Covisits, ShortListPrior, SparseRows, choose_new_items
from .user_features import REPEAT_GROUPS, Columns, OwnClicks

# Co-visits are counted from only this many of the newest clicks, since they are counted again for every period.
_NEWEST_CLICKS = 1_000_000
# Each of these is added to a lift's numerator and denominator, which keeps the lift near 1 where counts are small.
_COHORT_PRIOR = 3.0
_COVISIT_PRIOR = 0.002
# Where the study excludes repeats, a short list still has one per this many new items, as a request may ask for them.
_NEW_ITEMS_PER_REPEAT = 10
# The kinds of co-visitation count: from a query's last moment, from its last few clicks, and from its history.
_COVISIT_NAMES = (f"{FOLLOWS}: the last", f"{FOLLOWS}: the last few", f"{GOES_WITH}: of late")


class PairFeatures(NamedTuple):
    """The features of each pair of a query and a candidate.

    Attributes:
        candidates: (queries, candidates), filled out with `PADDING`, on the queries' device.
        columns: Each feature by its name, in that shape or in one that broadcasts to it.
        prior: The scores that chose a short list. None if the candidates were given.
    """

    candidates: Tensor
    columns: Columns
    prior: ShortListPrior | None

    def table(self, names: tuple[str, ...]) -> np.ndarray:
        """Return these features as (features, queries · candidates). One that is not among the `columns` is 0."""
        table = np.empty((len(names), *self.candidates.shape), dtype=np.float32)
        for row, name in enumerate(names):
            table[row] = self.columns.get(name, 0)
        return table.reshape(len(names), self.candidates.numel())

    def matrix(self, names: tuple[str, ...], cells: Tensor) -> Tensor:
        """Return a table for LightGBM, as (marked candidates, features), on the CPU.

        Args:
            names: As for `table`.
            cells: (queries, candidates), a mask of the candidates that get a row.
        """
        marked = np.flatnonzero(to_array(cells))
        return torch.from_numpy(self.table(names).take(marked, axis=1)).T


class _HostArrays(NamedTuple):
    """The fields of `RankerFeatures` as arrays. `matrices` and `usual_shares` have an entry for each kind of count."""

    item_table: np.ndarray
    click_prior: np.ndarray
    birth_times: np.ndarray
    usual_shares: np.ndarray
    matrices: tuple[SparseRows, ...]


class RankerFeatures(
    Frozen,
    stored_as="Tallies",
    stored_fields={
        "item_feature_names": "item_features",
        "item_table": "of_items",
        "click_prior": "shares",
        "birth_times": "born",
        "usual_shares": "usual",
    },
):
    """All that the ranker counts from one snapshot. With a query, it gives the features of any candidates.

    Attributes:
        period: The features' unit of time, in microseconds. It is the length of a period that training replayed.
        memory: The half-life of clicks that best predicted later clicks, in microseconds.
        item_feature_names: A name for each row of `item_table`.
        item_table: (features, items), the features of an item alone.
        click_prior: (items,), how likely a click is to go to each item, if nothing is known of the user.
        birth_times: (items,), when each item was published or first clicked, in microseconds.
        usual_shares: (2, items), each item's share of the faded clicks: row 0 for `sequence`, and row 1 for `feed`.
        sequence: The co-visits of items that are clicked close together within a session.
        feed: The co-visits of items that the same user has clicked lately, in any order.
        cohorts: The clicks by each of the snapshot's attributes.
        reads_causes: Whether there are features of the snapshot's declared causes.
    """

    period: int
    memory: int
    item_feature_names: tuple[str, ...]
    item_table: Tensor
    click_prior: Tensor
    birth_times: Tensor
    usual_shares: Tensor
    sequence: Covisit
    feed: Covisit
    cohorts: tuple[CohortClicks, ...]
    reads_causes: bool = False

    @classmethod
    def from_snapshot(
        cls, snapshot: InteractionSnapshot, period: int, memory: int, *, reads_causes: bool = False
    ) -> "RankerFeatures":
        """Count all that does not depend on the query. `period` and `memory` are in microseconds."""
        half_life = max(period, memory)
        sequence_half_life = 8 * half_life
        feed_half_life = 2 * half_life

        newest = _newest_clicks(snapshot.history)
        near_in_a_session = CovisitationCounter(window=10, backward=0.7, half_life=sequence_half_life, in_sessions=True)
        by_one_user = CovisitationCounter(window=0, backward=1.0, half_life=feed_half_life, in_sessions=False)
        sequence = Covisit.from_history(newest, snapshot.items, near_in_a_session, decay=0.6)
        feed = Covisit.from_history(newest, snapshot.items, by_one_user, decay=0.9)
        sequence_shares = _recent_shares(newest, snapshot, sequence_half_life)
        feed_shares = _recent_shares(newest, snapshot, feed_half_life)

        birth_times = find_birth_times(snapshot)
        item_features = count_item_features(snapshot, period, memory, birth_times)
        attribute_names = [attribute.name for attribute in snapshot.attributes]
        return cls(
            period=period,
            memory=memory,
            item_feature_names=tuple(item_features),
            item_table=torch.stack([values.float() for values in item_features.values()]),
            click_prior=estimate_click_prior(item_features).float(),
            birth_times=birth_times,
            usual_shares=torch.stack([sequence_shares, feed_shares]),
            sequence=sequence,
            feed=feed,
            cohorts=count_cohorts(snapshot, half_life, attribute_names),
            reads_causes=reads_causes,
        )

    def features(self, query: Query, candidates: Tensor | int, groups: Set[str] | None = None) -> PairFeatures:
        """Return the features of each query's candidates.

        Args:
            query: The queries.
            candidates: (queries, candidates). Or a number, to choose a short list of that many unclicked items, plus
                the user's likeliest repeats.
            groups: The groups of features that are needed, by default all. Those of others may be left out.
        """
        arrays = self._arrays
        device = query.users.device
        covisits = self._count_covisits(query)
        own_clicks = OwnClicks(query, self.period)
        causes = None
        if self.reads_causes and query.snapshot.causes:
            causes = ActingCauses(query, self.period, self.memory)

        prior = None
        if isinstance(candidates, int):
            items, prior = self._choose_short_list(query, covisits, own_clicks, causes, size=candidates)
            candidates = torch.from_numpy(items).to(device)
        else:
            items = to_array(candidates)

        columns = dict(zip(self.item_feature_names, arrays.item_table.take(items, axis=1), strict=True))
        columns |= _covisit_features(covisits, items, arrays.usual_shares, columns[TRENDING_SHARE])
        if groups is None or groups & REPEAT_GROUPS:
            columns |= own_clicks.repeat_features(items, columns[USUAL_GAP])
        columns |= own_clicks.activity_features()
        columns |= own_clicks.item_age_features(columns[ITEM_AGE], arrays.birth_times)
        for cohort_clicks in self.cohorts:
            group = cohort_part_name(cohort_clicks.name)
            if groups is None or group in groups:
                columns[f"{group}: lift"] = to_array(cohort_clicks.log_lift(query, candidates, _COHORT_PRIOR))
        if causes:
            columns |= {name: to_array(values) for name, values in causes.features(candidates).items()}
        return PairFeatures(candidates, columns, prior)

    def _count_covisits(self, query: Query) -> Covisits:
        """Return the counts that `_COVISIT_NAMES` lists."""
        clicks, later_moments = last_clicks(query)
        # A decay of 0 keeps only the last moment, since 0 to the power 0 is 1.
        decays = np.array([[0], [self.sequence.decay], [self.feed.decay]], dtype=np.float32)
        shares = decays ** to_array(later_moments)
        return Covisits.from_clicks(to_array(clicks.offsets), to_array(clicks.values), shares, self._arrays.matrices)

    def _choose_short_list(
        self, query: Query, covisits: Covisits, own_clicks: OwnClicks, causes: ActingCauses | None, size: int
    ) -> tuple[np.ndarray, ShortListPrior]:
        """Return each query's `size` best new items by the prior and then its likeliest repeats, and that prior."""
        item_count = query.snapshot.items
        if causes:
            with_causes = causes.expected_gains().add_(self.click_prior)
            _, best = fast_topk(with_causes, min(size + own_clicks.most_items, item_count))
            base, best_by_base = to_array(with_causes), to_array(best)
        else:
            base, best_by_base = self._arrays.click_prior, self._items_by_prior
        new_items, prior = choose_new_items(covisits, base, best_by_base, own_clicks.items, min(size, item_count))

        lists_no_repeats = query.snapshot.exclude == "clicked"
        repeat_count = size // _NEW_ITEMS_PER_REPEAT if lists_no_repeats else size
        return np.concatenate([new_items, own_clicks.likeliest_repeats(repeat_count)], axis=1), prior

    @cached_property
    def _arrays(self) -> _HostArrays:
        sequence = SparseRows.from_matrix(self.sequence.matrix)
        return _HostArrays(
            item_table=to_array(self.item_table),
            click_prior=to_array(self.click_prior)[None],
            birth_times=to_array(self.birth_times),
            usual_shares=to_array(self.usual_shares)[[0, 0, 1]],
            matrices=(sequence, sequence, SparseRows.from_matrix(self.feed.matrix)),
        )

    @cached_property
    def _items_by_prior(self) -> np.ndarray:
        """(1, items), the best first."""
        return np.argsort(-self._arrays.click_prior, kind="stable")


def _covisit_features(
    covisits: Covisits, candidates: np.ndarray, usual_shares: np.ndarray, trending_share: np.ndarray
) -> Columns:
    """Return each candidate's counts, and their lifts over the counts that its popularity alone would give it.

    The lift tells taste from mere popularity. Trees cannot multiply, so lift · trending share is a feature too.
    `usual_shares` is (kinds of count, items), each item's share of the clicks that they were counted from.
    """
    places = covisits.reached.find(candidates, item_count=usual_shares.shape[1])
    # These are (kinds of count, queries, candidates).
    counts = covisits.counts.take(places, axis=0).transpose(2, 0, 1)
    expected = covisits.totals.T[:, :, None] * usual_shares.take(candidates, axis=1)
    lifts = (counts + _COVISIT_PRIOR) / (expected + _COVISIT_PRIOR)
    lifts_times_trending = lifts * trending_share

    columns = {}
    for kind, name in enumerate(_COVISIT_NAMES):
        columns[name] = counts[kind]
        columns[f"{name}, lift"] = lifts[kind]
        columns[f"{name}, lift times trending"] = lifts_times_trending[kind]
    return columns


def _newest_clicks(history: History) -> History:
    older_clicks = len(history.moments) - _NEWEST_CLICKS
    earliest_kept = history.moments.kthvalue(max(1, older_clicks)).values
    return history.filter_clicks(history.moments >= earliest_kept)


def _recent_shares(clicks: History, snapshot: InteractionSnapshot, half_life: int) -> Tensor:
    """Return each item's share of these clicks, each faded by its age at the snapshot's newest click."""
    weights = fade((snapshot.newest_moment - clicks.moments) / half_life)
    return as_shares(sum_by(clicks.items.values, weights, snapshot.items))
