"""Two towers, where the user's tower reads their history, so that there is no table of users.

    u     = normalise(Σ r^n·e_j), over the items j of the history
    v_i   = normalise(item i's id embedding + a projection of its features)
    train:  softmax over items of u·v_i / τ + log(1 + p_i)
    score = u·v_i / τ + b·log(1 + p_i)

e_j is a second embedding of item j, and τ is the temperature. r is a decay for recency, and n counts the moments at
which the user clicked after j. p_i users clicked item i. The offset log(1 + p_i) absorbs popularity in training, so b
goes from ranking by interest alone (0) to ranking by clicks as logged (1).

Each step splits a user's clicks at random into a history and targets. Training has r = 1, and r and b are chosen on
validation afterwards.

`backbones/softmax.py` has the item vectors and the softmax. The scoring rule is a `Dot`, whose users are a
`SumOfClicks` of the history that a query brings.
"""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Generator, Tensor
from torch.nn.functional import embedding_bag

from pipeline.config.errors import FitError
from pipeline.config.profile import Profile
from pipeline.methods.backbones.softmax import (
    WORTH_SAMPLING,
    LogSumExp,
    SoftmaxModel,
    with_popularity_weight,
)
from pipeline.methods.backbones.unit_length import to_unit_length
from pipeline.methods.method import CLICK_BYTES, FLOAT_BYTES, LogRange, Method, selected_features
from pipeline.scoring.model.scorer import Scorer
from pipeline.scoring.model.user_vectors import SumOfClicks
from pipeline.scoring.rules.linear import Dot
from pipeline.training import MAIN, Fit, FitContext, TrainingData, TrainingSettings, Width, lookup, table, train

# The values of b and of r that validation chooses from. Early stopping uses the first of each.
POPULARITY_WEIGHTS = (0.5, 0.0, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0)
RECENCIES = (1.0, 0.95, 0.85, 0.7, 0.5)

_MAX_DEFAULT_BATCH = 1024


