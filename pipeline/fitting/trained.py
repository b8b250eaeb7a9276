"""A trained model: one variant of a fit, or a blend of several, less any popularity penalty."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.criterion import criterion_of
from pipeline.fitting.fits import FitRecord, load_variant, train_stage
from pipeline.fitting.penalty import best_penalty
from pipeline.fitting.recipe import Ingredient, Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.wrappers import PENALTY, Blend, log_popularity
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage
from pipeline.training.context import MAIN

Role = Literal["baseline", "causal", "other", "chance", "ablation", "uncorrected", "corrected", "variant", "blend"]


@dataclass(frozen=True)
class Component:
    """One variant of a fitted method. `variant` is its suffix, and `fits` has the train stage of each seed."""

    spec: MethodSpec
    variant: str
    fits: tuple[Stage[FitRecord], ...]
    weight: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.spec.label}-{self.variant}" if self.variant else self.spec.label

    @property
    def kept_first_epoch(self) -> bool:
        return any(fit.record.chosen.get("epochs") == 1 for fit in self.fits)

    def scorer(self, seed_number: int, device: str) -> Scorer:
        return load_variant(self.fits[seed_number], self.variant, device)


@dataclass(frozen=True)
class TrainedModel:
    """A row of the leaderboard."""

    name: str
    role: Role
    components: tuple[Component, ...]
    penalty: float = 0.0

    @property
    def eligible(self) -> bool:
        """Whether it may be champion or join a blend."""
        return self.role not in ("chance", "ablation", "uncorrected")

    @property
    def is_plain(self) -> bool:
        """Whether it is made of plain baselines alone."""
        return all(each.spec.method.role == "baseline" for each in self.components)

    @property
    def seeds(self) -> int:
        return len(self.components[0].fits)

    def inputs(self, dataset: Dataset) -> object:
        """All that its scores depend on."""
        components = [([fit.digest() for fit in each.fits], each.variant, each.weight) for each in self.components]
        return [components, self.penalty, dataset.graph.stage.digest()]

    def scorer(self, dataset: Dataset, device: str, seed_number: int = 0) -> Scorer:
        terms = [(each.scorer(seed_number, device), each.name, each.weight) for each in self.components]
        if self.penalty:
            terms.append((log_popularity(tensors.click_counts(dataset, device)[1]), PENALTY, -self.penalty))
        scorers, names, weights = zip(*terms, strict=True)
        return scorers[0] if len(terms) == 1 else Blend(scorers, names, weights, tensors.seen_items(dataset, device))

    @property
    def recipe(self) -> Recipe:
        blended = self.role == "blend"
        ingredients = tuple(
            Ingredient(
                label=each.spec.label,
                method=each.spec.method.name,
                settings=each.spec.settings.model_dump(
                    mode="json", exclude={"popularity_penalty"} if blended else None
                ),
                reading=each.variant,
                weight=each.weight,
            )
            for each in self.components
        )
        return Recipe(name=self.name, ingredients=ingredients, blend_penalty=self.penalty if blended else None)

    def formula(self) -> str:
        terms = " + ".join(
            each.name if each.weight == 1 else f"{each.weight:g} × {each.name}" for each in self.components
        )
        return f"{terms} − {self.penalty:g} × popularity" if self.penalty else terms


class PenaltyRecord(Record):
    penalty: float


def fit_component(job: Job, dataset: Dataset, spec: MethodSpec) -> Component:
    """Fit a method under each of the study's seeds."""
    seeds = range(job.study.seed, job.study.seed + job.study.evaluation.seeds)
    return Component(spec, MAIN, tuple(train_stage(job, dataset, spec, seed) for seed in seeds))


def single_model(job: Job, dataset: Dataset, component: Component) -> TrainedModel:
    """The model of one component, with the popularity penalty that its settings give or that validation prefers."""
    method, settings = component.spec.method, component.spec.settings
    roles: dict[str, Role] = {MAIN: method.role} | {variant.suffix: variant.role for variant in method.readings}
    plain = TrainedModel(component.name, roles[component.variant], (component,))
    if settings.popularity_penalty != "auto":
        return replace(plain, penalty=settings.popularity_penalty)

    criterion = criterion_of(dataset, component.spec)
    watched = replace(component, variant=component.variant or criterion.variant)

    def build(_: Path) -> PenaltyRecord:
        return PenaltyRecord(
            penalty=best_penalty(dataset, watched.scorer(0, job.device), component.spec, job.device)[0]
        )

    inputs = [plain.inputs(dataset), watched.variant, criterion.inputs(dataset)]
    stage = job.workspace.stage(f"penalty:{component.name}", PenaltyRecord, build, version=1, inputs=inputs)
    return replace(plain, penalty=stage.record.penalty)
