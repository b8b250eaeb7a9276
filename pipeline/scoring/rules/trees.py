"""The ranker's scoring rule: boosted trees that order a short list. `ranker/features.py` makes what they read."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..model.compiling import to_array
from ..model.query import Query
from ..model.ragged import PADDING, Ragged
from ..model.scorer import Scorer
from ..model.snapshot import InteractionSnapshot
from .ranker.cause_features import acts_feature
from .ranker.feature_groups import group_of, group_of_cause
from .ranker.features import PairFeatures, RankerFeatures
from .ranker.forest import Forest
from .ranker.user_features import SINCE_REFRESH_FEATURE

# Every item of the short list scores above this, and every other item below it.
_FLOOR = 0.01


class Trees(Scorer, stored_as="Trees", stored_fields={"ranker_features": "tallies", "feature_names": "features"}):
    """Orders a short list by boosted trees. The rest of the catalogue follows, in the order of the prior.

        score(u, i) = floor + exp(log odds(u, i) / 2)          if i is on u's short list
        score(u, i) = floor · √prior(u, i) / 4                 if it is not

    The prior is the cheap score, from popularity and co-visits, that chooses the short list. The square root of the
    trees' odds is on the scale of `covisit` in a blend. Where candidates are given, they all count as short-listed.

    Attributes:
        ranker_features: The counts from which the features and the short lists are made.
        model: The trees, in LightGBM's own text format.
        feature_names: The features that the trees read, in their order.
        short_list: The most items on a short list that the user has not clicked. Their likeliest repeats are added.
    """

    ranker_features: RankerFeatures
    model: str
    feature_names: tuple[str, ...]
    short_list: int

    def score(self, query: Query, candidates: Tensor | None = None) -> Tensor:
        pairs = self._pair_features(query, candidates)
        log_odds = self._forest.predict(pairs.table(self.feature_names)).astype(np.float32)
        short_list_scores = (np.exp(log_odds / 2) + _FLOOR).reshape(pairs.candidates.shape)
        if pairs.prior is None:
            return torch.from_numpy(short_list_scores).to(query.users.device)

        scores = np.empty((len(query), query.snapshot.items), dtype=np.float32)
        scores[:] = _score_by_prior(pairs.prior.base) if self.ranker_features.reads_causes else self._base_scores
        scores[pairs.prior.rows, pairs.prior.items] = _score_by_prior(pairs.prior.raised)
        items = to_array(pairs.candidates)
        rows, columns = (items != PADDING).nonzero()
        scores[rows, items[rows, columns]] = short_list_scores[rows, columns]
        return torch.from_numpy(scores).to(query.users.device)

    def explain(self, query: Query, candidates: Tensor | None = None) -> dict[str, Tensor]:
        """Return what each group of features adds to the log odds, as SHAP values. Items off the short list get 0."""
        pairs = self._pair_features(query, candidates)
        is_real = pairs.candidates != PADDING
        parts = self._explain_cells(query, pairs, is_real)
        if candidates is not None:
            return parts
        # Padding adds its 0 to item 0.
        items = pairs.candidates.clamp(min=0)
        shape = (len(query), query.snapshot.items)
        return {group: part.new_zeros(shape).scatter_add_(1, items, part) for group, part in parts.items()}

    def explain_columns(self, query: Query, candidates: Tensor | None, columns: Tensor) -> dict[str, Tensor]:
        if candidates is not None:
            return self.explain(query, candidates.gather(1, columns))
        short_lists = self._pair_features(query, None).candidates
        is_short_listed = Ragged.from_matrix(short_lists).contains(columns)
        return self._explain_cells(query, self._pair_features(query, columns), is_short_listed)

    def totals(self, query: Query) -> None:
        # A sample of the catalogue would be scored as if it were the short list.
        return None

    def likeness(self, snapshot: InteractionSnapshot, items: Tensor) -> Tensor | None:
        return self.ranker_features.sequence.likeness(snapshot, items)

    def recounted(self, snapshot: InteractionSnapshot) -> Self:
        earlier = self.ranker_features
        recounted = RankerFeatures.from_snapshot(
            snapshot, earlier.period, earlier.memory, reads_causes=earlier.reads_causes
        )
        return replace(self, ranker_features=recounted)

    @cached_property
    def horizon(self) -> int:
        """The longest time after its snapshot's newest click, in microseconds, at which a training query was asked.

        That is about one period. It is 0 if the trees learnt only from views that are asked as a period starts.
        """
        column = self.feature_names.index(SINCE_REFRESH_FEATURE)
        name_in_booster = self._booster.feature_name()[column]
        # LightGBM keeps the range of each feature that varied in training.
        ranges = self._booster.dump_model(num_iteration=1)["feature_infos"]
        if name_in_booster not in ranges:
            return 0
        periods = ranges[name_in_booster]["max_value"]
        return round(periods * self.ranker_features.period)

    def _pair_features(self, query: Query, candidates: Tensor | None) -> PairFeatures:
        if candidates is None:
            return self.ranker_features.features(query, self.short_list, self._used_groups)
        return self.ranker_features.features(query, candidates, self._used_groups)

    def _explain_cells(self, query: Query, pairs: PairFeatures, cells: Tensor) -> dict[str, Tensor]:
        """Return the parts of the candidates under a mask, and 0 for the others, each as (queries, candidates)."""
        # LightGBM adds a last column for the mean prediction, which belongs to no feature.
        contributions = np.zeros((*cells.shape, len(self.feature_names) + 1), dtype=np.float32)
        rows = pairs.matrix(self.feature_names, cells).numpy()
        # It refuses a table without rows.
        if len(rows):
            threads = torch.get_num_threads()
            contributions[to_array(cells)] = self._booster.predict(rows, num_threads=threads, pred_contrib=True)

        by_group: dict[str, np.ndarray] = {}
        for column, name in enumerate(self.feature_names):
            if column in self._used_features:
                group = group_of(name)
                by_group[group] = contributions[:, :, column] + by_group.get(group, 0)

        for cause in query.snapshot.causes:
            if group_of_cause(cause.name) in by_group:
                contribution = by_group.pop(group_of_cause(cause.name))
                acts = pairs.columns[acts_feature(cause.name)]
                by_group[cause.phrase] = contribution * acts
                by_group[f"not {cause.phrase}"] = contribution * ~acts
        return {group: torch.from_numpy(part).to(cells.device) for group, part in by_group.items()}

    @cached_property
    def _base_scores(self) -> np.ndarray:
        """The scores of items that neither a co-visit nor a cause raises."""
        return _score_by_prior(to_array(self.ranker_features.click_prior))

    @cached_property
    def _forest(self) -> Forest:
        return Forest.from_text(self.model)

    @cached_property
    def _booster(self) -> Any:
        from lightgbm import Booster

        return Booster(model_str=self.model)

    @cached_property
    def _used_features(self) -> set[int]:
        """The numbers of the features on which some tree splits."""
        return set(self._forest.features.tolist())

    @cached_property
    def _used_groups(self) -> set[str]:
        return {group_of(self.feature_names[column]) for column in self._used_features}


def _score_by_prior(prior: np.ndarray) -> np.ndarray:
    return np.sqrt(prior) * (_FLOOR / 4)
