"""The funnel: a joint model of the click and of what follows it, in which the two steps share only the user's taste.

A lure, such as bait or a good position, earns a click but no like, so modelling both steps separates it from taste.
The method is recause's own, and a relative of ESMM (Ma et al., 2018).

    popularity, bait, looks, position ───► click ◄─── taste ───► deep ◄─── quality

    p_u(t)           = p_u + Σ_{b = 1, 2} v_ub·√2·cos(π·b·t) / b    only with drift
    m(u,i)           = p_u(t) · (e_i + W·content_i)                 the taste
    P(click | shown) = σ(m + b_i + b_u + c + a_position)            b_i is the lure: whatever draws everyone
    P(deep | click)  = σ(m + q_i + w·features_i + d_u + c′)         q_i + w·features_i is the quality
    loss             = the deep step's cross-entropy + κ·the click's, summed over pairs, plus L2 penalties (ridges)
    score            = log P(deep | click) + λ·log P(click), without the position, and at t = 1

A click is *deep* if it has the log's `deepest` signal: a like, or an engagement. b_u and d_u are the user's biases, and
c and c′ are constants. content_i is the principal components of the content features, and features_i those of all. The
time t runs from 0 to 1 over the training rows. Each cosine is centred on the user's own pairs. Otherwise v would learn
a part of the lasting taste of a user who came for only a short time.

There are far more impressions than deep clicks, so at κ = 1 the clicks may swamp the taste that both steps share. κ,
the ridges and whether there is drift are chosen on training pairs that are held back. In the refit, the items that were
shown at random join the deep step, with an offset β of their own.

m has no coefficient in P(deep | click), since a coefficient could grow to undo the ridges. The control,
`funnel-deep-only`, leaves P(click | shown) out. The scoring rule is `Funnel`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Generator, Tensor, nn
from torch.nn.functional import pad, softplus

from pipeline.config.profile import Profile
from pipeline.methods.backbones.components import principal_components
from pipeline.methods.method import FAIR_TO_CLICK_BIAS, FLOAT_BYTES, LogRange, Method, Need, Space, selected_features
from pipeline.scoring.model.ragged import pair_keys
from pipeline.scoring.model.scorer import Scorer
from pipeline.scoring.rules.funnel import Funnel
from pipeline.training import MAIN, Batch, Fit, FitContext, Model, TrainingData, TrainingSettings, Width, table, train
from pipeline.training.data import RandomRows
from pipeline.training.loop import build
from pipeline.training.sampling import NegativeSampler

# The values of λ that validation chooses from. The first wins a tie.
CLICK_WEIGHTS = (0.0, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0)
# The weight of each parameter's L2 penalty, relative to the summed cross-entropy.
RIDGES = {"p": 3.0, "e": 3.0, "W": 3.0, "q": 2.0, "w": 2.0, "d_u": 4.0, "b_i": 0.3, "b_u": 0.3, "a": 0.3}
_DRIFT_RIDGE = 8 * RIDGES["p"]
# The fit multiplies all those weights by one of these factors.
RIDGE_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
# The values of κ.
CLICK_LOSS_WEIGHTS = (0.03, 0.1, 0.3, 1.0)

# One pair in this many is held back to choose on.
_HOLD_BACK = 5
# Drift is kept if its loss on those pairs is lower than its placebo's by this many standard errors. It is few,
# since drift that is not there costs little, and drift that is missed costs much.
_CLEAR_GAIN = 1
# The features are reduced to this many principal components.
_COMPONENTS = 24
# By default, a fit takes about this many steps. Every step updates every row, so a large log takes larger batches,
# and not more of them.
_STEPS = 60
_BATCH_SIZE = 2**17
_MAX_BATCHES = 12


class FunnelSettings(TrainingSettings):
    """The settings of `funnel` and of its control.

    Attributes:
        dim: The width of p_u and e_i.
        negatives: If the log has no non-clicks, each click gets this many drawn ones.
        epochs: When it is None, as many as make about 60 steps. Training does not stop early.
        click_weight: λ. It is chosen on validation when it is None.
        ridge: A factor on every ridge. When it is None, it is chosen on training pairs that are held back.
        click_loss_weight: κ. When it is None, it is chosen together with `ridge`, or is 1 if validation rewards clicks.
        drift: Whether taste may change with time. When it is None, it does if that beats a placebo on the pairs
            that are held back, and validation comes after training in time.
        clicks: Whether the model has the equation for the click.
        features: The item features to read, or None for all of them.
    """

    dim: Width = 24
    negatives: Annotated[int, Field(ge=1, le=1024)] = 8
    epochs: PositiveInt | None = None  # type: ignore[assignment]
    click_weight: NonNegativeFloat | None = None
    ridge: PositiveFloat | None = None
    click_loss_weight: PositiveFloat | None = None
    drift: bool | None = None
    clicks: bool = True
    features: tuple[str, ...] | None = None

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        pairs = profile.clicks
        if self.clicks:
            pairs += profile.non_clicks
        batch_size = self.batch_size or max(_BATCH_SIZE, math.ceil(pairs / _MAX_BATCHES))
        batches = max(1, math.ceil(pairs / batch_size))
        return {"batch_size": batch_size, "learning_rate": 0.1, "epochs": math.ceil(_STEPS / batches), "patience": 1}


class StepLosses(NamedTuple):
    """The cross-entropy of each of some pairs, in the deep step and in the click."""

    deep: Tensor
    click: Tensor


class FunnelModel(Model[FunnelSettings, Batch]):
    """Both equations, with parameters named as in the formulas. `c` holds c′ and then c.

    It learns from pairs of a user and an item: first the clicked ones, then any logged non-clicks, and last any that
    were shown at random.

    Args:
        data: The training data.
        settings: The method's settings.
        hold_back: One pair in this many is left out of training. 0 leaves none out.
        is_placebo: Whether the pairs get random times, so that the drift has all its parameters and nothing to find.

    Attributes:
        user, item: The user and the item of each pair.
        position: Where each pair was shown, or None if that is not known or not used.
        deep: Whether each pair was clicked and then went deep, or was shown at random and was wanted.
        waves: (pairs, 2) The factors on v_u1 and v_u2 at each pair's time, or None without drift.
        mean_waves: (users, 2) With drift, what was taken from those factors to centre them on each user.
        examples, held_back: The indices of the pairs that are trained on, and of those that are held back.
        unclicked: The sampler of non-clicks, if the model needs them and the log has none. Otherwise None.
    """

    def __init__(
        self, data: TrainingData, settings: FunnelSettings, *, hold_back: int = 0, is_placebo: bool = False
    ) -> None:
        super().__init__(data, settings)
        uses_logged_non_clicks = settings.clicks and data.profile.non_clicks > 0
        self.user = data.user
        self.item = data.item
        self.position: Tensor | None = None
        self.unclicked: NegativeSampler | None = None
        if uses_logged_non_clicks:
            self.user = torch.cat([data.user, data.non_clicks.rows])
            self.item = torch.cat([data.item, data.non_clicks.values])
            self.position = data.read_positions() if data.read_positions else None
        elif settings.clicks:
            self.unclicked = NegativeSampler(data)
        self.log_sampled_share = _log_sampled_share(data, settings.negatives)

        is_deep = data.like if data.profile.deepest == "like" else data.engaged
        self.logged_count = len(self.user)
        self.deep = pad(is_deep, (0, self.logged_count - len(data.user)))
        self.waves = None
        if settings.drift and data.profile.timed:
            waves = _waves_at(_time_of_pairs(data, self.user, self.item, is_placebo=is_placebo))
            pair_counts = self.user.bincount(minlength=data.users).clamp(min=1)
            self.mean_waves = waves.new_zeros(data.users, 2).index_add_(0, self.user, waves) / pair_counts[:, None]
            self.waves = waves - self.mean_waves[self.user]
        if data.random_rows is not None:
            self._append(data.random_rows)
        # With `hold_back` = 0 the modulus is 1, so no remainder is 1 and nothing is held back.
        is_held_back = torch.randperm(len(self.user)) % max(1, hold_back) == 1
        self.examples = (~is_held_back).nonzero()[:, 0]
        self.held_back = is_held_back.nonzero()[:, 0]

        feature_names = selected_features(data.profile, settings)
        content_names = [name for name in feature_names if name in data.profile.named(role="content")]
        self.content = principal_components(data, content_names, _COMPONENTS)
        self.features = principal_components(data, feature_names, _COMPONENTS)

        impressions = self.logged_count if uses_logged_non_clicks else data.users * data.items
        self._create_parameters(deep_rate=float(is_deep.float().mean()), click_rate=len(data.user) / impressions)

    def _append(self, rows: RandomRows) -> None:
        """Add the rows that were shown at random. They have no position or time, and so get the lasting taste."""
        count = len(rows.user)
        self.user = torch.cat([self.user, rows.user])
        self.item = torch.cat([self.item, rows.item])
        self.deep = torch.cat([self.deep, rows.is_relevant])
        if self.position is not None:
            self.position = pad(self.position, (0, count))
        if self.waves is not None:
            self.waves = pad(self.waves, (0, 0, 0, count))

    def _create_parameters(self, deep_rate: float, click_rate: float) -> None:
        """Initialise the taste at random, the constants at the log odds of these rates, and everything else at 0."""
        users = self.data.users
        items = self.data.items
        positions = 1 if self.position is None else int(self.position.max()) + 1
        self.p = table(users, self.settings.dim)
        self.e = table(items, self.settings.dim)
        self.W = table(self.content.shape[1], self.settings.dim)
        self.w = table(self.features.shape[1], 1, deviation=0.0)
        self.q = table(items, 1, deviation=0.0)
        self.b_i = table(items, 1, deviation=0.0)
        self.d_u = table(users, 1, deviation=0.0)
        self.b_u = table(users, 1, deviation=0.0)
        self.a = table(positions, 1, deviation=0.0)
        self.c = nn.Parameter(torch.tensor([deep_rate, click_rate]).logit(eps=1e-6))
        if self.data.random_rows is not None:
            self.beta = nn.Parameter(torch.zeros(1))
        if self.waves is not None:
            self.v = table(users, 2 * self.settings.dim, deviation=0.0)

    def batch(self, examples: Tensor, generator: Generator) -> Batch:
        """Return a batch of these pairs. Its first column of items is each pair's item, which need not be a click.

        Any drawn non-clicks follow in the other columns.
        """
        users = self.user.index_select(0, examples)
        items = self.item.index_select(0, examples)[:, None]
        if self.unclicked is not None:
            negatives = self.unclicked.uniform(users, self.settings.negatives, generator)
            items = torch.cat([items, negatives], dim=1)
        return Batch(examples=examples, users=users, items=items, item_count=self.data.items)

    def loss(self, batch: Batch) -> Tensor:
        penalty = sum(ridge * getattr(self, name).square().sum() for name, ridge in RIDGES.items())
        if self.waves is not None:
            penalty = penalty + _DRIFT_RIDGE * self.v.square().sum()
        ridge_scale = self.settings.ridge or 1.0
        kappa = self.settings.click_loss_weight or 1.0
        losses = self.cross_entropies(batch)
        return (losses.deep + kappa * losses.click).mean() + ridge_scale * penalty / len(self.examples)

    def cross_entropies(self, batch: Batch) -> StepLosses:
        """Return each pair's cross-entropy in both equations. It is 0 in an equation that the pair has no part in."""
        # The ridges give every parameter a dense gradient, so its lookups must not give it a sparse one, as `user_rows`
        # and `item_rows` would. That is why parameters are read by `index_select`, or cloned first.
        taste_vectors, quality = self.item_terms()
        p = self.p.index_select(0, batch.users)
        if self.waves is not None:
            p = p + _drift(self.v.index_select(0, batch.users), self.waves[batch.examples])
        m = batch.dot(p, batch.item_rows(taste_vectors))
        is_click = batch.examples < len(self.data.user)
        is_random = batch.examples >= self.logged_count

        deep_logits = self._deep_logits(batch, m, quality)
        if self.data.random_rows is not None:
            deep_logits = deep_logits + self.beta * is_random
        deep_losses = _binary_cross_entropy(deep_logits, self.deep[batch.examples]) * (is_click | is_random)
        if not self.settings.clicks:
            return StepLosses(deep_losses, torch.zeros_like(deep_losses))

        click_logits = self._click_logits(batch, m)
        click_losses = _binary_cross_entropy(click_logits[:, 0], is_click)
        if self.unclicked is not None:
            negative_losses = softplus(click_logits)[:, 1:].sum(1)
            click_losses = click_losses + negative_losses * self.unclicked.has_negatives(batch.users)
        return StepLosses(deep_losses, click_losses * ~is_random)

    def _deep_logits(self, batch: Batch, m: Tensor, quality: Tensor) -> Tensor:
        """Return the logit of P(deep | click) for each pair's own item."""
        item_quality = quality[:, 0].index_select(0, batch.items[:, 0])
        d_u = self.d_u.index_select(0, batch.users)[:, 0]
        return m[:, 0] + item_quality + d_u + self.c[0]

    def _click_logits(self, batch: Batch, m: Tensor) -> Tensor:
        """Return the logit of P(click | shown) for each pair's own item, and for any drawn non-clicks."""
        b_i = batch.bias(batch.item_rows(self.b_i.clone()))
        b_u = self.b_u.index_select(0, batch.users)
        logits = m + b_i + b_u + self.c[1]
        if self.position is not None:
            logits = logits + self.a.index_select(0, self.position[batch.examples])
        if self.unclicked is not None:
            # Sampling only a share of the non-clicks multiplies the odds of a click by 1 / share.
            logits = logits - self.log_sampled_share[batch.users, None]
        return logits

    def item_terms(self) -> tuple[Tensor, Tensor]:
        """Return each item's taste vector, as (items, dim), and its quality, as (items, 1)."""
        taste_vectors = self.e + self.content @ self.W
        quality = self.q + self.features @ self.w
        return taste_vectors, quality

    def freeze(self) -> dict[str, Scorer]:
        taste_vectors, quality = self.item_terms()
        user_offsets = torch.cat([self.d_u, self.b_u], dim=1) + self.c
        lure = self.b_i.detach()[:, 0]
        p = self.p.detach()
        if self.waves is not None:
            p = p + _drift(self.v.detach(), _waves_at(p.new_ones(1)) - self.mean_waves)
        return {MAIN: Funnel(p, user_offsets, taste_vectors, quality[:, 0], lure, click_weight=0.0)}


