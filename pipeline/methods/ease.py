"""EASE (Steck, WWW 2019): each item as a ridge regression on all the others, in closed form.

X has a row for each user and a column for each item, with a 1 for each click.

    P     = (XᵀX + λI)⁻¹
    B_ij  = −P_ij / P_jj, and B_ii = 0
    score = X·B

`ease-rescaled` divides column i of B by (p_i + 1)^a, where p_i users clicked item i. That pushes popular items down and
does nothing else. With a half-life, a click in the X of the first formula counts 2^(−age / half-life).

The scoring rule is `ItemToItem`, which adds up the rows of B for the items in a query's history.
"""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from pipeline.config.durations import Duration, to_microseconds
from pipeline.config.profile import Profile
from pipeline.config.progress import with_progress
from pipeline.methods.backbones.matrix_cache import MatrixCache
from pipeline.methods.method import DEEPEST, FLOAT_BYTES, Method, Need, Substitute
from pipeline.methods.trending import HALF_LIVES
from pipeline.scoring.model.scorer import Scorer
from pipeline.scoring.rules.linear import ItemToItem
from pipeline.training import MAIN, Fit, FitContext, MethodSettings, TrainingData
from pipeline.training.sparse import csr

# The values of λ and of a that validation chooses from. The first wins a tie.
RIDGES = (100.0, 10.0, 30.0, 300.0, 1000.0, 3000.0)
EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75)

# The size of the blocks in which XᵀX is computed.
CELLS_AT_ONCE_ON_A_CPU = 10**7
CELLS_AT_ONCE_ON_A_GPU = 10**8

# `ease` leaves its matrices here for `ease-rescaled`, which needs the same ones. The sparse forms do likewise.
MATRIX_CACHE = MatrixCache()
_CACHE_SHARE_OF_MEMORY = 1 / 8

# Smaller weights of clicks would fill the matrices with denormal numbers, which are slow.
_MIN_CLICK_WEIGHT = 1e-4
# A fit's time grows with the cube of the items, so above this many the default set takes the sparse form.
_MAX_ITEMS_BY_DEFAULT = 20_000

# One candidate for validation: the values of the settings, and the scorer that they give.
Option = tuple[dict[str, Any], Scorer]
# Called as `make_options(ridges, half_life)`, it yields the options for those values of λ under that half-life.
MakeOptions = Callable[[Sequence[float], str], Iterator[Option]]


class EaseSettings(MethodSettings):
    """The settings of the forms of EASE.

    Attributes:
        ridge: λ. It is chosen on validation when it is None.
        rescale: a, the power of popularity that scores are divided by. It is chosen on validation when it is None.
        half_life: The age at which a training click counts half, such as "30d". Under "none", clicks never fade.
            "auto" chooses it on validation if the log is held out by time, and is "none" otherwise.
    """

    ridge: PositiveFloat | None = None
    rescale: NonNegativeFloat | None = None
    half_life: Literal["auto", "none"] | Duration = "auto"

    @property
    def given_half_life(self) -> str:
        """The half-life if it is given as a duration, and else "none"."""
        if self.half_life in ("auto", ""):
            return "none"
        return self.half_life


def fit(data: TrainingData, settings: EaseSettings, context: FitContext) -> Fit:
    """Solve for B under each ridge, and keep the ridge, exponent and half-life that do best on validation."""
    with share_matrices(data, settings, context, fit_bytes=_estimate_bytes(data.profile, settings)):
        return choose_best(data, settings, context, partial(_make_options, data, settings, context))


def _make_options(
    data: TrainingData, settings: EaseSettings, context: FitContext, ridges: Sequence[float], half_life: str
) -> Iterator[Option]:
    solver = _DenseSolver(click_matrix(data, half_life))
    exponents = EXPONENTS if settings.rescale is None else [settings.rescale]
    for ridge in with_progress(ridges, f"{context.label}, ridge"):
        b = solver.weights(ridge)
        for exponent in exponents:
            scorer = ItemToItem(None, b, popularity_scale(data.popularity, exponent))
            yield {"ridge": ridge, "rescale": exponent, "half_life": half_life}, scorer


