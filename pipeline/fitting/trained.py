"""A row of the results: one reading of a fit, or a blend of several, less any popularity penalty."""

from dataclasses import dataclass
from typing import Literal

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.fits import load_reading
from pipeline.fitting.plan import MethodSpec
from pipeline.fitting.recipe import Ingredient, Recipe
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.wrappers import PENALTY, Blend, log_popularity
from pipeline.storage.workspace import Stage

Role = Literal["baseline", "causal", "other", "ablation", "uncorrected", "corrected", "variant", "blend"]


@dataclass(frozen=True)
class Component:
    """`fits` has the train stage of each seed."""

    entry: MethodSpec
    reading: str
    fits: tuple[Stage, ...]
    weight: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.entry.label}-{self.reading}" if self.reading else self.entry.label

    def scorer(self, seed_number: int, device: str) -> Scorer:
        return load_reading(self.fits[seed_number], self.reading, device)


@dataclass(frozen=True)
class TrainedModel:
    name: str
    role: Role
    members: tuple[Component, ...]
    penalty: float = 0.0

    @property
    def eligible(self) -> bool:
        """Whether it may be champion or join a blend."""
        return self.role not in ("ablation", "uncorrected")

    @property
    def seeds(self) -> int:
        return len(self.members[0].fits)

    def inputs(self, dataset: Dataset) -> object:
        """All that its scores depend on."""
        members = [([fit.digest() for fit in member.fits], member.reading, member.weight) for member in self.members]
        return [members, self.penalty, dataset.graph.digest()]

    def scorer(self, dataset: Dataset, device: str, seed_number: int = 0) -> Scorer:
        terms = [(member.scorer(seed_number, device), member.name, member.weight) for member in self.members]
        if self.penalty:
            terms.append((log_popularity(tensors.click_counts(dataset, device)[1]), PENALTY, -self.penalty))
        scorers, names, weights = zip(*terms, strict=True)
        return scorers[0] if len(terms) == 1 else Blend(scorers, names, weights, tensors.seen_items(dataset, device))

    @property
    def recipe(self) -> Recipe:
        blended = self.role == "blend"
        ingredients = tuple(
            Ingredient(
                label=member.entry.label,
                method=member.entry.name,
                settings=member.entry.settings.model_dump(
                    mode="json", exclude={"popularity_penalty"} if blended else None
                ),
                reading=member.reading,
                weight=member.weight,
            )
            for member in self.members
        )
        return Recipe(name=self.name, ingredients=ingredients, blend_penalty=self.penalty if blended else None)

    def formula(self) -> str:
        terms = " + ".join(
            member.name if member.weight == 1 else f"{member.weight:g} × {member.name}" for member in self.members
        )
        return f"{terms} − {self.penalty:g} × popularity" if self.penalty else terms
