"""The biases that draw clicks beyond taste: popularity, the image, and bait.

A `funnel` is fitted to half of the training pairs. That half gives each item a score, such as the lure that its image
predicts. In the other half, the third of the items that score highest are compared with the third that score lowest,
each by its clicks over those that taste alone would give.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.biases.bias import Bias, Figure, Floats, Status, ratio, unknown
from pipeline.config.wording import per_cent
from pipeline.methods.backbones.components import principal_components
from pipeline.methods.declarations.funnel import A_SECOND_STEP, FunnelSettings
from pipeline.methods.declarations.visual import ImageSettings, image_feature
from pipeline.methods.funnel import FunnelModel, trial_fit
from pipeline.training import FitContext, TrainingData

# Ratios of click rates: one that matters, and one that is still small.
_MATTERS, _SMALL = 1.25, 1.5
# Those for popularity, which also takes in any merit or lure that quality and the features miss.
_OF_POPULARITY = 1.5, 2.0
# The same for the rate at which clicks go deep, which bait lowers.
_LESS_DEEP = 0.9
_SETTINGS = FunnelSettings(ridge=2.0)
_COMPONENTS, _ROWS_AT_ONCE = 24, 2**20


@dataclass(frozen=True)
class _Items:
    """A value for each item: what the first half says of it, and the second half's counts beside taste's."""

    popularity: Floats
    lure: Floats
    quality: Floats
    weights: Floats
    clicks: tuple[Floats, Floats]
    deep: tuple[Floats, Floats]

    def contrast(self, score: Floats, counts: tuple[Floats, Floats]) -> Figure | None:
        shown = np.flatnonzero((self.clicks[1] > 0) & (self.weights > 0))
        lowest, _, highest = np.array_split(shown[score[shown].argsort(kind="stable")], 3)
        return ratio((counts[0][highest], counts[0][lowest]), (counts[1][highest], counts[1][lowest]))

    def predicted(self, values: Floats, columns: Floats) -> Floats:
        """By a ridge regression on the other items, so that an item's own value plays no part."""
        x, y = columns - np.average(columns, 0, self.weights), values - np.average(values, 0, self.weights)
        solved = np.linalg.solve(x.T @ (x * self.weights[:, None]) + np.eye(x.shape[1]), x.T).T
        fitted, leverage = solved @ (x.T @ (y * self.weights)), (x * solved).sum(1) * self.weights
        return (fitted - leverage * y) / (1 - leverage)


def lures(data: TrainingData, seed: int) -> list[Bias]:
    """`popularity`, `visual` and `clickbait`."""
    top = data.popularity.sort(descending=True).values[: -(-data.items // 10)].sum() / len(data.item)
    concentration = f"The most clicked tenth of the items take {per_cent(float(top))} of the clicks."
    needs = ["the rows that were shown and not clicked"] * (not data.profile.non_clicks)
    needs += [A_SECOND_STEP.what] * (not A_SECOND_STEP.met(data.profile, None))
    if needs:
        why = f"{concentration} That may only mean that they are good, or are shown more."
        return [
            unknown(bias, ", as well as ".join(needs), why * (bias == "popularity"))
            for bias in ("popularity", "visual", "clickbait")
        ]
    items = _halves(trial_fit(data, _SETTINGS.but(features=tuple(data.features)), FitContext(seed, label="biases"), 2))
    return [_popularity(data, items, concentration), _visual(data, items), _clickbait(data, items)]


@torch.no_grad()
def _halves(model: FunnelModel) -> _Items:
    data, (vectors, quality) = model.data, model.item_terms()

    def by_item(rows: Tensor, values: Tensor) -> Floats:
        return model.item[rows].bincount(values.double(), data.items).cpu().numpy()

    sums = np.zeros((4, data.items))
    for rows in model.held_back.split(_ROWS_AT_ONCE):
        user, is_click = model.user[rows], rows < len(data.user)
        taste = (model.p[user] * vectors[model.item[rows]]).sum(1)
        position = 0 if model.position is None else model.a[model.position[rows], 0]
        click = (taste + model.b_u[user, 0] + model.c[1] + position).sigmoid()
        deep = (taste + model.d_u[user, 0] + model.c[0]).sigmoid() * is_click
        sums += [by_item(rows, values) for values in (is_click, click, model.deep[rows], deep)]
    clicks, impressions = (by_item(model.examples, model.examples < end) for end in (len(data.user), len(model.user)))
    lure, merit = (each[:, 0].double().cpu().numpy() for each in (model.b_i, quality))
    # An item with few impressions has a lure of about 0, whatever its true one.
    return _Items(
        np.log1p(clicks), lure, merit, impressions / (impressions + 20), (sums[0], sums[1]), (sums[2], sums[3])
    )


def _columns(data: TrainingData, names: list[str]) -> Floats:
    return principal_components(data, names, _COMPONENTS).double().cpu().numpy()


def _popularity(data: TrainingData, items: _Items, concentration: str) -> Bias:
    explaining = np.column_stack([items.quality, *(_columns(data, [name]) for name in data.features)])
    got, due = items.clicks
    explained = np.exp(items.predicted(np.log((got + 0.5) / (due + 0.5)), explaining))
    clicks = items.contrast(items.popularity - items.predicted(items.popularity, explaining), (got, due * explained))
    if clicks is None:
        return unknown("popularity", "more items and more rows", concentration)
    beyond = "Among items of like taste, quality and features, the more popular are clicked"
    return clicks.of(
        "popularity", clicks.status(*_OF_POPULARITY), f"{concentration} {beyond} {clicks.times()} when shown."
    )


def _visual(data: TrainingData, items: _Items) -> Bias:
    names = [name for name in image_feature(data.profile, ImageSettings()) if name in data.features]
    if not names:
        return unknown("visual", "an image feature, and a method that reads it")
    appeal = items.predicted(items.lure, _columns(data, names))
    clicks, deep = items.contrast(appeal, items.clicks), items.contrast(appeal, items.deep)
    if clicks is None or deep is None:
        return unknown("visual", "more items and more rows")
    # An image that foretells a good item as well as it draws clicks is no bias.
    status = "absent" if deep.value**2 >= clicks.value > _MATTERS else clicks.status(_MATTERS, _SMALL)
    said = f"Items with the most appealing '{names[0]}' are clicked {clicks.times()} as those with the least"
    return clicks.of("visual", status, f"{said}, and once clicked are {_deep_word(data)} {deep.times()}.")


def _clickbait(data: TrainingData, items: _Items) -> Bias:
    """Without exposure features, an item's own lure stands for theirs."""
    names = [name for name in data.profile.named(role="exposure") if name in data.features]
    columns = [_columns(data, [name]) for name in names]
    lure = items.predicted(items.lure, np.column_stack(columns)) if names else items.lure
    clicks, deep = items.contrast(lure, items.clicks), items.contrast(lure, items.deep)
    if clicks is None or deep is None:
        return unknown("clickbait", "more items and more rows")
    status: Status = "absent" if deep.low > _LESS_DEEP**2 or clicks.high < _MATTERS else "unknown"
    if deep.high < _LESS_DEEP and clicks.low > 1:
        status = "present"
    said = f"Items with the most lure are clicked {clicks.times()} as those with the least"
    return deep.of("clickbait", status, f"{said}, and once clicked are {_deep_word(data)} {deep.times()}.")


def _deep_word(data: TrainingData) -> str:
    return "liked" if data.profile.deepest == "like" else "engaged with"