def _time_of_pairs(data: TrainingData, user: Tensor, item: Tensor, *, is_placebo: bool) -> Tensor:
    """Return each pair's t: that of one of its clicks, drawn at random, or without any of one of its impressions.

    A mean time would lie nearer the middle for a pair that was shown often, and so give away whether it was clicked.
    """
    events = data.timeline
    assert events is not None
    start, end = events.moment.aminmax()
    t = ((events.moment - start) / (end - start).clamp(min=1)).float()

    # The draws have a generator of their own, so that models with and without drift hold back the same pairs.
    generator = torch.Generator(t.device).manual_seed(0)
    draws = torch.rand(len(t), generator=generator, device=t.device)
    if is_placebo:
        t = t[torch.randperm(len(t), generator=generator, device=t.device)]
    # After this sort, a pair's first event is the one that was drawn.
    order = (draws - 2 * events.click).argsort()
    keys, by_pair = pair_keys(events.user, events.item)[order].sort(stable=True)
    return t[order[by_pair[torch.searchsorted(keys, pair_keys(user, item))]]]


def _waves_at(t: Tensor) -> Tensor:
    """Return √2·cos(π·b·t) / b for b = 1 and 2, as (times, 2)."""
    b = t.new_tensor([1.0, 2.0])
    return math.sqrt(2) * torch.cos(math.pi * b * t[:, None]) / b