class TwoTowerSettings(TrainingSettings):
    """The settings of `two-tower`. Its `batch_size` counts users.

    Attributes:
        dim: The width of u and v.
        negatives: In a catalogue of over four times this many items, the softmax is over this many drawn ones.
        temperature: τ. It follows the size of the log when it is None.
        history_share: The chance that a step puts a click in the history, and not among the targets.
        popularity_weight: b. It is chosen on validation when it is None.
        recency: r. It is chosen on validation when it is None.
        features: The item features to read, or None for all of them.
    """

    dim: Width = 256
    negatives: PositiveInt = 2048
    temperature: PositiveFloat | None = None
    history_share: Annotated[float, Field(gt=0, lt=1)] = 0.6
    popularity_weight: NonNegativeFloat | None = None
    recency: Annotated[float, Field(gt=0, le=1)] | None = None
    features: tuple[str, ...] | None = None

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        return super().defaults_for(profile) | {
            "batch_size": min(_MAX_DEFAULT_BATCH, max(16, profile.users // 8)),
            "learning_rate": 5e-3,
            "row_penalty": 0.0,
            # A sharper softmax overfits a small log.
            "temperature": 0.1 if profile.large else 0.2,
        }


class TowerBatch(NamedTuple):
    """The clicks of a batch's users, concatenated.

    Attributes:
        items: The item of each click.
        starts: Where each user's clicks start.
        rows: The user of each click, numbered within the batch.
        in_history: Whether each click is part of the history. The others are the targets.
        sampled: The items of a sampled softmax, or None for one over the whole catalogue.
    """

    items: Tensor
    starts: Tensor
    rows: Tensor
    in_history: Tensor
    sampled: Tensor | None


class TwoTower(SoftmaxModel[TwoTowerSettings, TowerBatch]):
    """The two towers. An example is a user with at least two clicks.

    Attributes:
        e: What each item adds to the vector of a user who has it in their history.
        own: Each item's id embedding, to which its projected features are added to make v.
        project: The projection of the features.
    """

    def __init__(self, data: TrainingData, settings: TwoTowerSettings) -> None:
        feature_names = selected_features(data.profile, settings)
        super().__init__(data, settings, feature_names)
        assert settings.temperature is not None
        self.temperature = settings.temperature

        self.click_counts = data.clicked.sizes
        self.examples = (self.click_counts > 1).nonzero()[:, 0]
        if not len(self.examples):
            raise FitError("no user has two training clicks, so there is no history to learn from")

        self.e = table(data.items, settings.dim)
        self.own = table(data.items, settings.dim)
        self.project = table(self.features.shape[1], settings.dim).requires_grad_(bool(feature_names))

    def batch(self, examples: Tensor, generator: Generator, clicks: int | None = None) -> TowerBatch:
        counts = self.click_counts[examples]
        starts = counts.cumsum(0) - counts
        rows = torch.repeat_interleave(counts, output_size=clicks)
        places = torch.arange(len(rows), device=rows.device) - starts[rows]
        first_pairs = self.data.clicked.offsets[examples]
        items = self.data.item[first_pairs[rows] + places]

        # Each user needs a history and a target. So one random click is always history, and the next always a target.
        shifts = (self._uniform(len(counts), generator) * counts).long()
        rotated_places = (places + shifts[rows]) % counts[rows]
        is_drawn_for_history = self._uniform(len(rows), generator) < self.settings.history_share
        in_history = (rotated_places == 0) | ((rotated_places > 1) & is_drawn_for_history)

        return TowerBatch(
            items=items, starts=starts, rows=rows, in_history=in_history, sampled=self.sample_items(generator)
        )

    def _uniform(self, count: int, generator: Generator) -> Tensor:
        return torch.rand(count, generator=generator, device=self.data.device, dtype=torch.float64)

    def loss(self, batch: TowerBatch) -> Tensor:
        is_target = (~batch.in_history).float()
        if batch.sampled is None:
            return self._loss_over_catalogue(batch, is_target)
        return self._loss_over_sample(batch, is_target, batch.sampled)

    def _loss_over_catalogue(self, batch: TowerBatch, is_target: Tensor) -> Tensor:
        # A sparse gradient pays only if the batch has fewer clicks than the table has rows.
        u = self._user_vectors(batch, is_target, self.e, batch.items, sparse=len(batch.items) < len(self.e))
        id_vectors = self.id_vectors(self.own)
        v = self.item_vectors(id_vectors, self.project)

        # The history is never listed, so it need not score below the targets. The log of 0 leaves it out of the sum.
        clicked_cells = (batch.rows, batch.items)
        log_sums = LogSumExp.apply(u, v, self.catalogue_offsets(), clicked_cells, is_target.log())

        loss = self._cross_entropy(batch, is_target, log_sums, u, v, batch.items)
        if not self.row_penalty:
            return loss
        return loss + self.row_penalty * id_vectors.square().sum(1).mean() / 2

    def _loss_over_sample(self, batch: TowerBatch, is_target: Tensor, sampled: Tensor) -> Tensor:
        """Return the loss under a sampled softmax, looking up only the batch's items and the sample.

        The history is not masked out here, since a sample seldom holds any of it.
        """
        clicked_items, places_in_clicked = _drop_repeats(batch.items)
        u = self._user_vectors(batch, is_target, lookup(self.e, clicked_items), places_in_clicked, sparse=False)

        items, places = _drop_repeats(torch.cat([batch.items, sampled]))
        click_places, sample_places = places.split([len(batch.items), len(sampled)])
        id_vectors = self.id_vectors(self.own, items)
        v = self.item_vectors(id_vectors, self.project, items)

        log_sums = (u @ v.index_select(0, sample_places).T).logsumexp(1)
        log_sums = log_sums + self.log_sample_scale(len(sampled))

        loss = self._cross_entropy(batch, is_target, log_sums, u, v, click_places)
        if not self.row_penalty:
            return loss
        return loss + self.row_penalty * id_vectors.square().sum(1)[places].mean() / 2

    def _user_vectors(self, batch: TowerBatch, is_target: Tensor, e: Tensor, places: Tensor, *, sparse: bool) -> Tensor:
        """Return u / τ for each user. `e` holds some rows of the table e, and `places` gives each click's row in it."""
        sums = embedding_bag(places, e, batch.starts, mode="sum", per_sample_weights=1 - is_target, sparse=sparse)
        return to_unit_length(sums) / self.temperature

    def _cross_entropy(
        self, batch: TowerBatch, is_target: Tensor, log_sums: Tensor, u: Tensor, v: Tensor, places: Tensor
    ) -> Tensor:
        """Return the cross-entropy: the mean over the targets of log(the softmax's denominator) − the target's logit.

        Args:
            batch: The batch.
            is_target: 1.0 for each click that is a target, and 0.0 for the history.
            log_sums: The log of the softmax's denominator, for each user.
            u: u / τ, for each user.
            v: Item vectors, which include those of the batch's clicks.
            places: The row of v for each click.
        """
        # A user's targets share u, so their vectors are added up before the product.
        target_sums = embedding_bag(places, v, batch.starts, mode="sum", per_sample_weights=is_target)
        log_sums_less_offsets = log_sums[batch.rows] - self.log_popularity[batch.items]
        total = log_sums_less_offsets @ is_target - (u * target_sums).sum()
        return total / is_target.sum()

    def freeze(self) -> dict[str, Scorer]:
        b = POPULARITY_WEIGHTS[0] if self.settings.popularity_weight is None else self.settings.popularity_weight
        interest = self.item_vectors(self.id_vectors(self.own), self.project) / self.temperature
        items = torch.cat([interest, b * self.log_popularity[:, None]], dim=1)
        users = SumOfClicks(self.id_vectors(self.e), normalised=True, ones=1)
        parts = (("interest", self.settings.dim), ("popularity", 1))
        return {MAIN: Dot(users, items, parts)}


def _drop_repeats(items: Tensor) -> tuple[Tensor, Tensor]:
    """Return the items to look up, and the index of each given item among them.

    On a GPU the repeats stay, since finding them would wait for the device.
    """
    if items.is_cpu:
        return items.unique(return_inverse=True)
    return items, torch.arange(len(items), device=items.device)


def fit(data: TrainingData, settings: TwoTowerSettings, context: FitContext) -> Fit:
    """Train the towers, and then choose r and b on validation, which takes no further training."""
    trained = train(TwoTower, data, settings, context)
    scorer = trained.readings[MAIN]

    def make_scorer(recency: float, popularity_weight: float) -> Dot:
        assert isinstance(scorer, Dot)
        assert isinstance(scorer.users, SumOfClicks)
        users = replace(scorer.users, decay=recency)
        return with_popularity_weight(replace(scorer, users=users), data, popularity_weight)

    options = {
        "recency": RECENCIES if data.profile.ordered else [1.0],
        "popularity_weight": POPULARITY_WEIGHTS,
    }
    chosen, best = context.sweep(options, settings, make_scorer)
    return replace(trained, readings={MAIN: best}, chosen=trained.chosen | chosen)


def short_lived_items_reason(profile: Profile) -> str | None:
    """Return why the default set leaves a neural method out of a news feed on a CPU, or None.

    Without features it learns only about individual items, and in such a log those are stale before it is served.
    """
    if not profile.has_short_lived_items or profile.features:
        return None
    return (
        "would take minutes on a CPU to learn items that are no longer clicked. Name it in --methods to run it anyway"
    )


def _estimate_bytes(profile: Profile, settings: TwoTowerSettings) -> int:
    # Two tables, each with Adam's moments, its gradients and its copies.
    table_floats = 2 * 8 * profile.items * settings.dim
    softmax_width = min(profile.items, WORTH_SAMPLING * settings.negatives)
    logit_floats = 4 * _MAX_DEFAULT_BATCH * softmax_width
    return FLOAT_BYTES * (table_floats + logit_floats) + CLICK_BYTES * profile.clicks


METHODS = [
    Method(
        name="two-tower",
        about="a neural model of the user's history and the items' features",
        role="baseline",
        settings=TwoTowerSettings,
        fit=fit,
        features=selected_features,
        space={"learning_rate": LogRange(1e-3, 2e-2), "temperature": LogRange(0.05, 0.5)},
        memory=_estimate_bytes,
        too_slow=short_lived_items_reason,
        version=3,
        cost_rank=230,
    ),
]
