"""What runs keep in the registry for later runs: recipes, the data's history, and the count of test reads."""

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.serving_state import read_state
from flows.mlflow.tags import HISTORY_TAG, RECIPE_TAG, TEST_READS_TAG
from flows.promotion.state import ServingState
from pipeline.config.errors import InputError
from pipeline.fitting.recipe import Incumbent
from pipeline.health.history import DataHistory, Vitals
from pipeline.selection.reads import TestReads


def require_ours(stored: ModelVersion) -> None:
    """Raise `InputError` unless recause made this version."""
    if RECIPE_TAG not in stored.tags:
        raise InputError(
            f"Version {stored.version} of '{stored.name}' was not made by recause. "
            "If that model is someone else's, give the study another name."
        )


def record_of(stored: ModelVersion) -> Incumbent:
    """Return a version's recipe and record. Raises `InputError` if recause did not make it."""
    require_ours(stored)
    return Incumbent.model_validate_json(stored.tags[RECIPE_TAG])


@retried
def incumbent(registry: Registry, state: ServingState) -> Incumbent | None:
    """Return the champion's recipe and record, if there is a champion."""
    if state.champion is None:
        return None
    return record_of(registry.version(state.champion.number))


@retried
def history(registry: Registry) -> DataHistory | None:
    """Return the history of the data that is being served, if there is a champion."""
    state = read_state(registry)
    if state.champion is None:
        return None
    source = registry.find(state.clicks.number) if state.clicks else None
    source = source or registry.version(state.champion.number)
    if HISTORY_TAG in source.tags:
        return DataHistory.model_validate_json(source.tags[HISTORY_TAG])
    return DataHistory(recent=(Vitals(clicks=record_of(source).clicks),))


@retried
def reads(registry: Registry) -> TestReads:
    """Return how often the test rows have been read to confirm a challenger."""
    stored = registry.tags().get(TEST_READS_TAG)
    return TestReads.model_validate_json(stored) if stored else TestReads()


@retried
def note_reads(registry: Registry, reads: TestReads) -> None:
    if reads.number:
        registry.set_tag(TEST_READS_TAG, reads.model_dump_json())