def _drift(v: Tensor, waves: Tensor) -> Tensor:
    """Return p_u(t) − p_u, from rows of [v_u1, v_u2] and the waves at t."""
    first, second = v.chunk(2, dim=1)
    return first * waves[:, :1] + second * waves[:, 1:]


def _log_sampled_share(data: TrainingData, negatives: int) -> Tensor:
    """Return log(the non-clicks that an epoch draws / the items not clicked), for each user."""
    clicks = data.clicked.sizes
    drawn = negatives * clicks.clamp(min=1)
    unclicked = (data.items - clicks).clamp(min=1)
    return (drawn / unclicked).log()


def _binary_cross_entropy(logits: Tensor, is_positive: Tensor) -> Tensor:
    return softplus(torch.where(is_positive, -logits, logits))


def fit(data: TrainingData, settings: FunnelSettings, context: FitContext) -> Fit:
    """Choose the ridges, κ and the drift, train on every pair, and then choose λ on validation."""
    settings = _choose_on_held_back_pairs(data, settings, context)

    # The ridges prevent overfitting, so the model is trained for all its epochs, without early stopping.
    trained = train(FunnelModel, data, settings, replace(context, validator=None))
    click_weight, best = _choose_click_weight(trained.readings[MAIN], settings, context)

    chosen = trained.chosen | settings.model_dump(include={"ridge", "click_loss_weight", "drift"})
    chosen["click_weight"] = click_weight
    return Fit({MAIN: best}, chosen, curves={"loss": trained.curves["loss"]})


