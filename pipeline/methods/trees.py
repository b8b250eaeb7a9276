"""The ranker's first step: boosted trees with a LambdaRank loss, on the features in `scoring/rules/ranker/features.py`.

They learn from periods replayed inside the training span. In each, the features are counted from the clicks before the
period, and the trees learn to put first what was clicked in it.

    gain_i = (1, or under `value@k` the item's value) / the chance that the position of the click was looked at

The scoring rule is `Trees`, which orders a short list that counts have chosen. No study names this method: `ranker`
runs it. So its declaration, `TREES`, is in no list of `METHODS`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Generator, Tensor

from pipeline.config.durations import Duration, to_microseconds
from pipeline.config.errors import FitError
from pipeline.config.profile import Profile
from pipeline.config.settings import Settings
from pipeline.methods.backbones.boosting import QueryExamples, train_booster
from pipeline.methods.method import FLOAT_BYTES, TIMES, Method
from pipeline.metrics.views import Chunk, View
from pipeline.scoring.model.snapshot import InteractionSnapshot
from pipeline.scoring.rules.ranker.feature_groups import group_of
from pipeline.scoring.rules.ranker.features import RankerFeatures
from pipeline.scoring.rules.trees import Trees
from pipeline.training import MAIN, Fit, FitContext, MethodSettings, TrainingData
from pipeline.training.context import Replay

# The default set leaves the ranker out of a log with fewer training clicks.
MIN_CLICKS = 5000

# The budget of queries is spread over this many periods, or the trees would learn one period's popular items.
_MIN_PERIODS = 8
# The share of a short list's negatives that is learnt from.
_NEGATIVES_KEPT = 1 / 3
_MAX_CANDIDATES_PER_QUERY = 10_000


class TreeOptions(Settings):
    """The settings of the trees, which a study gives to its `ranker`.

    Attributes:
        trees: The most trees that are grown.
        leaves: The most leaves of a tree. When it is None, it follows the number of queries.
        learning_rate: The factor on each tree.
        short_list: How many new items the trees order.
        period: The length of a replayed period, such as "1d". When it is not set, it follows the hold-out.
        periods: The most periods that are replayed.
        queries: The most queries that the trees learn from.
        causes: Whether the trees know the study's declared causes.
    """

    trees: Annotated[int, Field(ge=1, le=5000)] = 120
    leaves: Annotated[int, Field(ge=2, le=1024)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.12
    short_list: Annotated[int, Field(ge=10, le=2000)] = 100
    period: Duration = ""
    periods: Annotated[int, Field(ge=1, le=1000)] = 24
    queries: PositiveInt = 24_000
    causes: bool = True


class TreesSettings(TreeOptions, MethodSettings):
    """The trees' options together with the settings that every method has."""


def fit(data: TrainingData, settings: TreesSettings, context: FitContext) -> Fit:
    """Grow the trees on the context's replay. The diagnostics say how much each kind of feature helped.

    Raises:
        FitError: No replayed period has a query to learn from.
    """
    replay = context.replay
    assert replay is not None
    period = settings.period or replay.period
    examples = _replay_examples(replay, period, settings, context.seed)
    if not examples:
        raise FitError(f'no period of "{period}" in the training span has a click that could have been predicted')

    feature_names = _feature_names(examples)
    booster = train_booster(
        examples,
        feature_names,
        max_trees=settings.trees,
        leaves=settings.leaves,
        learning_rate=settings.learning_rate,
        seed=context.seed,
    )

    features = _count_features(replay.snapshot, replay, period, settings)
    scorer = Trees(features, booster.model_to_string(), feature_names, settings.short_list)
    shares = _importance_by_group(feature_names, booster.feature_importance("gain").tolist())
    return Fit({MAIN: scorer}, chosen={"period": period}, diagnostics=shares, reads_causes=features.reads_causes)


def _count_features(
    snapshot: InteractionSnapshot, replay: Replay, period: str, settings: TreesSettings
) -> RankerFeatures:
    reads_causes = settings.causes and bool(snapshot.causes)
    return RankerFeatures.from_snapshot(
        snapshot, to_microseconds(period), replay.half_life_microseconds, reads_causes=reads_causes
    )


