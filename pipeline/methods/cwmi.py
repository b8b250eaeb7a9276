"""CWMI (ICMR 2024): a user has several interests, and not all of them are still alive.

Items are clustered by their frozen feature vectors, which splits a user's history into groups. Each group is an
interest. It is weighed by its effect on the ranks of the candidates, and by the ages of its items.

The causal graph
----------------
    history ─────► interests μ ─────────────────► click
                        │                           ▲
                        ▼                           │
    ages, the slate ─► weights ω ───────────────────┘

Training
--------
n_j is the projection of item j's frozen vector, and μ_k is the mean of self-attention over the n_j of group k. The
reference interest is a vector of ones. r_kj and r*_j are the ranks of s_kj and s*_j in the slate, from 0 (best) to 1.
An item's age runs from its publication, or from the click if that is unknown, to the user's latest click. In a log
without times, it is the number of clicks since. ε is a tiny constant.

    s_kj  = μ_k·n_j        s*_j = 1·n_j
    e_kj  = (r_kj − r*_j)·s*_j + ε           or r*_j − r_kj, under `effect = "rank"`
    ω_k^C = MLP(mean_j exp(−r_kj)·e_kj)      how far μ_k moves the candidates' ranks from the reference's
    ω_k^T = the output of a GRU that starts at μ_k and reads log(1 + age) of the group's items, oldest first
    ω_k   = σ(ω_k^C + ω_k^T)
    y_j   = max over non-empty groups of ω_k·s_kj

A slate is scored from the clicks that came before it. Each of its clicks i is trained by softmax against a hard
negative h, which is the slate's unclicked item most similar to i, and against some random items j. β is an item's bias.

    L = log(1 + exp(y_h + β_h − y_i − β_i) + Σ_j exp(y_j − y_i))

Scoring
-------
    cwmi              y_j + β_j, with the ranks taken among the candidates that are scored together
    multi-interest    the same, with ω = 1
    mean-history      the same, with ω = 1 and one interest, which is the plain mean of the history's n_j

`Interests`, in `pipeline/scoring/rules/cwmi.py`, computes all three. Training calls that file's formulas too.

Where we depart from the paper
------------------------------
There is no public code, and we reconstructed the method from summaries.

- The summaries were unclear about e_kj, so it has two forms. The first is negative where μ_k lifts a candidate that
  the reference scores above 0, and the second is positive there. The MLP learns either sign.
- ω^C takes a mean over the slate, where the paper sums.
- β is ours, and so is the setting `ids`.
- Training splits a wide slate into narrower ones.
- In a log without slates, a run of a user's consecutive clicks and some sampled unclicked items stand in for a slate.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Generator, Tensor, nn
from torch.nn.functional import embedding, normalize, pad

from pipeline.config.errors import FitError
from pipeline.config.method_settings import Draws, TrainingSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.backbones.clusters import assign_clusters
from pipeline.methods.method import LogRange, Method, Need, Space
from pipeline.scoring.model.ragged import PADDING
from pipeline.scoring.model.scorer import Scorer
from pipeline.scoring.names import Effect
from pipeline.scoring.rules.cwmi import InterestEncoder, Interests, RecentClicks, counterfactual_weight, weigh_interests
from pipeline.scoring.rules.popularity import ClickRate
from pipeline.training import MAIN, Fit, FitContext, Model, TrainingData, lookup, table, train
from pipeline.training.histories import TrainingHistories
from pipeline.training.sampling import NegativeSampler

# In a log without slates, this many unclicked items are drawn to stand for the rest of each slate.
_SAMPLED_CANDIDATES = 24
_MLP_WIDTH = 16
# The click rate from which β starts is smoothed by this many impressions at the mean rate.
_PRIOR_IMPRESSIONS = 10
_BELOW_ANY_COSINE = -2
_BYTES_PER_CLICK = 1000
_BYTES_PER_NON_CLICK = 150


class CwmiSettings(TrainingSettings):
    """CWMI's settings. Its `batch_size` counts slates, and `row_penalty` weighs the L2 penalty on n's projection.

    Attributes:
        negatives: The number of random items j for each slate.
        features: The features that are joined into the frozen vector. If there are none, it takes the text features,
            or else the tags, or else the vectors.
        interests: The number of clusters, and so the most interests k that a user can hold.
        history: How many of a user's last distinct clicked items are read.
        heads: The number of attention heads, which must divide `dim`.
        attention: If it is false, μ_k is the plain mean of its group's n_j.
        counterfactual_weight: Whether ω has the term ω^C.
        time_weight: Whether ω has the term ω^T.
        effect: e_kj, which is (r_kj − r*_j)·s*_j + ε if "scaled", and r*_j − r_kj if "rank".
        ids: Whether a trained id embedding of each item is added to n_j.
        item_bias: Whether items have the bias β.
        widest_slate: Training splits a slate that is wider than this into narrower ones.
    """

    dim: Width = 64
    negatives: Draws = 8
    epochs: PositiveInt = 60
    features: tuple[str, ...] = ()
    interests: Annotated[int, Field(ge=1, le=64)] = 5
    history: Annotated[int, Field(ge=1, le=1000)] = 50
    heads: PositiveInt = 4
    attention: bool = True
    counterfactual_weight: bool = True
    time_weight: bool = True
    effect: Effect = "scaled"
    ids: bool = False
    item_bias: bool = True
    widest_slate: Annotated[int, Field(ge=2)] = 64

    @model_validator(mode="after")
    def _check_that_heads_divide_dim(self) -> Self:
        if self.dim % self.heads:
            raise ValueError(f"dim ({self.dim}) must be a multiple of heads ({self.heads})")
        return self

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        batch_size = min(256, max(32, profile.clicks // 100))
        return {"patience": 4, "batch_size": batch_size, "learning_rate": 5e-3, "row_penalty": 0.0}


def _choose_features(profile: Profile, settings: CwmiSettings) -> list[str]:
    """Return the features that the settings name, or else all text features, or else all tags, or else all vectors."""
    if settings.features:
        return list(settings.features)
    for kind in ("text", "tags", "vector"):
        names = profile.named(kind=kind)
        if names:
            return names
    return []


class SlateBatch(NamedTuple):
    """The slates of one training step.

    Attributes:
        history: The clicks that each slate's user had made before it.
        slate: The items shown, filled up with `PADDING`, of shape (slates, width).
        clicked: Which of those were clicked, of the same shape.
        negatives: Random items that the user never clicked, of shape (slates, negatives).
    """

    history: RecentClicks
    slate: Tensor
    clicked: Tensor
    negatives: Tensor


class Cwmi(Model[CwmiSettings, SlateBatch]):
    """CWMI's parameters and loss. An example is a slate that has a click, and whose user had clicked before it.

    Raises:
        FitError: The log has no such slate.
    """

    def __init__(self, data: TrainingData, settings: CwmiSettings) -> None:
        super().__init__(data, settings)
        features = [data.features[name] for name in _choose_features(data.profile, settings)]
        self.frozen_vectors = normalize(torch.cat([feature.vectors for feature in features], dim=1))
        has_a_feature = torch.stack([feature.present for feature in features]).any(0)
        has_clicks = data.popularity > 0
        self.clusters = assign_clusters(self.frozen_vectors, has_a_feature & has_clicks, settings.interests)

        self.histories = TrainingHistories(data, settings.history)
        self.slates = self.histories.slates(settings.widest_slate)
        self.unclicked = NegativeSampler(data, skip_unclicked_items=True)
        has_negatives = self.unclicked.has_negatives(self.slates.user)
        self.examples = has_negatives.nonzero()[:, 0]
        if not len(self.examples):
            raise FitError("no training click has an earlier click of the same user to learn from")

        # Apart from `project`, these layers only hold parameters, which the scoring rule's functions apply.
        dim = settings.dim
        self.project = nn.Linear(self.frozen_vectors.shape[1], dim)
        nn.init.normal_(self.project.weight, std=dim**-0.5)
        self.query_key_value = nn.Linear(dim, 3 * dim)
        self.attended = nn.Linear(dim, dim)
        self.mlp = nn.ModuleList([nn.Linear(1, _MLP_WIDTH), nn.Linear(_MLP_WIDTH, 1)])
        self.gru = nn.GRUCell(1, dim)
        self.gru_out = nn.Linear(dim, 1)
        self.ids = table(data.items, dim, deviation=0.0) if settings.ids else None
        self.beta = nn.Parameter(_initial_item_bias(data)[:, None]) if settings.item_bias else None

    def batches(self, generator: Generator) -> Iterator[tuple[int, SlateBatch]]:
        """Yield an epoch's batches in random order, each with its number of slates."""
        batch_examples = self._split_by_history_length(generator)

        # The sizes of all batches are read from the device at once, so that no step has to wait for it.
        slate_widths = (self.slates.items != PADDING).sum(1)
        sizes = torch.stack([self.slates.earlier_click_counts, slate_widths], dim=1)
        largest_sizes = torch.stack([sizes[examples].amax(0) for examples in batch_examples]).tolist()

        order = torch.randperm(len(batch_examples), generator=generator, device=self.data.device)
        for number in order.tolist():
            examples = batch_examples[number]
            longest_history, widest_slate = largest_sizes[number]
            yield len(examples), self.batch(examples, generator, longest_history, widest_slate)

    def _split_by_history_length(self, generator: Generator) -> tuple[Tensor, ...]:
        """Return each batch's examples. A step's cost follows its longest history, so similar lengths go together."""
        order = torch.randperm(len(self.examples), generator=generator, device=self.data.device)
        examples = self.examples[order]
        history_lengths = self.slates.earlier_click_counts[examples].clamp(max=self.settings.history)
        # Lengths up to the same power of two count as alike, and the stable sort leaves those shuffled.
        length_classes = history_lengths.float().log2().ceil()
        examples = examples[length_classes.argsort(stable=True)]
        batch_size = self.settings.batch_size or len(examples)
        return examples.tensor_split(math.ceil(len(examples) / batch_size))

    def batch(
        self,
        examples: Tensor,
        generator: Generator,
        longest_history: int | None = None,
        widest_slate: int | None = None,
    ) -> SlateBatch:
        """Return these slates as a batch. Giving its longest history and its widest slate saves padding."""
        users = self.slates.user[examples]
        slate = self.slates.items[examples, :widest_slate]
        clicked = self.slates.clicked[examples, :widest_slate]
        if not self.slates.logged:
            sampled = self.unclicked.uniform(users, _SAMPLED_CANDIDATES, generator)
            slate = torch.cat([slate, sampled], dim=1)
            clicked = pad(clicked, (0, _SAMPLED_CANDIDATES))
        negatives = self.unclicked.uniform(users, self.settings.negatives, generator)
        history = self.histories.before(users, self.slates.earlier_click_counts[examples], longest_history)
        return SlateBatch(history=history, slate=slate, clicked=clicked, negatives=negatives)

    def _project_catalogue(self) -> Tensor:
        """Return n of every item."""
        n = self.project(self.frozen_vectors)
        if self.ids is None:
            return n
        return n + self.ids

    def _project_items(self, items: Tensor) -> Tensor:
        """Return n of these items. If they outnumber the catalogue, it is cheaper to project every item once."""
        if self.data.items <= items.numel():
            return embedding(items, self._project_catalogue())
        n = self.project(embedding(items, self.frozen_vectors))
        if self.ids is None:
            return n
        return n + lookup(self.ids, items)

    def score_slates(self, history: RecentClicks, slate: Tensor, negatives: Tensor) -> Tensor:
        """Return y for each slate's items and then its negatives, (slates, width + negatives).

        ω depends on every item of the slate, but not on which were clicked.
        """
        items = torch.cat([history.items, slate, negatives], dim=1)
        # Padding is read as item 0, and masked afterwards.
        n = self._project_items(items.clamp(min=0))
        n_history, n_scored = n.tensor_split([history.items.shape[1]], dim=1)
        interests = self._make_encoder().encode(history, n_history)
        s = interests.mu @ n_scored.mT

        omega_c = None
        if self.settings.counterfactual_weight:
            width = slate.shape[1]
            s_star = n_scored[:, :width].sum(2)
            is_real = slate != PADDING
            omega_c = counterfactual_weight(s[..., :width], s_star, is_real, self.settings.effect, self._mlp_arrays())
        return weigh_interests(s, interests.held, interests.omega_t, omega_c).amax(1)

    def loss(self, batch: SlateBatch) -> Tensor:
        y = self.score_slates(batch.history, batch.slate, batch.negatives)
        y_slate, y_random = y.tensor_split([batch.slate.shape[1]], dim=1)

        # Every place of the slate gets a loss as if it were the click, and only those of the real clicks are counted.
        hard_margins = self._hard_negative_margins(batch, y_slate)
        # The bias counts only within the slate. Against random items it would learn what is shown, not what is clicked.
        random_margins = y_random.logsumexp(1, keepdim=True) - y_slate
        margins = torch.stack([torch.zeros_like(hard_margins), hard_margins, random_margins])
        losses = margins.logsumexp(0)
        ranking_loss = (losses * batch.clicked).sum() / batch.clicked.sum()

        mean_squared_norm = self.project.weight.square().sum(0).mean()
        return ranking_loss + self.row_penalty * mean_squared_norm / 2

    def _hard_negative_margins(self, batch: SlateBatch, y_slate: Tensor) -> Tensor:
        """Return y_h + β_h − y_i − β_i for each item i of each slate, or −∞ if the slate has no unclicked item h."""
        is_non_click = (batch.slate != PADDING) & ~batch.clicked
        # Padding is read as item 0. That is harmless, since it is neither a click nor a non-click.
        items = batch.slate.clamp(min=0)
        vectors = embedding(items, self.frozen_vectors)
        cosines = (vectors @ vectors.mT).masked_fill(~is_non_click[:, None], _BELOW_ANY_COSINE)
        hard_negatives = cosines.argmax(2)

        scores = y_slate
        if self.beta is not None:
            scores = y_slate + lookup(self.beta, items)[..., 0]
        has_non_click = is_non_click.any(1, keepdim=True)
        hard_scores = scores.gather(1, hard_negatives).masked_fill(~has_non_click, -torch.inf)
        return hard_scores - scores

    def _make_encoder(self) -> InterestEncoder:
        """Return the encoder over this model's own parameters, so that gradients reach them.

        `InterestEncoder` states the order in which it expects each layer's arrays.
        """
        attention: tuple[Tensor, ...] = ()
        if self.settings.attention:
            attention = (*self.query_key_value.parameters(), *self.attended.parameters())
        gru: tuple[Tensor, ...] = ()
        if self.settings.time_weight:
            gru = (*self.gru.parameters(), *self.gru_out.parameters())
        return InterestEncoder(
            group=self.clusters,
            count=self.settings.interests,
            length=self.settings.history,
            heads=self.settings.heads,
            attention=attention,
            gru=gru,
        )

    def _mlp_arrays(self) -> tuple[Tensor, ...]:
        if not self.settings.counterfactual_weight:
            return ()
        return tuple(self.mlp.parameters())

    def freeze(self) -> dict[str, Scorer]:
        encoder = self._make_encoder()
        scorer = Interests(
            encoder=replace(encoder, attention=_detach(encoder.attention), gru=_detach(encoder.gru)),
            items=self._project_catalogue(),
            mlp=_detach(self._mlp_arrays()),
            effect=self.settings.effect,
            bias=None if self.beta is None else self.beta.detach()[:, 0],
        )
        return {MAIN: scorer}


