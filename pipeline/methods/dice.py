"""DICE (Zheng et al., WWW 2021): a click comes from interest or from conformity, and each gets its own embedding.

A user who clicks the less popular of two items must have done so out of interest. With m = 1 for those triples:

    s       = s_int + s_con
    L_click = mean ℓ(s(u,i), s(u,j))
    L_int   = mean m·ℓ(s_int(u,i), s_int(u,j))
    L_con   = mean (1−m)·ℓ(s_con(u,i), s_con(u,j)) + m·ℓ(s_con(u,j), s_con(u,i))
    L       = L_click + α(L_int + L_con) + β(D(users) + D(items))

Negatives come from PNSM, which draws items clearly more or clearly less popular than the positive. Each epoch
shrinks its margin and α. `mf-pnsm` keeps the sampler and drops the rest.
"""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Generator, Tensor
from torch.nn.functional import softplus

from pipeline.config.profile import Profile
from pipeline.methods.backbones.embeddings import BackboneSettings, Embeddings, backbone_bytes
from pipeline.methods.method import GRADIENT_SPACE, LogRange, Method, Variant
from pipeline.scoring.linear import Dot
from pipeline.scoring.scorer import Scorer
from pipeline.training.batch import Batch, bpr
from pipeline.training.context import MAIN, Fit, FitContext
from pipeline.training.data import TrainingData
from pipeline.training.loop import train
from pipeline.training.model import PairModel
from pipeline.training.settings import Draws

Discrepancy = Literal["dcor", "l1", "l2"]
DISCREPANCY_ROWS = 128


class DiceSettings(BackboneSettings):
    """`dim` is shared between the two embeddings. `down` says what is less popular: under p/2, or under p − margin."""

    negatives: Draws = 4
    alpha: NonNegativeFloat = 0.1
    beta: NonNegativeFloat = 0.01
    discrepancy: Discrepancy = "dcor"
    margin: NonNegativeFloat | None = None
    pool: PositiveInt | None = None
    down: Literal["half", "margin"] = "margin"
    decay: Annotated[float, Field(gt=0, le=1)] = 0.9

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        # The paper has 40 for both, on 4,819 items with about 200 training clicks each.
        margin, pool = 40 * profile.clicks / profile.items / 200, 40 * profile.items // 4819
        defaults = super().defaults_for(profile) | {"margin": round(margin, 2), "pool": min(40, max(1, pool))}
        if self.backbone == "mf" and profile.large:
            # The usual rate takes twice the epochs for about 3% more recall.
            defaults["learning_rate"] = 7e-3
        return defaults


def discrepancy(kind: Discrepancy, x: Tensor, y: Tensor, distinct: Tensor) -> Tensor:
    """D over the rows marked `distinct`: their distance correlation, or minus their mean L1 or L2 distance."""
    count = distinct.sum()
    share = distinct / count
    if kind != "dcor":
        gaps = (x - y).abs().sum(1) if kind == "l1" else (x - y).square().sum(1).clamp(min=1e-12).sqrt()
        return -gaps @ share
    points = torch.stack([x, y])
    squares = points.square().sum(2)
    distances = (squares[:, :, None] + squares[:, None] - 2 * points @ points.mT).clamp(min=1e-12).sqrt()
    distances = distances * (1 - torch.eye(len(x), device=x.device))
    means = distances @ share
    centred = distances - means[:, :, None] - means[:, None] + (means @ share)[:, None, None]
    weighted = (centred * (share[:, None] * share).sqrt()).flatten(1)
    covariance = (weighted @ weighted.T).clamp(min=1e-18).sqrt()
    return covariance[0, 1] / (covariance[0, 0] * covariance[1, 1]).sqrt() * (count >= 3)


class Dice(PairModel[DiceSettings]):
    def __init__(self, data: TrainingData, settings: DiceSettings) -> None:
        super().__init__(data, settings)
        self.interest = Embeddings(data, settings, settings.dim // 2)
        self.conformity = Embeddings(data, settings, settings.dim // 2)
        self.under_half = self.unclicked.less_popular_than(data.user, (data.popularity[data.item] + 1) // 2)
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        shrink = self.settings.decay**epoch
        self.alpha, self.margin = self.settings.alpha * shrink, (self.settings.margin or 0.0) * shrink

    def draw_negatives(self, examples: Tensor, users: Tensor, generator: Generator) -> Tensor:
        # Counts are whole, so "over p + margin" is "not under p + ⌊margin⌋ + 1".
        p, margin = self.data.popularity[self.data.item[examples]], math.floor(self.margin)
        not_up = self.unclicked.less_popular_than(users, p + margin + 1)
        by_half = self.settings.down == "half"
        down = self.under_half[examples] if by_half else self.unclicked.less_popular_than(users, p - margin)
        return self.unclicked.by_margin(
            users, down, not_up, self.settings.pool or 1, self.settings.negatives, generator
        )

    def loss(self, batch: Batch) -> Tensor:
        interest, conformity = self.interest(batch), self.conformity(batch)
        s_int, s_con = batch.dot(interest.users, interest.items), batch.dot(conformity.users, conformity.items)
        loss = bpr(s_int + s_con).mean() + self.row_penalty * (interest.penalty + conformity.penalty)
        if self.alpha:
            p = self.data.popularity[batch.items]
            m = (p[:, 1:] > p[:, :1]).float()
            l_int = (m * bpr(s_int)).mean()
            l_con = softplus((1 - 2 * m) * (s_con[:, 1:] - s_con[:, :1])).mean()
            loss = loss + self.alpha * (l_int + l_con)
        if self.settings.beta:
            everyone = torch.arange(len(batch.users), device=batch.users.device)
            d_users = self._discrepancy(batch.users, everyone, interest.users, conformity.users)
            d_items = self._discrepancy(
                batch.items.flatten(), batch.columns.flatten(), interest.items, conformity.items
            )
            loss = loss + self.settings.beta * (d_users + d_items)
        return loss

    def _discrepancy(self, ids: Tensor, rows: Tensor, interest: Tensor, conformity: Tensor) -> Tensor:
        """D on an evenly spread sample of the batch, since dCor's cost is the square of the rows."""
        count = min(len(ids), DISCREPANCY_ROWS)
        sample = torch.arange(count, device=ids.device) * len(ids) // count
        ids, rows = ids[sample], rows[sample]
        distinct = ~(ids[:, None] == ids).tril(-1).any(1)
        x, y = interest.index_select(0, rows), conformity.index_select(0, rows)
        return discrepancy(self.settings.discrepancy, x, y, distinct)

    def freeze(self) -> dict[str, Scorer]:
        both = Dot.of_parts(interest=self.interest.whole(), conformity=self.conformity.whole())
        half = self.settings.dim // 2
        return {MAIN: both, "interest": Dot(both.users[:, :half], both.items[:, :half])}


def fit(data: TrainingData, settings: DiceSettings, context: FitContext) -> Fit:
    return train(Dice, data, settings, context)


METHODS = [
    Method(
        "dice",
        DiceSettings,
        fit,
        role="causal",
        bias="clicks that follow the crowd",
        controls=lambda settings: (settings.backbone, "mf-pnsm"),
        readings=[Variant("interest", "variant")],
        space={**GRADIENT_SPACE, "alpha": LogRange(0.01, 1), "beta": LogRange(1e-3, 0.1)},
        memory=backbone_bytes,
    ),
    Method("mf-pnsm", DiceSettings, fit, {"alpha": 0.0, "beta": 0.0}, space=GRADIENT_SPACE, memory=backbone_bytes),
]
