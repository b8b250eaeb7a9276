"""A sparse approximation of EASE, whose memory grows with the number of items, and not with its square.

Each item is a ridge regression on its nearest neighbours alone, as in fsSLIM (Ning and Karypis, ICDM 2011) but without
its constraints. With G = XᵀX, and N the neighbours of item i:

    B[N, i] = (G[N, N] + λI)⁻¹ · G[N, i]
    score_i = (X·B)_i / (p_i + 1)^a

If N holds all other items, this is exactly EASE. X, p, a and the search for the settings are those of `ease.py`, and
`backbones/neighbourhoods.py` finds the neighbours and solves the regressions, always on the CPU.

The scoring rule is `SparseItemToItem`, which stores B by rows. A click on a source item adds to the scores of its
targets, which are the items that it is a neighbour of.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from pipeline.config.profile import Profile
from pipeline.methods import ease
from pipeline.methods.method import CLICK_BYTES, DEEPEST, Method
from pipeline.scoring.model.ragged import Ragged
from pipeline.scoring.rules.linear import SparseItemToItem
from pipeline.training import Fit, FitContext, TrainingData

# Every validation scores the whole catalogue. So the ridge is chosen under this value of a, and only then is a chosen.
_TYPICAL_EXPONENT = 0.3
# A source keeps at most this many times `neighbours` targets.
_TARGETS_PER_NEIGHBOUR = 4
_NO_SOURCE = -1
_BYTES_PER_NEIGHBOUR = 128


class SparseEaseSettings(ease.EaseSettings):
    """The settings of the sparse forms of EASE.

    Attributes:
        neighbours: The size of N, the number of items that each item is regressed on.
    """

    neighbours: Annotated[int, Field(ge=1, le=2048)] = 128


def fit(data: TrainingData, settings: SparseEaseSettings, context: FitContext) -> Fit:
    """Regress each item on its neighbours, and keep the ridge, exponent and half-life that do best on validation."""
    with ease.share_matrices(data, settings, context, fit_bytes=_estimate_bytes(data.profile, settings)):
        return ease.choose_best(data, settings, context, partial(_make_options, data, settings, context))


def _make_options(
    data: TrainingData, settings: SparseEaseSettings, context: FitContext, ridges: Sequence[float], half_life: str
) -> Iterator[ease.Option]:
    """Yield an option for each exponent, all under the best of these ridges."""
    x = ease.click_matrix(data, half_life).cpu()
    neighbours, weights_by_ridge = _regress(x, settings.neighbours, ridges, context.label)

    first_exponent = _TYPICAL_EXPONENT if settings.rescale is None else settings.rescale
    scorers = (_make_scorer(data, neighbours, weights, first_exponent) for weights in weights_by_ridge)
    if len(ridges) == 1:
        ridge = ridges[0]
        scorer = next(scorers)
    else:
        ridge, best = context.best(zip(ridges, scorers, strict=True))
        assert isinstance(best, SparseItemToItem)
        scorer = best

    exponents = ease.EXPONENTS if settings.rescale is None else [settings.rescale]
    for exponent in exponents:
        rescaled = replace(scorer, scale=ease.popularity_scale(data.popularity, exponent))
        yield {"ridge": ridge, "rescale": exponent, "half_life": half_life}, rescaled


def _regress(x: Tensor, count: int, ridges: Sequence[float], label: str) -> tuple[Tensor, Tensor]:
    """Regress each item on its `count` neighbours, or take the results that the previous fit left in the cache.

    Returns:
        The neighbours, as (items, count) with −1 for none, and their weights, as (ridges, items, count).
    """
    # This imports numba, which is slow to load.
    from pipeline.methods.backbones.neighbourhoods import regress_on_neighbours, sparse_gram

    # The sparse G is computed at most once. It keeps twice `count` entries for each item, since a regression also needs
    # the entries between its neighbours.
    gram = cache(partial(sparse_gram, x, 2 * count, label))

    def find_neighbours() -> Tensor:
        return gram().neighbours[:, :count].contiguous()

    def find_weights() -> Tensor:
        return regress_on_neighbours(gram(), count, ridges, label)

    key = (ease.cache_key(x), count)
    neighbours = ease.MATRIX_CACHE.take_or_compute((key, "neighbours"), find_neighbours)
    weights = ease.MATRIX_CACHE.take_or_compute((key, tuple(ridges)), find_weights)
    return neighbours, weights


def _make_scorer(data: TrainingData, neighbours: Tensor, weights: Tensor, exponent: float) -> SparseItemToItem:
    # Which weights are kept must not depend on the exponent, since that is changed afterwards.
    typical_scale = ease.popularity_scale(data.popularity.cpu(), _TYPICAL_EXPONENT)
    targets, kept_weights = group_by_source(neighbours, weights, typical_scale)
    scale = ease.popularity_scale(data.popularity, exponent)
    return SparseItemToItem(targets, kept_weights, scale).to(data.device)


def group_by_source(neighbours: Tensor, weights: Tensor, scale: Tensor) -> tuple[Ragged, Tensor]:
    """Transpose the sparse B, from a list of sources for each target to a list of targets for each source.

    A popular item is a neighbour of most others, and says little about most of them. So a source keeps only its
    4 × `neighbours.shape[1]` largest weights, by |weight| × scale.

    Args:
        neighbours: A row for each target item, with its sources.
        weights: The weight of each of `neighbours`. Those of 0 are left out.
        scale: The factor on each target's score.

    Returns:
        Each source's targets, and the weight of each target in the same flat order.
    """
    items, width = neighbours.shape
    max_targets = _TARGETS_PER_NEIGHBOUR * width
    # An entry is an index into these flat arrays, so its target is `entry // width`.
    sources = neighbours.masked_fill(weights == 0, _NO_SOURCE).flatten()
    values = weights.flatten()
    # The first bin takes the entries without a source.
    target_counts = (sources + 1).bincount(minlength=items + 1)[1:]

    # Only the sources with too many targets need their entries sorted. `_NO_SOURCE` (−1) indexes the padded False.
    is_crowded = target_counts > max_targets
    entries = pad(is_crowded, (0, 1))[sources].nonzero()[:, 0]
    effects = values[entries].abs() * scale[entries // width]
    entries = entries[_order_by_source_and_effect(sources[entries], effects)]

    crowded_counts = target_counts * is_crowded
    source_starts = crowded_counts.cumsum(0) - crowded_counts
    rank_in_source = torch.arange(len(entries), device=neighbours.device) - source_starts[sources[entries]]
    sources[entries[rank_in_source >= max_targets]] = _NO_SOURCE

    offsets = pad(target_counts.clamp(max=max_targets).cumsum(0), (1, 0))
    # The entries without a source sort first.
    dropped = len(sources) - int(offsets[-1])
    kept = sources.argsort(stable=True)[dropped:]
    return Ragged(offsets, (kept // width).int()), values[kept]


def _order_by_source_and_effect(sources: Tensor, effects: Tensor) -> Tensor:
    """Return the indices that sort by source, and within a source by descending effect."""
    # Positive floats sort as their bit patterns do, so one sort of 64-bit integers orders by both keys.
    effect_bits = effects.view(torch.int32)
    return ((sources.long() << 32) - effect_bits).argsort(stable=True)


def _estimate_bytes(profile: Profile, settings: SparseEaseSettings) -> int:
    return _BYTES_PER_NEIGHBOUR * profile.items * settings.neighbours + CLICK_BYTES * profile.clicks


# What the declarations below have in common.
_sparse_ease_method = partial(
    Method,
    role="baseline",
    settings=SparseEaseSettings,
    fit=fit,
    needs=[ease.TIMES_FOR_A_HALF_LIFE],
    memory=_estimate_bytes,
    seeded=False,
    version=3,
)

METHODS = [
    _sparse_ease_method(
        name="ease-sparse",
        about="a linear model of which items go with the user's, for a large catalogue",
        preset={"rescale": 0.0},
        cost_rank=110,
    ),
    _sparse_ease_method(
        name="ease-sparse-rescaled",
        measured_bias="popularity",
        about="a linear model of which items go with the user's, with popular ones held back, for a large catalogue",
        cost_rank=120,
    ),
    _sparse_ease_method(
        name="ease-sparse-deep",
        about="a linear model of which items go with those that the user liked, for a large catalogue",
        preset=DEEPEST,
        cost_rank=140,
    ),
]
