"""A trained model, and the fitted components of which it is made.

A single method's model has one component, and a combiner's may have several:

    score = Σ weight · z(component's score) − penalty · z(log popularity)

z standardises over the items that the user has not seen. One component with weight 1 and no penalty scores as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from data_contracts import Parts
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.interactions import count_clickers
from pipeline.fitting.fits import FitRecord, Purpose, RecountStage, fit_method, load_variant
from pipeline.fitting.recipe import Ingredient, Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.metrics.folds import ByFold
from pipeline.scoring.model.scorer import Scorer
from pipeline.scoring.rules.blend import PENALTY, Blend, log_popularity
from pipeline.splits.graph import Graph
from pipeline.storage.stage import StageResult
from pipeline.storage.workspace import Workspace
from pipeline.training import MAIN
from pipeline.training.stopping import NO_LIMITS, StoppingRule

# What kind of model it is in the comparison, which decides whether it may win and what it is compared with. A `Method`
# declares one of the first four roles, a `Variant` one of the next four, and the last three are the combiners.
Role = Literal[
    "baseline",
    "causal",
    "other",
    "chance",
    "ablation",
    "uncorrected",
    "corrected",
    "variant",
    "blend",
    "stack",
    "ranker",
]
# One weight for each component, followed by the weight of popularity, which is −penalty.
Weights = tuple[float, ...]


@dataclass(frozen=True)
class Component:
    """One variant of a fitted method, as a term of a model.

    Attributes:
        variant: The variant's suffix, or `MAIN` ("") for the method's main scorer.
        fits: The stored fit under each of the study's seeds.
    """

    spec: MethodSpec
    variant: str
    fits: tuple[StageResult[FitRecord], ...]
    weight: float = 1.0

    def cache_key(self) -> object:
        """Return all that its scores depend on, so that components which score alike share what is measured."""
        return [[fit.digest() for fit in self.fits], self.variant, self.weight]

    @property
    def name(self) -> str:
        """Its method's label, with its variant's suffix if it has one."""
        if self.variant == MAIN:
            return self.spec.label
        return f"{self.spec.label}-{self.variant}"

    @property
    def role(self) -> Role:
        """The role that its variant declares, or for the main scorer the method's role."""
        for variant in self.spec.method.readings:
            if variant.suffix == self.variant:
                return variant.role
        return self.spec.method.role

    @property
    def is_causal(self) -> bool:
        """Whether it is any variant of a causal method."""
        return self.spec.method.role == "causal"

    @property
    def is_trees(self) -> bool:
        """Whether it is a ranker's trees."""
        return self.spec.method.learns_from_replay

    @property
    def reads_causes(self) -> bool:
        """Whether its scores depend on the study's declared causes."""
        return self.variant == MAIN and self.fits[0].record.reads_causes

    @property
    def kept_first_epoch(self) -> bool:
        """Whether, under at least one seed, no later epoch beat the first on validation."""
        return any(fit.record.chosen.get("epochs") == 1 for fit in self.fits)

    @property
    def is_popularity(self) -> bool:
        """Whether its method ranks by popularity alone, as `popularity` and `trending` do."""
        return self.spec.method.is_popularity

    def is_plain_form_of(self, method: str) -> bool:
        """Return whether it is the main scorer, and not a variant, of the method with this name."""
        return self.spec.method.name == method and self.variant == MAIN

    def ingredient(self, *, with_penalty: bool) -> Ingredient:
        """Return it as part of a recipe. A combiner ignores a method's own penalty, and so passes False to omit it."""
        left_out = None if with_penalty else {"popularity_penalty"}
        return Ingredient(
            label=self.spec.label,
            method=self.spec.method.name,
            settings=self.spec.settings.model_dump(mode="json", exclude=left_out),
            reading=self.variant,
            weight=self.weight,
        )

    def scorer(self, seed_number: int, device: str) -> Scorer:
        """Load its scorer, without weight or penalty. `seed_number` indexes the study's seeds, from 0."""
        return load_variant(self.fits[seed_number], self.variant, device)