class _DenseSolver:
    """Computes B from one X, under any ridge. The Gram matrix is made once, and not at all if every B is cached."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._key = cache_key(x)

    def weights(self, ridge: float) -> Tensor:
        """Return B, which has a row and a column for each item."""
        return MATRIX_CACHE.take_or_compute((self._key, ridge), lambda: self._solve(ridge))

    def _solve(self, ridge: float) -> Tensor:
        users, items = self._x.shape
        p = self._invert_by_users(ridge) if 2 * users < items else self._invert_by_items(ridge)
        # B takes P's memory, so the diagonal is copied before it is overwritten.
        diagonal = p.diagonal().clone()
        return p.div_(-diagonal).fill_diagonal_(0)

    def _invert_by_items(self, ridge: float) -> Tensor:
        """Return P, by inverting the (items, items) matrix XᵀX + λI."""
        p = torch.cholesky_inverse(_cholesky_factor(self._item_gram, ridge))
        # P is symmetric and comes back column-major, so its transpose is the same matrix in row-major order.
        return p.mT.contiguous()

    def _invert_by_users(self, ridge: float) -> Tensor:
        """Return λP, which serves as well as P, since λ cancels in B.

        Woodbury's identity gives λP = I − Xᵀ(XXᵀ + λI)⁻¹X. With few users, that inverse is far smaller.
        """
        half = torch.linalg.solve_triangular(_cholesky_factor(self._user_gram, ridge), self._dense_x, upper=False)
        scaled_p = -half.T @ half
        scaled_p.diagonal().add_(1)
        return scaled_p

    @cached_property
    def _item_gram(self) -> Tensor:
        return MATRIX_CACHE.take_or_compute(self._key, lambda: gram_matrix(self._x))

    @cached_property
    def _user_gram(self) -> Tensor:
        return self._dense_x @ self._dense_x.T

    @cached_property
    def _dense_x(self) -> Tensor:
        return self._x.to_dense()


def _cholesky_factor(gram: Tensor, ridge: float) -> Tensor:
    """Return the lower triangular L for which LLᵀ = gram + λI."""
    ridged = gram.clone()
    ridged.diagonal().add_(ridge)
    return torch.linalg.cholesky(ridged)


def gram_matrix(x: Tensor) -> Tensor:
    """Return XᵀX as a dense matrix, from an X in compressed rows. It is computed a block of rows at a time."""
    items = x.shape[1]
    # A product of coordinate lists needs no MKL, as one of compressed rows does.
    by_user = x.to_sparse_coo()
    by_item = by_user.t().coalesce()
    gram = x.values().new_empty(items, items)

    rows_at_once = CELLS_AT_ONCE_ON_A_CPU // items if x.is_cpu else CELLS_AT_ONCE_ON_A_GPU // max(x.shape)
    rows_at_once = max(1, rows_at_once)
    for start in range(0, items, rows_at_once):
        end = min(start + rows_at_once, items)
        block = by_item.narrow_copy(0, start, end - start)
        if x.is_cpu:
            gram[start:end] = torch.sparse.mm(block, by_user).to_dense()
        else:
            # On a GPU, a product of two sparse matrices takes memory for every pair of one user's clicks before it
            # adds them up. With a dense block, the memory does not depend on the clicks.
            gram[start:end] = torch.sparse.mm(by_item, block.t().to_dense()).T
    return gram


def click_matrix(data: TrainingData, half_life: str) -> Tensor:
    """Return X in compressed rows, with each click weighed by its age unless the half-life is "none".

    The weights have a mean square of 1, so that a ridge means the same under any half-life.
    """
    if half_life == "none":
        weights = torch.ones_like(data.item, dtype=torch.float32)
    else:
        assert data.time is not None
        weights = ((data.time - data.time.max()) / to_microseconds(half_life)).exp2()
        is_negligible = weights < _MIN_CLICK_WEIGHT
        root_mean_square = weights.square().mean().sqrt()
        weights = (weights / root_mean_square).masked_fill(is_negligible, 0)
    return csr(data.clicked.offsets, data.item, weights, data.items)


def popularity_scale(popularity: Tensor, exponent: float) -> Tensor:
    """Return (p_i + 1)^−a, the factor on each item's score."""
    return (popularity + 1.0) ** -exponent


