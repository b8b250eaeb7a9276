"""The ranker's first step: boosted trees with a LambdaRank loss, on the features of `scoring/rules/tallies.py`.

They learn from periods replayed inside the training span. An item's gain is 1, or under `value@k` its value, over the
examination of the position at which it was clicked. No study names this method: `ranker` runs it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from pipeline.config.durations import Duration, microseconds
from pipeline.config.errors import FitError
from pipeline.config.profile import Profile
from pipeline.config.settings import Settings
from pipeline.methods.method import TIMES, Method
from pipeline.metrics.views import View
from pipeline.scoring.rules.tallies import Tallies, group_of
from pipeline.scoring.rules.trees import Trees
from pipeline.training import MAIN, Fit, FitContext, MethodSettings, TrainingData

FEWEST_CLICKS = 5000
# No period may fill the budget of queries alone, or the trees would learn that period's own hits.
_FEWEST_PERIODS = 8
_NEGATIVES = 1 / 3
# LightGBM takes grades for labels. Each is worth a quarter more than the one below, and the highest stands for 1.
_GAINS = [0.0, *1.25 ** np.arange(-29, 1)]
_LONGEST_GROUP = 10_000
_QUERIES_PER_LEAF = 1200
_PATIENCE, _CHECKING_FOLDS = 25, 6


class TreeOptions(Settings):
    """`trees` is the most that are grown, and `periods` and `queries` the most that they learn from.

    `short_list` is how many new items they order. Without a `period`, it follows the hold-out, and without `leaves`
    they follow the number of queries.
    """

    trees: Annotated[int, Field(ge=1, le=5000)] = 120
    leaves: Annotated[int, Field(ge=2, le=1024)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.12
    short_list: Annotated[int, Field(ge=10, le=2000)] = 100
    period: Duration = ""
    periods: Annotated[int, Field(ge=1, le=1000)] = 24
    queries: PositiveInt = 24_000


class TreesSettings(TreeOptions, MethodSettings):
    pass


class QueryExamples(NamedTuple):
    """The `features` and the `gains` of some queries' candidates; and each query's size, weight and user."""

    features: dict[str, Tensor]
    gains: Tensor
    sizes: Tensor
    weights: Tensor
    users: Tensor


def examples_of(view: View, tallies: Tallies, short_list: int, by_value: bool, seed: int) -> Iterator[QueryExamples]:
    """A short list keeps a third of its negatives. A query without both a positive and a negative teaches nothing."""
    generator = torch.Generator(view.queries.device).manual_seed(seed)
    for chunk in view.chunks("replay"):
        found = tallies.features(chunk.query, short_list if (given := chunk.offer.to_score) is None else given)
        items, offer = found.candidates, chunk.offer._replace(candidates=found.candidates)
        plain, gains = (chunk.gains(items, by_value=by_value, corrected=each) for each in (False, True))
        kept = offer.mask(torch.zeros_like(items, dtype=torch.float32)) == 0
        if given is None:
            kept &= (gains > 0) | (torch.rand(items.shape, generator=generator, device=items.device) < _NEGATIVES)
        kept &= kept.cumsum(1) <= _LONGEST_GROUP
        plain, gains = plain * kept, gains * kept
        teaches = (gains > 0).any(1) & (kept & (gains < gains.amax(1, keepdim=True))).any(1)
        kept &= teaches[:, None]
        features = dict(zip(found.columns, found.matrix(tuple(found.columns), kept).T.cpu(), strict=True))
        # LambdaRank scales each query to its own best list, which would undo the correction for position.
        of_queries = (each[teaches].cpu() for each in (kept.sum(1), gains.sum(1) / plain.sum(1), chunk.query.users))
        yield QueryExamples(features, (gains / gains.amax(1, keepdim=True))[kept].cpu(), *of_queries)


def fit(data: TrainingData, settings: TreesSettings, context: FitContext) -> Fit:
    assert context.replay is not None
    replay, per_period = context.replay, -(-settings.queries // _FEWEST_PERIODS)
    examples: list[QueryExamples] = []
    period, left, periods = settings.period or replay.period, settings.queries, 0
    for views in replay.views(period, settings.periods, per_period):
        tallies = None
        for number, view in enumerate(views.values()):
            tallies = tallies or Tallies.of(view.known, microseconds(period), replay.memory)
            # The objective's view comes first, and gets twice the queries of the other.
            sample = view.sample(max(1, per_period // (number + 1)))
            examples += examples_of(sample, tallies, settings.short_list, replay.by_value, context.seed + len(examples))
            left -= len(sample.queries) * (number == 0 or len(sample.queries) > per_period // 4)
        periods += bool(views)
        if left <= 0 and periods >= _FEWEST_PERIODS:
            break
    if not (examples := [each for each in examples if len(each.sizes)]):
        raise FitError(f'no period of "{period}" in the training span has a click that could have been predicted')
    names = tuple(dict.fromkeys(name for each in examples for name in each.features))
    booster = _boosted(examples, names, settings, context.seed)
    gains: Counter[str] = Counter()
    for name, gain in zip(names, booster.feature_importance("gain").tolist(), strict=True):
        gains[group_of(name)] += gain
    tallies = Tallies.of(replay.known, microseconds(period), replay.memory)
    shares = {name: gain / gains.total() for name, gain in gains.most_common() if gain}
    return Fit(
        {MAIN: Trees(tallies, booster.model_to_string(), names, settings.short_list)}, {"period": period}, {}, shares
    )


def _boosted(examples: list[QueryExamples], names: tuple[str, ...], settings: TreesSettings, seed: int) -> Any:
    """One user in six is kept back, to say when more trees stop helping."""
    import lightgbm

    gains, sizes, weights, users = (torch.cat(each).numpy() for each in list(zip(*examples, strict=True))[1:])
    table = np.empty((len(gains), len(names)), np.float32, "F")
    for number, name in enumerate(names):
        table[:, number] = torch.cat(
            [each.features.get(name, torch.zeros(len(each.gains))) for each in examples]
        ).numpy()
    grades = np.searchsorted(_GAINS, gains * 0.999).clip(max=len(_GAINS) - 1)
    is_check = users % _CHECKING_FOLDS == 0
    if min(is_check.sum(), (~is_check).sum()) < 50:
        is_check[:] = False

    def dataset(queries: Any, **options: Any) -> Any:
        rows = queries.repeat(sizes)
        return lightgbm.Dataset(
            table[rows], grades[rows], group=sizes[queries], weight=weights.repeat(sizes)[rows], **options
        )

    options = {"objective": "lambdarank", "label_gain": _GAINS, "metric": "ndcg", "eval_at": [20], "seed": seed}
    options |= {
        "num_leaves": settings.leaves or int(np.clip(len(sizes) // _QUERIES_PER_LEAF, 4, 24)),
        "learning_rate": settings.learning_rate,
        "lambda_l2": 10.0,
    }
    options |= {"min_data_in_leaf": int(np.clip(len(gains) // 200, 5, 200)), "feature_fraction": 0.6, "max_bin": 63}
    options |= {"deterministic": True, "force_col_wise": True, "num_threads": torch.get_num_threads(), "verbosity": -1}
    training = dataset(~is_check)
    if not is_check.any():
        return lightgbm.train(options, training, settings.trees)
    stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(
        options, training, settings.trees, [dataset(is_check, reference=training)], callbacks=[stopping]
    )


def _bytes(profile: Profile, settings: TreesSettings) -> int:
    """Three copies of the examples' features, and the clicks as they stood in two periods."""
    return 3 * 4 * 64 * min(settings.queries, profile.clicks) * settings.short_list + 300 * (
        profile.clicks + profile.repeats
    )


def too_few_clicks(profile: Profile) -> str | None:
    """Why the default set leaves the ranker out, if it does."""
    return f"needs {FEWEST_CLICKS:,} training clicks" if profile.clicks + profile.repeats < FEWEST_CLICKS else None


TREES = Method("ranker-trees", TreesSettings, fit, needs=[TIMES], memory=_bytes, version=1)