def _replay_examples(replay: Replay, period: str, settings: TreesSettings, seed: int) -> list[QueryExamples]:
    """Return examples from the newest periods, going back until there are enough periods and enough queries."""
    queries_per_period = math.ceil(settings.queries / _MIN_PERIODS)
    examples: list[QueryExamples] = []
    queries = 0
    periods = 0
    for views_by_name in replay.views(period, settings.periods, queries_per_period):
        views = list(views_by_name.values())
        if not views:
            continue
        # The views of one period share its snapshot.
        features = _count_features(views[0].snapshot, replay, period, settings)
        # The objective's view comes first, and gets twice the queries of the other.
        for number, view in enumerate(views, start=1):
            sample = view.sample(max(1, queries_per_period // number))
            examples += _view_examples(sample, features, settings.short_list, replay.by_value, seed + len(examples))
            queries += len(sample.queries)
        periods += 1
        if periods >= _MIN_PERIODS and queries >= settings.queries:
            break
    return [chunk for chunk in examples if len(chunk.sizes)]


def _view_examples(
    view: View, features: RankerFeatures, short_list: int, by_value: bool, seed: int
) -> Iterator[QueryExamples]:
    generator = torch.Generator(view.queries.device).manual_seed(seed)
    for chunk in view.chunks("replay"):
        yield _chunk_examples(chunk, features, short_list, by_value, generator)


def _chunk_examples(
    chunk: Chunk, features: RankerFeatures, short_list: int, by_value: bool, generator: Generator
) -> QueryExamples:
    """Return the features and gains of a few queries' candidates: those that the view gives, or else a short list."""
    given = chunk.candidates.to_score
    pairs = features.features(chunk.query, short_list if given is None else given)
    items = pairs.candidates
    logged_gains = chunk.gains(items, by_value=by_value, corrected=False)
    gains = chunk.gains(items, by_value=by_value, corrected=True)

    is_kept = _may_be_listed(chunk, items)
    if given is None:
        is_drawn = torch.rand(items.shape, generator=generator, device=items.device) < _NEGATIVES_KEPT
        is_kept &= (gains > 0) | is_drawn
    is_kept &= is_kept.cumsum(1) <= _MAX_CANDIDATES_PER_QUERY
    logged_gains = logged_gains * is_kept
    gains = gains * is_kept

    # A query teaches nothing unless it has a positive, and a candidate that is worse than its best.
    best_gains = gains.amax(1, keepdim=True)
    has_a_worse_candidate = (is_kept & (gains < best_gains)).any(1)
    is_useful = (gains > 0).any(1) & has_a_worse_candidate
    is_kept &= is_useful[:, None]

    names = tuple(pairs.columns)
    # LambdaRank scales each query by its ideal list, which would undo the correction for position. The query's
    # weight restores the correction.
    weights = gains.sum(1) / logged_gains.sum(1)
    return QueryExamples(
        feature_names=names,
        features=pairs.matrix(names, is_kept),
        gains=(gains / best_gains)[is_kept].cpu(),
        sizes=is_kept.sum(1)[is_useful].cpu(),
        weights=weights[is_useful].cpu(),
        users=chunk.query.users[is_useful].cpu(),
    )


def _may_be_listed(chunk: Chunk, items: Tensor) -> Tensor:
    """Return whether the view's rules let each of these items into its query's list."""
    candidates = chunk.candidates._replace(given=items)
    scores = candidates.mask(torch.zeros_like(items, dtype=torch.float32))
    # `mask` changes the score of each item that is not allowed, and leaves the others at 0.
    return scores == 0


def _feature_names(examples: Sequence[QueryExamples]) -> tuple[str, ...]:
    """Return every feature that some period has, in the order in which they first appear."""
    names: list[str] = []
    for chunk in examples:
        names += [name for name in chunk.feature_names if name not in names]
    return tuple(names)


def _importance_by_group(feature_names: Sequence[str], importances: Sequence[float]) -> dict[str, float]:
    """Return the share of the trees' gain that each kind of feature gave, the largest first, without unused kinds."""
    totals: dict[str, float] = defaultdict(float)
    for name, importance in zip(feature_names, importances, strict=True):
        totals[group_of(name)] += importance
    overall = sum(totals.values())
    groups = sorted(totals, key=lambda group: totals[group], reverse=True)
    return {group: totals[group] / overall for group in groups if totals[group]}


def too_few_clicks_reason(profile: Profile) -> str | None:
    """Return why the default set leaves the ranker out of this log, or None."""
    if profile.clicks + profile.repeats < MIN_CLICKS:
        return f"needs {MIN_CLICKS:,} training clicks"
    return None


def _estimate_bytes(profile: Profile, settings: TreesSettings) -> int:
    """Estimate a fit's memory: three copies of the examples' features, and the clicks as they stood in two periods."""
    candidates = min(settings.queries, profile.clicks) * settings.short_list
    features_per_candidate = 64
    table_bytes = candidates * features_per_candidate * FLOAT_BYTES
    return 3 * table_bytes + 300 * (profile.clicks + profile.repeats)


TREES = Method(
    name="ranker-trees",
    about="boosted trees on counts, such as what is trending and what the user has had",
    settings=TreesSettings,
    fit=fit,
    needs=[TIMES],
    memory=_estimate_bytes,
    learns_from_replay=True,
    version=3,
)