def fit_component(
    workspace: Workspace, dataset: Dataset, spec: MethodSpec, stopping: StoppingRule = NO_LIMITS
) -> Component:
    """Fit a method under each of the study's seeds, and return the component of its main scorer."""
    fits = [fit_method(workspace, dataset, spec, seed, stopping) for seed in dataset.seeds]
    return Component(spec, MAIN, tuple(fits))


class CrossFit(NamedTuple):
    """A combiner's out-of-fold weights, so that no validation row is measured with weights that were learnt from it.

    Attributes:
        components: Every component that the combiner could choose, in the order of the weights.
        weights: `weights[p][f]` are for the users of fold f in period p.
    """

    components: tuple[Component, ...]
    weights: tuple[tuple[Weights, ...], ...]


@dataclass(frozen=True)
class TrainedModel:
    """A row of the leaderboard: a weighted sum of components with a popularity penalty, as in the formula above.

    Attributes:
        cross_fit: For a combiner, the out-of-fold weights with which it is measured on validation, since its served
            weights were learnt there. It is None for a single method.
    """

    name: str
    role: Role
    components: tuple[Component, ...]
    penalty: float = 0.0
    cross_fit: CrossFit | None = None

    def cache_key(self) -> object:
        """Return all that its scores depend on, except the graph from which popularity is counted."""
        return [self.components, self.penalty, self.cross_fit]

    @property
    def is_combined(self) -> bool:
        """Whether it is a blend, a stack or a ranker of other models."""
        return self.role == "blend" or self.cross_fit is not None

    @property
    def eligible(self) -> bool:
        """Whether it may be champion or join a blend or a stack."""
        return self.role not in ("chance", "ablation", "uncorrected")

    @property
    def is_plain(self) -> bool:
        """Whether every component's method has the role "baseline"."""
        return all(component.spec.method.role == "baseline" for component in self.components)

    @property
    def reads_causes(self) -> bool:
        """Whether any component that it has, or has in some fold, reads the study's declared causes."""
        return any(component.reads_causes for component in self.ever_weighted)

    @property
    def size(self) -> int:
        """Its complexity, by which a simpler winner is preferred.

        Each component counts 1, except a ranker's trees, which count 3. A combiner's term for popularity adds 1.
        """
        size = len(self.components)
        if self.is_combined and self.penalty != 0:
            size += 1
        if self.trees:
            size += 2
        return size

    @property
    def trees(self) -> Component | None:
        """The trees of a ranker, or None for any other model."""
        for component in self.components:
            if component.is_trees:
                return component
        return None

    @property
    def ever_weighted(self) -> list[Component]:
        """Its components, followed by every component that has a weight in some fold. A component may appear twice."""
        weighted = list(self.components)
        if self.cross_fit is None:
            return weighted
        for number, component in enumerate(self.cross_fit.components):
            if any(weights[number] for folds in self.cross_fit.weights for weights in folds):
                weighted.append(component)
        return weighted

    @property
    def weight_on_popularity(self) -> float:
        """Its net weight on popularity: the weights of components that rank by popularity, minus its penalty."""
        return sum(component.weight for component in self.components if component.is_popularity) - self.penalty

    @property
    def seed_count(self) -> int:
        """The number of seeds under which it was fitted."""
        return len(self.components[0].fits)

    @property
    def recipe(self) -> Recipe:
        """How to train it again on another day's rows."""
        if not self.is_combined:
            ingredients = tuple(component.ingredient(with_penalty=True) for component in self.components)
            return Recipe(name=self.name, ingredients=ingredients, blend_penalty=None)
        ingredients = tuple(component.ingredient(with_penalty=False) for component in self.components)
        return Recipe(name=self.name, ingredients=ingredients, blend_penalty=self.penalty, stacked=self.role != "blend")

    def uses(self, label: str) -> bool:
        """Return whether any variant of the method with this label is among its components."""
        return any(component.spec.label == label for component in self.components)

    def formula(self) -> str:
        """Return its formula for display, such as "ease + 0.5 × dice − 0.2 × popularity"."""
        weights = {component.name: component.weight for component in self.components}
        if self.penalty:
            weights["popularity"] = weights.get("popularity", 0) - self.penalty
        terms = []
        for name, weight in weights.items():
            sign = "−" if weight < 0 else "+"
            term = name if weight == 1 else f"{abs(weight):g} × {name}"
            terms.append(f"{sign} {term}")
        return " ".join(terms).removeprefix("+ ")

    def scorer(self, graph: Graph, device: str, seed_number: int = 0) -> Scorer:
        """Load the scorer that would be served. `graph` has the clicks that it was trained on."""
        weights = (*(component.weight for component in self.components), -self.penalty)
        (scorer,) = _load_weighted_sums(self.components, [weights], graph, device, seed_number)
        return scorer

    def scorers_by_period(self, graph: Graph, part: str, periods: int, device: str, seed_number: int) -> list[Scorer]:
        """Load a scorer for each of the `periods` periods of a held-out part. On validation it uses any `cross_fit`."""
        if self.cross_fit is None or part != Parts.VALIDATION:
            return [self.scorer(graph, device, seed_number)] * periods
        all_weights = [weights for folds in self.cross_fit.weights for weights in folds]
        sums = _load_weighted_sums(self.cross_fit.components, all_weights, graph, device, seed_number)
        scorers: list[Scorer] = []
        start = 0
        for folds in self.cross_fit.weights:
            scorers.append(ByFold(tuple(sums[start : start + len(folds)])))
            start += len(folds)
        return scorers


