"""EASE (Steck, WWW 2019): each item as a ridge regression on all the others, in closed form.

    P = (XᵀX + λI)⁻¹      B = −P / diag(P) by column, with a zero diagonal      score = X·B

`ease-rescaled` divides column i by (p_i + 1)^a, which pushes popular items down and does nothing else.
"""

from collections.abc import Callable, Iterator

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from pipeline.methods.method import Method
from pipeline.scoring.linear import ItemToItem
from pipeline.scoring.scorer import Scorer
from pipeline.training.context import MAIN, Fit, FitContext
from pipeline.training.data import TrainingData
from pipeline.training.settings import MethodSettings
from pipeline.training.sparse import csr

RIDGES = (100.0, 10.0, 30.0, 300.0, 1000.0, 3000.0)
EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75)


class EaseSettings(MethodSettings):
    """`ridge` is λ and `rescale` is a. Each is chosen on validation when it is None."""

    ridge: PositiveFloat | None = None
    rescale: NonNegativeFloat | None = None


def fit(data: TrainingData, settings: EaseSettings, context: FitContext) -> Fit:
    inverse = _inverse_by_users(data) if 2 * data.users < data.items else _inverse_by_items(data)

    def options() -> Iterator[tuple[dict[str, float], Scorer]]:
        for ridge in RIDGES if settings.ridge is None else [settings.ridge]:
            p = inverse(ridge)
            b = p.div_(-p.diagonal().clone()).fill_diagonal_(0)
            for a in EXPONENTS if settings.rescale is None else [settings.rescale]:
                yield {"ridge": ridge, "rescale": a}, ItemToItem(data.clicked, b, (data.popularity + 1.0) ** -a)

    chosen, scorer = context.best(options())
    return Fit({MAIN: scorer}, chosen)


def _clicks(data: TrainingData) -> Tensor:
    ones = torch.ones_like(data.item, dtype=torch.float32)
    return csr(data.clicked.offsets, data.item, ones, data.items)


def _ridged(gram: Tensor, ridge: float) -> Tensor:
    ridged = gram.clone()
    ridged.diagonal().add_(ridge)
    return torch.linalg.cholesky(ridged)


def _inverse_by_items(data: TrainingData) -> Callable[[float], Tensor]:
    x = _clicks(data)
    gram = (x.t().to_sparse_csr() @ x).to_dense()
    # The inverse is symmetric and comes back by columns, so its transpose is the same matrix laid out by rows.
    return lambda ridge: torch.cholesky_inverse(_ridged(gram, ridge)).mT.contiguous()


def _inverse_by_users(data: TrainingData) -> Callable[[float], Tensor]:
    """Woodbury's identity gives λP = I − Xᵀ(XXᵀ + λI)⁻¹X from a far smaller inverse, and λ cancels in B."""
    x = _clicks(data).to_dense()
    gram = x @ x.T

    def inverse(ridge: float) -> Tensor:
        half = torch.linalg.solve_triangular(_ridged(gram, ridge), x, upper=False)
        scaled = -half.T @ half
        scaled.diagonal().add_(1)
        return scaled

    return inverse


METHODS = [
    Method(
        name,
        EaseSettings,
        fit,
        preset,
        role="baseline",
        seeded=False,
        # The Gram matrix, its factor and inverse, and the best and the latest weights.
        memory=lambda profile, _: 5 * 4 * profile.items**2,
    )
    for name, preset in (("ease", {"rescale": 0.0}), ("ease-rescaled", {}))
]
