"""What a registered model's aliases and tags say should be served. One cheap call reads it all."""

from dataclasses import dataclass, field
from typing import Self

from flows.mlflow.registry import ALIAS, Registry
from pipeline.experiments.design import CHALLENGER, CONTROL, Design

# The versions to which recause itself last moved the champion. There are two while it is moving.
PROMOTED_TAG = "recause.promoted"
PINNED_TAG = "recause.rollback"
# An earlier release's pin stopped refreshes too, so that is the name of a freeze.
FROZEN_TAG = "recause.pinned"
# The fingerprints of versions that were rolled back.
BARRED_TAG = "recause.barred"
# The versions that hold the newest sound log, and the newest sound stock.
CLICKS_TAG, STOCK_TAG = "recause.clicks", "recause.stock"
EXPERIMENT_TAG = "recause.experiment"


@dataclass(frozen=True)
class Steering:
    aliases: dict[str, int] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, registry: Registry) -> Self:
        model = registry.model()
        return cls({name: int(number) for name, number in model.aliases.items()}, model.tags) if model else cls()

    @property
    def champion(self) -> int | None:
        return self.aliases.get(ALIAS)

    def numbers(self, *tags: str) -> list[int]:
        return [int(number) for tag in tags for number in self.tags.get(tag, "").split()]

    @property
    def is_moved_by_hand(self) -> bool:
        """Whether someone has moved the champion through MLflow, which is a rollback as `promote` is."""
        return bool(self.champion and (ours := self.numbers(PROMOTED_TAG)) and self.champion not in ours)

    @property
    def is_pinned(self) -> bool:
        """Runs may not move the champion."""
        return self.is_moved_by_hand or bool(self.champion and self.numbers(PINNED_TAG, FROZEN_TAG))

    @property
    def is_frozen(self) -> bool:
        """Nor may refreshes."""
        return self.champion in self.numbers(FROZEN_TAG)

    @property
    def barred(self) -> list[str]:
        return self.tags.get(BARRED_TAG, "").split()

    @property
    def last_experiment(self) -> Design | None:
        return Design.model_validate_json(self.tags[EXPERIMENT_TAG]) if EXPERIMENT_TAG in self.tags else None

    @property
    def experiment(self) -> Design | None:
        """The one that is running. A rollback ends it."""
        design = self.last_experiment
        return design if design and not (design.stopped or self.is_moved_by_hand) else None

    @property
    def arms(self) -> dict[str, int | None]:
        """The version of each arm. The control has an alias of its own only if it is not the champion."""
        if self.experiment is None:
            return {CONTROL: self.champion}
        return {CONTROL: self.aliases.get(CONTROL, self.champion), CHALLENGER: self.aliases.get(CHALLENGER)}
