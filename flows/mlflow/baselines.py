"""The last run's baseline. Few runs are followed by a test against it, so it becomes a version only when one is."""

import os
from glob import glob
from pathlib import Path
from typing import Any, Literal

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.registration import Candidate, fingerprint_of, register
from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.steering import Steering
from flows.mlflow.tags import BASELINE_TAG
from flows.mlflow.tracking import Tracker
from pipeline.config.addresses import public_values
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.recipe import Incumbent, Recipe
from pipeline.selection.baseline import trained_baseline
from pipeline.selection.refit import refit_winner
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Workspace

_LONGEST_TAG = 90_000


class LastRun(Record):
    """Its baseline, and its study with only the public parts of any URL.

    `folders` says where that study's paths start: from the workspace, in case both have moved, and from the root.
    """

    format: Literal[1] = 1
    baseline: Recipe
    objective: str
    study: dict[str, Any] | None
    folders: tuple[str, str]

    def study_in(self, workspace: Workspace) -> Study:
        if self.study is None:
            raise InputError("The last run's study was too long to keep. Name its file with --study.")
        near, far = (Path(os.path.normpath(workspace.root / each)) for each in self.folders)
        study = Study.parse(self.study, "The last run's study")
        has_moved_too = glob(study.log.all_sources[0].path[0], root_dir=near, recursive=True)  # noqa: PTH207
        return study.at(near if has_moved_too else far)


@retried
def note_run(job: Job, registry: Registry, baseline: Recipe, objective: str) -> None:
    folders = os.path.relpath(job.study.folder, job.workspace.root), str(job.study.folder)
    study = public_values(job.study.model_dump(mode="json", exclude_unset=True))
    run = LastRun(baseline=baseline, objective=objective, study=study, folders=folders)
    if len(run.model_dump_json()) > _LONGEST_TAG:
        run = run.model_copy(update={"study": None})
    registry.set_tag(BASELINE_TAG, run.model_dump_json())


def last_run(registry: Registry) -> LastRun | None:
    stored = Steering.of(registry).tags.get(BASELINE_TAG)
    return LastRun.model_validate_json(stored) if stored else None


def register_baseline(job: Job, registry: Registry, dataset: Dataset, recipe: Recipe, *aliases: str) -> ModelVersion:
    """Train it on the whole log, as a champion would be."""
    assert dataset.health is not None
    measured, data = trained_baseline(job, dataset, recipe), dataset.log.record.data
    model = refit_winner(job, dataset, measured.model)
    objective, value = str(dataset.objective), measured.objective(dataset)
    record = Incumbent(recipe=measured.model.recipe, clicks=data.clicks, objective=objective, value=value)
    reason, fingerprint = "it is the baseline of an A/B test", fingerprint_of(dataset, record.recipe, model)
    description = f"**{recipe.name}**, the baseline of an A/B test, trained on {data.clicks:,} clicks."
    tags, health = {BASELINE_TAG: "true"}, dataset.health
    candidate = Candidate(
        model, fingerprint, record, tags, description, reason, health.hold, health, dataset.log, aliases
    )
    tracker = retried(Tracker.start)(registry.client, Job(job.study, job.workspace, command="baseline"), {})
    with tracker.closing():
        registered = register(job, registry, tracker, candidate)
    if registered.is_unfit or health.hold:
        raise InputError(f"The baseline cannot be tested: {health.hold or registered.champion['reason']}.")
    return registry.version(registered.champion["version"])
