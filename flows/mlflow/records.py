"""What runs keep in the registry for later runs: recipes, the data's history, and the count of test reads."""

from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from pipeline.config.errors import InputError
from pipeline.fitting.recipe import Incumbent
from pipeline.health.history import DataHistory, Vitals
from pipeline.report.standing import Version
from pipeline.selection.reads import TestReads

RECIPE_TAG = "recause.recipe"
REFRESH_TAG = "recause.refresh_of"
BROKEN_TAG = "recause.broken"
HISTORY_TAG = "recause.history"
_READS_TAG = "recause.looks"


@retried
def last_trained(registry: Registry) -> Version | None:
    """The newest sound version that a run made, whether or not it became the champion."""
    kinds = {RECIPE_TAG, REFRESH_TAG, BROKEN_TAG}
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
        registry.client.set_registered_model_tag(registry.name, _READS_TAG, reads.model_dump_json())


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
    return Incumbent.model_validate_json(champion.tags[RECIPE_TAG])


@retried
def history(registry: Registry) -> DataHistory | None:
    """What the champion and those before it were trained on, if there is a champion."""
    champion, record = registry.champion(), incumbent(registry)
    if champion and HISTORY_TAG in champion.tags:
        return DataHistory.model_validate_json(champion.tags[HISTORY_TAG])
    return DataHistory(recent=(Vitals(clicks=record.clicks),)) if record else None
