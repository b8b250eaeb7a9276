"""Running a study without any server."""

import logging
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from pipeline.config.study_file import load_study
from pipeline.dataset.assembly import prepare_data
from pipeline.features.stage import with_features
from pipeline.fitting.plan import plan_methods
from pipeline.selection.leaderboard import features_needed, train_field
from pipeline.selection.outcome import Outcome, judge_field
from pipeline.storage.job import Job
from pipeline.storage.workspace import Workspace

# An override that adds CR under the paper's loss alone.
PAPERS_CR = 'methods.cr-paper={method = "cr", gate_penalty = 0}'


def write_study(folder: Path, keys: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "study.toml"
    path.write_text(tomli_w.dumps(keys), encoding="utf-8")
    return path


def compare(
    study: Path, methods: Sequence[str] | None = None, overrides: Sequence[str] = (), device: str = "cpu"
) -> tuple[Outcome, dict[str, float]]:
    """A study up to its verdict, in a workspace beside it, and the seconds that each stage built now took."""
    logging.basicConfig(format="%(message)s")
    loaded = load_study(study, overrides)
    with Workspace.open(study.parent / "workspace").recording(loaded.name) as workspace:
        job = Job(loaded, workspace, device)
        dataset = prepare_data(job)
        plan = plan_methods(loaded, dataset.profile, methods)
        dataset = with_features(job, dataset, features_needed(dataset, plan, None))
        outcome = judge_field(job, dataset, train_field(job, dataset, plan))
        return outcome, {stage["name"]: stage["seconds"] for stage in workspace.stages_run() if not stage["reused"]}
