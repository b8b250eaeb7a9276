"""What a registered version's tags say of it. The server reads these too, so no method is imported."""

import json
from datetime import UTC, datetime
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.registry import Registry
from flows.mlflow.tags import DATA_TAG, FINGERPRINT_TAG, READ_TAG, RECIPE_TAG, REFRESH_TAG
from flows.promotion.state import Version
from pipeline.storage.digests import digest_of

_NO_RECIPE: dict[str, Any] = {"name": "a model that recause did not make", "ingredients": [], "blend_penalty": None}


def origin_of(stored: ModelVersion) -> int:
    """Return the number of the version that a run trained: this one, or the one that it is a refresh of."""
    return int(stored.tags.get(REFRESH_TAG, stored.version))


def read_at(stored: ModelVersion) -> datetime:
    """Return when the study's files last held this version's data."""
    if READ_TAG in stored.tags:
        return datetime.fromisoformat(stored.tags[READ_TAG])
    return datetime.fromtimestamp(stored.creation_timestamp / 1000, UTC)


def describe(registry: Registry, stored: ModelVersion) -> Version:
    """Return a version as the record of what is served holds it."""
    recipe = json.loads(stored.tags[RECIPE_TAG])["recipe"] if RECIPE_TAG in stored.tags else _NO_RECIPE
    trained = stored
    if REFRESH_TAG in stored.tags:
        trained = registry.find(origin_of(stored)) or stored
    return Version(
        number=int(stored.version),
        origin=origin_of(stored),
        method=recipe["name"],
        recipe=_recipe_digest(recipe),
        kind=digest_of(_kind_of(recipe)),
        fingerprint=stored.tags.get(FINGERPRINT_TAG, ""),
        origin_fingerprint=trained.tags.get(FINGERPRINT_TAG, ""),
        data=stored.tags.get(DATA_TAG, ""),
        read_at=read_at(stored),
    )


def find_version(registry: Registry, number: int | None) -> Version | None:
    """Return the version with this number, or None if there is no number or it has been deleted."""
    stored = registry.find(number)
    return describe(registry, stored) if stored else None


def _kind_of(recipe: dict[str, Any]) -> str:
    """A recipe's methods, which stay the same while their settings and weights are chosen afresh."""
    methods = {f"{ingredient['method']} {ingredient['reading']}".strip() for ingredient in recipe["ingredients"]}
    return " + ".join(sorted(methods))


def _recipe_digest(recipe: dict[str, Any]) -> str:
    """Labels do not count. Nor do a stack's weights, which are learnt again whenever it is trained."""
    members = [digest_of([member["method"], member["reading"], member["settings"]]) for member in recipe["ingredients"]]
    if recipe.get("stacked"):
        return digest_of(sorted(members))
    weights = [member["weight"] for member in recipe["ingredients"]]
    return digest_of([members, weights, recipe["blend_penalty"]])
