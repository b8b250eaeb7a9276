"""Moving the champion: by a run or a refresh, and by hand, which pins it."""

from datetime import UTC, datetime

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.registry import ALIAS, Registry
from flows.mlflow.retries import retried
from flows.mlflow.steering import (
    BARRED_TAG,
    CLICKS_TAG,
    EXPERIMENT_TAG,
    FROZEN_TAG,
    PINNED_TAG,
    PROMOTED_TAG,
    STOCK_TAG,
    Steering,
)
from flows.mlflow.tags import FINGERPRINT_TAG, REFRESH_TAG, origin_of, read_at
from pipeline.experiments.design import ARMS

_MOST_BARRED = 50


def move(registry: Registry, alias: str, number: int) -> None:
    """A crash half way must not look like a move by hand."""
    if alias == ALIAS:
        registry.set_tag(PROMOTED_TAG, f"{Steering.of(registry).champion or ''} {number}")
    registry.client.set_registered_model_alias(registry.name, alias, str(number))
    if alias == ALIAS:
        registry.set_tag(PROMOTED_TAG, number)


def note_newest(registry: Registry, tag: str, version: ModelVersion) -> None:
    """Make this version the source of clicks or of stock. A long run may have read its files before a refresh did."""
    others = filter(None, map(registry.find, Steering.of(registry).numbers(tag)))
    if all(read_at(each) <= read_at(version) for each in others):
        registry.set_tag(tag, version.version)


@retried
def promote(registry: Registry, number: int, *, freeze: bool = False) -> None:
    """Move the champion by hand, and keep runs from moving it. With `freeze`, refreshes may not either."""
    version, steering = registry.tried(number), notice_moves(registry)
    _pin(registry, steering, registry.find(steering.champion), version, freeze)
    move(registry, ALIAS, number)


@retried
def unpin(registry: Registry) -> None:
    for tag in notice_moves(registry).tags.keys() & {PINNED_TAG, FROZEN_TAG}:
        registry.client.delete_registered_model_tag(registry.name, tag)


def notice_moves(registry: Registry) -> Steering:
    """Record as a rollback any move that was made through MLflow, and give the steering as it then is."""
    steering = Steering.of(registry)
    if not steering.is_moved_by_hand or (champion := registry.champion()) is None:
        return steering
    _pin(registry, steering, registry.find(steering.numbers(PROMOTED_TAG)[-1]), champion, freeze=False)
    registry.set_tag(PROMOTED_TAG, champion.version)
    return Steering.of(registry)


def end_experiment(registry: Registry, steering: Steering) -> None:
    if (design := steering.last_experiment) and not design.stopped:
        registry.set_tag(EXPERIMENT_TAG, design.model_copy(update={"stopped": datetime.now(UTC)}).model_dump_json())
        for alias in steering.aliases.keys() & ARMS:
            registry.client.delete_registered_model_alias(registry.name, alias)


def _pin(registry: Registry, steering: Steering, old: ModelVersion | None, new: ModelVersion, freeze: bool) -> None:
    end_experiment(registry, steering)
    registry.set_tag(FROZEN_TAG if freeze else PINNED_TAG, new.version)
    if not freeze and FROZEN_TAG in steering.tags:
        registry.client.delete_registered_model_tag(registry.name, FROZEN_TAG)
    undone = [registry.find(origin_of(old))] if old and origin_of(old) > origin_of(new) else []
    if freeze:
        later = filter(None, [old, *map(registry.find, steering.numbers(CLICKS_TAG))])
        undone += [each for each in later if REFRESH_TAG in each.tags and int(each.version) > int(new.version)]
    wanted = {each.tags.get(FINGERPRINT_TAG) for each in (new, registry.find(origin_of(new))) if each}
    barred = [*steering.barred, *(each.tags.get(FINGERPRINT_TAG, "") for each in undone if each)]
    registry.set_tag(BARRED_TAG, " ".join([each for each in barred if each not in wanted][-_MOST_BARRED:]))
    for tag in (CLICKS_TAG, STOCK_TAG):
        # A freeze says that the later data is not to be trusted.
        if source := new if freeze else old if tag not in steering.tags else None:
            registry.set_tag(tag, source.version)
