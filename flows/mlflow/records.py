"""What runs keep in the registry for later runs: recipes, the data's history, and the count of test reads."""

from flows.mlflow.editions import edition_of
from flows.mlflow.experiments import tested_pairs
from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.steering import Steering
from flows.mlflow.tags import BASELINE_TAG, BROKEN_TAG, HISTORY_TAG, RECIPE_TAG, REFRESH_TAG
from pipeline.config.errors import InputError
from pipeline.fitting.recipe import Incumbent
from pipeline.health.history import DataHistory, Vitals
from pipeline.report.standing import Version
from pipeline.selection.reads import TestReads

_READS_TAG = "recause.looks"


@retried
def last_trained(registry: Registry) -> Version | None:
    """The newest sound version that a run made, whether or not it became the champion."""
    kinds = {RECIPE_TAG, REFRESH_TAG, BROKEN_TAG, BASELINE_TAG}
    made = (each for each in registry.versions() if each.tags.keys() & kinds == {RECIPE_TAG})
    last = next(made, None)
    return Version(int(last.version), Incumbent.model_validate_json(last.tags[RECIPE_TAG])) if last else None


@retried
def reads(registry: Registry) -> TestReads:
    """How often the test rows have been read to confirm a challenger."""
    model = registry.model()
    return TestReads.model_validate_json(model.tags[_READS_TAG]) if model and _READS_TAG in model.tags else TestReads()


@retried
def note_reads(registry: Registry, reads: TestReads) -> None:
    if reads.number:
        registry.set_tag(_READS_TAG, reads.model_dump_json())


@retried
def incumbent(registry: Registry) -> Incumbent | None:
    """The champion's recipe and record, if there is a champion."""
    champion = registry.champion()
    if champion is None:
        return None
    if RECIPE_TAG not in champion.tags:
        raise InputError(
            f"The registered model '{registry.name}' was not made by recause. Give the study another name."
        )
    record = Incumbent.model_validate_json(champion.tags[RECIPE_TAG])
    kind, pairs = record.recipe.kind, tested_pairs(registry)
    met = {rival: each.winner for each in pairs for own, rival in (each.kinds, each.kinds[::-1]) if own == kind}
    return record.but(tested_against=tuple(met), beat=tuple(rival for rival, winner in met.items() if winner == kind))


@retried
def history(registry: Registry) -> DataHistory | None:
    """The data that is being served and that came before it, if there is a champion."""
    steering, record = Steering.of(registry), incumbent(registry)
    if steering.champion is None or record is None:
        return None
    source = registry.version(edition_of(registry, steering, steering.champion).clicks or steering.champion)
    if HISTORY_TAG in source.tags:
        return DataHistory.model_validate_json(source.tags[HISTORY_TAG])
    return DataHistory(recent=(Vitals(clicks=record.clicks),))