def _initial_item_bias(data: TrainingData) -> Tensor:
    """Return the initial β: the log odds of each item's smoothed click rate, minus their mean.

    From zero, gradient descent would reach those values only after the rest of the model had overfitted.
    """
    non_clicks = data.non_clicks.values.bincount(minlength=data.items)
    click_rates = ClickRate.from_counts(data.popularity, non_clicks, _PRIOR_IMPRESSIONS).items
    log_odds = click_rates.logit(eps=1e-6)
    return log_odds - log_odds.mean()


def _detach(arrays: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(array.detach() for array in arrays)


def fit(data: TrainingData, settings: CwmiSettings, context: FitContext) -> Fit:
    """Train CWMI, or the simpler model that is left when the settings switch parts of it off."""
    return train(Cwmi, data, settings, context)


def _estimate_bytes(profile: Profile, settings: CwmiSettings) -> int:
    """Return about how much memory the slates take, with the timeline, which holds the non-clicks too."""
    return profile.clicks * _BYTES_PER_CLICK + profile.non_clicks * _BYTES_PER_NON_CLICK


_A_DESCRIPTIVE_FEATURE = Need("a text, tags or vector feature", _choose_features)
_SPACE: Space = {"learning_rate": LogRange(5e-4, 2e-2), "row_penalty": LogRange(1e-4, 1)}
_INTEREST_COUNTS = [3, 5, 8, 12]

# What the declarations below have in common.
_cwmi_method = partial(
    Method,
    settings=CwmiSettings,
    fit=fit,
    needs=[_A_DESCRIPTIVE_FEATURE],
    features=_choose_features,
    memory=_estimate_bytes,
    # The three methods share their code, so a change to its results is a new version of all.
    version=3,
)

METHODS = [
    _cwmi_method(
        name="cwmi",
        about="a causal model that weighs which of a user's interests are still alive",
        role="causal",
        bias="past clicks that no longer show an interest",
        measured_bias="drift",
        controls=lambda settings: ["multi-interest"],
        space={**_SPACE, "interests": _INTEREST_COUNTS, "effect": ["scaled", "rank"]},
    ),
    _cwmi_method(
        name="multi-interest",
        about="a model of several interests for each user, all weighed alike",
        preset={"counterfactual_weight": False, "time_weight": False},
        space={**_SPACE, "interests": _INTEREST_COUNTS},
    ),
    _cwmi_method(
        name="mean-history",
        about="a model of the mean of a user's items",
        preset={"interests": 1, "attention": False, "counterfactual_weight": False, "time_weight": False},
        space=_SPACE,
    ),
]
METHODS += [method.on_the_deepest_signal() for method in METHODS if method.name in ("cwmi", "multi-interest")]