def _choose_click_weight(scorer: Scorer, settings: FunnelSettings, context: FitContext) -> tuple[float, Scorer]:
    """Return λ, which is chosen on validation unless it is given, and the scorer with it."""
    assert isinstance(scorer, Funnel)
    is_to_be_chosen = settings.clicks and settings.click_weight is None
    weights = CLICK_WEIGHTS if is_to_be_chosen else [settings.click_weight or 0.0]
    return context.best((weight, replace(scorer, click_weight=weight)) for weight in weights)


class _Trial(NamedTuple):
    """A value for each setting that is chosen on the pairs that are held back."""

    ridge: float
    click_loss_weight: float
    drift: bool


def _choose_on_held_back_pairs(data: TrainingData, settings: FunnelSettings, context: FitContext) -> FunnelSettings:
    """Return the settings with `drift`, `ridge` and κ filled in. A cross-entropy is less noisy than a ranking metric.

    The search steps to a neighbouring ridge or κ for as long as that lowers the deep step's loss. That may cost the
    model all that it knows of clicks, so if validation rewards clicks, κ stays 1 and both steps' losses count.

    Drift is tried last, against a placebo. Against the model without it, its further parameters would count for or
    against it, according to whether the ridge happens to be too large or too small.

    Raises:
        FitStopped: The first trial's model is far behind in the race, or the time is up.
    """
    ridges = [settings.ridge] if settings.ridge else RIDGE_SCALES
    kappas: Sequence[float] = [settings.click_loss_weight or 1.0]
    if settings.clicks and settings.click_loss_weight is None and not context.rewards_clicks:
        kappas = CLICK_LOSS_WEIGHTS
    first = _Trial(ridges[len(ridges) // 2], kappas[-1], drift=bool(settings.drift))

    @cache
    def losses_of(trial: _Trial, is_placebo: bool = False) -> StepLosses:
        context.stopping.check_time()
        model = train_trial_model(data, settings.but(**trial._asdict()), context, _HOLD_BACK, is_placebo=is_placebo)
        with torch.no_grad():
            if context.race and trial == first:
                _, scorer = _choose_click_weight(model.freeze()[MAIN], settings, context)
                context.race.check_first_setting(scorer)
            return _held_back_losses(model, context.seed)

    def loss_of(trial: _Trial) -> float:
        deep, click = losses_of(trial)
        if context.rewards_clicks:
            return float(deep.sum() + click.sum())
        return float(deep.sum())

    best = _descend(first, loss_of, ridges, kappas)
    if settings.drift is None and context.by_time:
        drifting = best._replace(drift=True)
        if _is_clearly_lower(losses_of(drifting), losses_of(drifting, is_placebo=True)):
            best = _descend(drifting, loss_of, ridges, [drifting.click_loss_weight])
    return settings.but(**best._asdict())


def _descend(
    start: _Trial, loss_of: Callable[[_Trial], float], ridges: Sequence[float], kappas: Sequence[float]
) -> _Trial:
    """Return the trial at which no step to a neighbour lowers the loss any further."""
    for neighbour in _neighbours(start, ridges, kappas):
        if loss_of(start) > loss_of(neighbour):
            return _descend(neighbour, loss_of, ridges, kappas)
    return start


def _neighbours(trial: _Trial, ridges: Sequence[float], kappas: Sequence[float]) -> Iterator[_Trial]:
    """Yield the trials that are one step from this one, in κ, in the ridge, or in both.

    A smaller κ gives the taste less data and so wants a smaller ridge, which is why those two also step together.
    """
    for ridge_step, kappa_step in ((1, 0), (-1, 0), (0, -1), (-1, -1), (0, 1)):
        ridge = ridges.index(trial.ridge) + ridge_step
        kappa = kappas.index(trial.click_loss_weight) + kappa_step
        if 0 <= ridge < len(ridges) and 0 <= kappa < len(kappas):
            yield trial._replace(ridge=ridges[ridge], click_loss_weight=kappas[kappa])


def _is_clearly_lower(losses: StepLosses, rival: StepLosses) -> bool:
    """Return whether both steps together have a clearly lower loss than the rival's, pair by pair."""
    gains = (rival.deep + rival.click) - (losses.deep + losses.click)
    standard_error = gains.norm()
    return bool(gains.sum() > _CLEAR_GAIN * standard_error)


def _held_back_losses(model: FunnelModel, seed: int) -> StepLosses:
    """Return the cross-entropies of the pairs that a trial's model has not seen."""
    if not len(model.held_back):
        no_losses = model.c.new_zeros(0)
        return StepLosses(no_losses, no_losses)
    generator = torch.Generator(model.data.device).manual_seed(seed)
    pieces = [model.cross_entropies(model.batch(pairs, generator)) for pairs in model.held_back.split(_BATCH_SIZE)]
    return StepLosses(torch.cat([piece.deep for piece in pieces]), torch.cat([piece.click for piece in pieces]))


def train_trial_model(
    data: TrainingData, settings: FunnelSettings, context: FitContext, hold_back: int, *, is_placebo: bool = False
) -> FunnelModel:
    """Return a trained model that has not seen one in `hold_back` of the pairs. It leaves no checkpoint."""
    model = build(partial(FunnelModel, hold_back=hold_back, is_placebo=is_placebo), data, settings, context.seed)
    assert isinstance(model, FunnelModel)
    # `train` returns only frozen scorers. So it is handed a model that is built already, which it changes in place.
    train(lambda _data, _settings: model, data, settings, FitContext(seed=context.seed, label=context.label))
    return model


def _has_a_second_step(profile: Profile, _settings: FunnelSettings) -> bool:
    deep_clicks = profile.likes if profile.deepest == "like" else profile.engaged
    return 0 < deep_clicks < profile.clicks


def _estimate_bytes(profile: Profile, settings: FunnelSettings) -> int:
    table_bytes = (profile.users + profile.items) * (settings.dim + _COMPONENTS) * FLOAT_BYTES
    total = 8 * table_bytes + 150 * profile.clicks
    if settings.clicks:
        total += 60 * profile.non_clicks
    if profile.timed and settings.drift is not False:
        total += 80 * (profile.clicks + profile.repeats + profile.non_clicks)
    return total


A_SECOND_STEP = Need("clicks both with and without `engaged` or `like`", _has_a_second_step)
_SPACE: Space = {"ridge": LogRange(0.5, 16), "dim": [8, 12, 24, 48]}

METHODS = [
    Method(
        name="funnel",
        about="a causal model of what each user would like, and not only click",
        role="causal",
        bias="clicks drawn by anything but taste",
        judging_views=FAIR_TO_CLICK_BIAS,
        controls=lambda _settings: ["funnel-deep-only"],
        settings=FunnelSettings,
        fit=fit,
        needs=[A_SECOND_STEP],
        features=selected_features,
        space=_SPACE,
        memory=_estimate_bytes,
        cost_rank=220,
        learns_from_random_rows=True,
        version=2,
    ),
    Method(
        name="funnel-deep-only",
        about="the funnel, learnt only from what follows a click",
        settings=FunnelSettings,
        preset={"clicks": False},
        fit=fit,
        needs=[A_SECOND_STEP],
        features=selected_features,
        space=_SPACE,
        memory=_estimate_bytes,
        cost_rank=210,
        learns_from_random_rows=True,
        version=2,
    ),
]