def choose_best(data: TrainingData, settings: EaseSettings, context: FitContext, make_options: MakeOptions) -> Fit:
    """Return the fit of the option that does best on validation. The dense and the sparse forms share this search.

    The ridge is chosen first. Each half-life then costs another inverse, so they are tried from the longest down, and
    the search stops at the first that does not help.
    """
    ridges = RIDGES if settings.ridge is None else [settings.ridge]
    chosen, scorer = context.best(make_options(ridges, settings.given_half_life))

    for half_life in _half_lives_to_try(data, settings, context):
        challengers = make_options([chosen["ridge"]], half_life)
        chosen, scorer = context.best(itertools.chain([(chosen, scorer)], challengers))
        if chosen["half_life"] != half_life:
            break
    return Fit({MAIN: scorer}, chosen)


def _half_lives_to_try(data: TrainingData, settings: EaseSettings, context: FitContext) -> list[str]:
    """Return the half-lives under half of the log's span, longest first. It is empty if validation is not to choose."""
    if settings.half_life != "auto" or data.time is None:
        return []
    if context.validator is None or not context.by_time:
        return []
    span = int(data.time.max() - data.time.min())
    return [half_life for half_life in HALF_LIVES if to_microseconds(half_life) < span / 2]


def share_matrices(
    data: TrainingData, settings: EaseSettings, context: FitContext, fit_bytes: int
) -> AbstractContextManager[None]:
    """Return a context manager in which a fit either fills `MATRIX_CACHE` for the rescaled form, or empties it.

    Only a fit with `rescale` = 0 fills the cache. A refit does not, since no fit follows it. Nor does a fit on a GPU,
    which inverts quickly, and whose memory is not estimated.

    Args:
        data: The fit's data.
        settings: The fit's settings.
        context: The fit's context.
        fit_bytes: The memory that the fit itself takes, which the cache must leave free.
    """
    is_refit = context.validator is None
    if settings.rescale != 0 or is_refit or data.device.type != "cpu":
        return MATRIX_CACHE.draining()
    return MATRIX_CACHE.filling(_spare_bytes(fit_bytes))


def _spare_bytes(fit_bytes: int) -> int:
    """Return how many bytes the cache may take. That is 0 without psutil, which a bare GPU host may lack."""
    if not find_spec("psutil"):
        return 0
    from pipeline.storage.limits import memory_limit

    limit = memory_limit()
    spare = min(int(limit * _CACHE_SHARE_OF_MEMORY), limit - 2 * fit_bytes)
    return max(0, spare)


def cache_key(x: Tensor) -> Hashable:
    """Return a key that is equal for equal matrices in compressed rows, if they are on one device."""
    digest = hashlib.sha256()
    for array in (x.crow_indices(), x.col_indices(), x.values()):
        digest.update(array.cpu().contiguous().numpy().data)
    return x.device, x.shape, digest.digest()


def _has_times_if_clicks_fade(profile: Profile, settings: EaseSettings) -> bool:
    return profile.timed or settings.given_half_life == "none"


def _estimate_bytes(profile: Profile, _settings: EaseSettings) -> int:
    # The Gram matrix, its factor and its inverse, and the best and the latest B.
    matrices = 5
    return matrices * profile.items**2 * FLOAT_BYTES


TIMES_FOR_A_HALF_LIFE = Need("`time` under [log] for its `half_life`", _has_times_if_clicks_fade)

# What the declarations below have in common.
_ease_method = partial(
    Method,
    role="baseline",
    settings=EaseSettings,
    fit=fit,
    needs=[TIMES_FOR_A_HALF_LIFE],
    memory=_estimate_bytes,
    seeded=False,
)

METHODS = [
    _ease_method(
        name="ease",
        about="a linear model of which items go with the user's",
        preset={"rescale": 0.0},
        substitute=Substitute("ease-sparse", above_items=_MAX_ITEMS_BY_DEFAULT),
        cost_rank=90,
    ),
    _ease_method(
        name="ease-rescaled",
        measured_bias="popularity",
        about="a linear model of which items go with the user's, with popular ones held back",
        substitute=Substitute("ease-sparse-rescaled", above_items=_MAX_ITEMS_BY_DEFAULT),
        cost_rank=100,
    ),
    _ease_method(
        name="ease-deep",
        about="a linear model of which items go with those that the user liked",
        preset=DEEPEST,
        substitute=Substitute("ease-sparse-deep", above_items=_MAX_ITEMS_BY_DEFAULT),
        cost_rank=130,
    ),
]
