"""The tags that recause keeps on a registered version. Their names are part of the stored format."""

from datetime import UTC, datetime

from mlflow.entities.model_registry import ModelVersion

RECIPE_TAG = "recause.recipe"
REFRESH_TAG = "recause.refresh_of"
BROKEN_TAG = "recause.broken"
HISTORY_TAG = "recause.history"
FINGERPRINT_TAG = "recause.fingerprint"
DATA_TAG = "recause.data"
BASELINE_TAG = "recause.baseline"
READ_TAG = "recause.read_at"


def origin_of(version: ModelVersion) -> int:
    """The version that a run trained: this one, or the one that it is a refresh of."""
    return int(version.tags.get(REFRESH_TAG, version.version))


def read_at(version: ModelVersion) -> datetime:
    """When the study's files last held this version's data."""
    stored = version.tags.get(READ_TAG)
    return datetime.fromisoformat(stored) if stored else datetime.fromtimestamp(version.creation_timestamp / 1000, UTC)
