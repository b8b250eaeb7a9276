"""Running a study without any server."""

import logging
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from pipeline.config.study_file import load_study
from pipeline.dataset.assembly import Dataset, prepare_data
from pipeline.dataset.periods import with_periods
from pipeline.evaluation.results import measure_all
from pipeline.features.stage import Features, build_features
from pipeline.fitting.plan import MethodChoice, plan_for
from pipeline.fitting.recipe import Incumbent
from pipeline.fitting.tuning import tune_methods
from pipeline.health.check import check_health
from pipeline.health.history import DataHistory, Vitals
from pipeline.scoring.products import fastest_products
from pipeline.selection import leaderboard
from pipeline.selection.outcome import Outcome, choose_champion
from pipeline.selection.reads import TestReads
from pipeline.storage.job import Job
from pipeline.storage.workspace import Workspace

# An override that adds CR in the paper's form.
PAPERS_CR = 'methods.cr-paper={method = "cr", direct_effect = "personal", strength = 1}'


def write_study(folder: Path, keys: dict, name: str = "study") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.toml"
    path.write_text(tomli_w.dumps(keys), encoding="utf-8")
    return path


def ready_to_train(job: Job) -> Dataset:
    """The dataset with the record of each period, for methods that read no feature."""
    return with_periods(job, prepare_data(job), Features())


@fastest_products()
def outcome_of(
    job: Job, methods: Sequence[str] | None = None, incumbent: Incumbent | None = None, reads: TestReads | None = None
) -> Outcome:
    """The steps of `flows.study_flow` up to the choice of champion."""
    dataset, recipe = prepare_data(job, incumbent.objective if incumbent else ""), incumbent and incumbent.recipe
    plan = plan_for(job.study, dataset, MethodChoice(methods), job.device)
    features = build_features(job, dataset.log, leaderboard.features_needed(dataset, plan, recipe))
    dataset = with_periods(job, dataset, features)
    past = incumbent and DataHistory(recent=(Vitals(clicks=incumbent.clicks),))
    dataset = dataset.with_health(check_health(job, dataset.log, features, past))
    tuning = tune_methods(job, dataset, plan.specs)
    runs = [leaderboard.train_method(job, dataset, tuning.tuned(spec)) for spec in plan.specs]
    leaderboard.require_a_model(runs)
    runs += [leaderboard.combine(job, dataset, label, settings, runs) for label, settings in plan.combiners.items()]
    rival = recipe and leaderboard.train_incumbent(job, dataset, plan, recipe, runs)
    board = leaderboard.leaderboard_of(plan, runs, rival)
    results = measure_all(job, dataset, [each.model for each in board.validation.values()])
    return choose_champion(job, results, board, incumbent, reads or TestReads())


def compare(
    study: Path, methods: Sequence[str] | None = None, overrides: Sequence[str] = (), device: str = "cpu"
) -> tuple[Outcome, dict[str, float]]:
    """A study up to its verdict, in a workspace beside it, and the seconds that each stage built now took."""
    logging.basicConfig(format="%(message)s")
    loaded = load_study(study, overrides)
    with Workspace.open(study.parent / "workspace").recording(loaded.name) as workspace:
        outcome = outcome_of(Job(loaded, workspace, device), methods)
        return outcome, {stage["name"]: stage["seconds"] for stage in workspace.stages_run() if not stage["reused"]}