def fit_again(workspace: Workspace, dataset: Dataset, model: TrainedModel, purpose: Purpose) -> TrainedModel:
    """Fit a model to another dataset under the first seed. Its weights, and all that its fits chose, stay fixed."""
    components = []
    for component in model.components:
        fit = _fit_component_again(workspace, dataset, component, purpose)
        components.append(replace(component, fits=(fit,)))
    return replace(model, components=tuple(components), cross_fit=None)


def _fit_component_again(
    workspace: Workspace, dataset: Dataset, component: Component, purpose: Purpose
) -> StageResult[FitRecord]:
    first_fit = component.fits[0]
    if purpose == "refit" and component.is_trees and dataset.split.refreshes:
        # Trees know no item or user, only counts, and the backtest has measured these very trees on later counts.
        stage = RecountStage(first_fit, dataset.interactions, component.spec.label, dataset.device)
        return workspace.result_of(stage)
    spec = component.spec.with_settings(first_fit.record.chosen)
    return fit_method(workspace, dataset, spec, dataset.seeds[0], purpose=purpose)


def load_terms(components: Sequence[Component], graph: Graph, device: str, seed_number: int = 0) -> list[Scorer]:
    """Load the scorers to which `Weights` apply: each component's scorer, followed by log popularity."""
    scorers = [component.scorer(seed_number, device) for component in components]
    return [*scorers, log_popularity(count_clickers(graph, device))]


def _load_weighted_sums(
    components: Sequence[Component], all_weights: Sequence[Weights], graph: Graph, device: str, seed_number: int
) -> list[Scorer]:
    """Return a scorer for each of `all_weights`. The components are loaded only once."""
    is_first_alone = all(weights[0] == 1 and not any(weights[1:]) for weights in all_weights)
    if is_first_alone:
        return [components[0].scorer(seed_number, device)] * len(all_weights)

    terms = load_terms(components, graph, device, seed_number)
    names = [*(component.name for component in components), PENALTY]
    sums: list[Scorer] = []
    for weights in all_weights:
        used = [number for number, weight in enumerate(weights) if weight]
        used_terms = tuple(terms[number] for number in used)
        used_names = tuple(names[number] for number in used)
        used_weights = tuple(weights[number] for number in used)
        sums.append(Blend(used_terms, used_names, used_weights))
    return sums
