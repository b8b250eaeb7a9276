"""A/B tests from start to end: by hand with `recause experiment`, or by runs under [promotion] mode = "test"."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow import baselines, experiments, records
from flows.mlflow.aliases import notice_moves
from flows.mlflow.registration import Candidate, Registration, register
from flows.mlflow.registry import ALIAS, Registry, open_registry, turn_to_change
from flows.mlflow.steering import Steering
from flows.mlflow.tracking import Tracker
from pipeline.config import progress
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.config.study_file import load_study
from pipeline.config.wording import per_cent
from pipeline.experiments.design import CHALLENGER, CONTROL, Design, Measure
from pipeline.experiments.reading import measures_of, read_experiment
from pipeline.experiments.result import ExperimentResult
from pipeline.fitting.recipe import Incumbent
from pipeline.selection.baseline import baseline_recipe, dataset_for
from pipeline.selection.outcome import Outcome
from pipeline.storage.job import Job, open_job, registry_turn
from pipeline.storage.workspace import Workspace
from pipeline.training.device import choose_device


class Arms(NamedTuple):
    """Each arm is a version's number or "baseline". None is the default."""

    control: int | str | None
    challenger: int | str
    share: float
    measure: Measure | None


def start(name: str, workspace: str | Path, arms: Arms, study_file: str | None = None) -> dict[str, Any]:
    if not 0 < arms.share < 1:
        raise InputError("--share must leave some users in each arm.")
    registry = open_registry(name, workspace)
    champion, last = experiments.require_room(registry).champion, baselines.last_run(registry)
    study = load_study(study_file) if study_file else Study.parse(last.study, "") if last and last.study else None
    if study and study.name != name:
        raise InputError(f"That study is named '{study.name}', and not '{name}'.")
    if study and arms.measure and arms.measure not in measures_of(study):
        raise InputError(f"--measure {arms.measure} needs `{arms.measure.removesuffix('s')}` under [log].")

    def version(arm: int | str) -> ModelVersion:
        if isinstance(arm, int):
            return registry.tried(arm)
        if last is None:
            raise InputError(f"No run of '{name}' has noted its baseline yet. Run the study, or name a version.")
        opened = Workspace.open(workspace)
        located = study if study and study_file else last.study_in(opened)
        with open_job(located, opened, choose_device("auto"), "baseline") as job:
            dataset = dataset_for(job, last.baseline, last.objective, records.history(registry))
            return baselines.register_baseline(job, registry, dataset, last.baseline)

    # A version that does not exist is refused before any baseline is trained.
    control, challenger = wanted = arms.control or champion or 0, arms.challenger
    versions = {arm: version(arm) for arm in sorted(set(wanted), key=lambda each: isinstance(each, str))}
    with turn_to_change(name, workspace):
        measure = arms.measure or _usual_measure(study)
        design = experiments.start(registry, versions[control], versions[challenger], arms.share, measure)
    advice = "Servers pick it up within seconds. They need --log, and the study needs that folder under [served]."
    return {"name": name, **design.model_dump(mode="json", exclude={"format"}), "sentences": [_started(design), advice]}


def read(job: Job, registry: Registry, design: Design, alert: Callable[[str], None]) -> ExperimentResult:
    """Work out the result and store it. A new outcome raises an alert."""
    result, before = read_experiment(job, design), experiments.last_result(registry, design)
    experiments.note_result(registry, result)
    if result.outcome not in ("undecided", before and before.outcome):
        alert(" ".join(result.sentences))
    return result


def stop(name: str, workspace: str | Path, *, promote: bool) -> dict[str, Any]:
    registry = open_registry(name, workspace)
    with turn_to_change(name, workspace):
        if (design := (steering := notice_moves(registry)).experiment) is None:
            raise InputError(f"'{name}' has no experiment running.")
        if (promoted := steering.arms[CHALLENGER] if promote else None) is None and promote:
            raise InputError("The alias `challenger` has been removed, so there is nothing to promote.")
        if promoted:
            registry.tried(promoted)
        experiments.stop(registry, design, promoted)
    result, champion = experiments.last_result(registry, design), Steering.of(registry).champion
    outcome = result.outcome if result else "undecided"
    sentences = [f"The A/B test has stopped, and version {champion} is the champion."]
    if promote and outcome != "won":
        state = f"was {outcome} when it was last read" if result else "was never read, and so is undecided"
        sentences.append(f"The test {state}. It has not shown the challenger to be better.")
    elif outcome == "won" and not promote:
        sentences.append(f"The challenger had won. To serve it, promote version {steering.arms[CHALLENGER]}.")
    return {"name": name, "outcome": outcome, "promoted": promote, "version": champion, "sentences": sentences}


def follow_up(job: Job, registry: Registry, design: Design, alert: Callable[[str], None]) -> ExperimentResult:
    """A run reads the test. Under mode = "test" it also ends one that is decided or too old."""
    result, rules = read(job, registry, design, alert), job.study.promotion
    is_over = datetime.now(UTC) - design.started > timedelta(days=rules.max_days)
    if rules.mode != "test" or not (is_over or result.outcome in ("won", "lost")):
        return result
    with registry_turn(job.workspace, registry.name):
        if (steering := notice_moves(registry)).experiment == design:
            winner = {"won": CHALLENGER, "lost": CONTROL}.get(result.outcome)
            experiments.stop(registry, design, None if steering.is_pinned else steering.arms.get(winner or ""))
    result = result.model_copy(update={"stopped": datetime.now(UTC), "days_left": None})
    experiments.note_result(registry, result)
    if result.outcome not in ("won", "lost"):
        alert(f"It has run for max_days = {rules.max_days:g}. {' '.join(result.sentences)}")
    return result


def register_or_test(
    job: Job, registry: Registry, tracker: Tracker, outcome: Outcome, candidate: Candidate, advice: str
) -> Registration:
    """Register a run's winner. Under mode = "test", one that needs a test becomes a challenger.

    Its control is the champion. The champion's own recipe, and a first winner, are tested against the baseline, which
    in the second case is the champion meanwhile.
    """
    incumbent, steering, baseline = records.incumbent(registry), Steering.of(registry), baseline_recipe(outcome)
    is_new = incumbent is not None and outcome.choice.winner != outcome.leaderboard.incumbent
    is_free = job.study.promotion.mode == "test" and not (candidate.hold or steering.experiment or steering.is_pinned)
    is_tested = is_free and _needs_a_test(advice, candidate.record.recipe.kind, baseline.kind, incumbent, is_new)
    reason, aliases = "it is the challenger of an A/B test", (ALIAS,) if incumbent and not is_new else ()
    registered = register(
        job, registry, tracker, replace(candidate, reason=reason, aliases=aliases) if is_tested else candidate
    )
    baselines.note_run(job, registry, baseline, str(outcome.dataset.objective))
    if not is_tested or registered.is_held:
        return registered
    first = () if incumbent else (ALIAS,)
    control = (
        registry.champion() if is_new else baselines.register_baseline(job, registry, outcome.dataset, baseline, *first)
    )
    assert control is not None
    with registry_turn(job.workspace, registry.name):
        challenger = registry.version(registered.champion["version"])
        design = experiments.start(registry, control, challenger, share=0.5, measure=_usual_measure(job.study))
    progress.results.info(_started(design))
    experiments.note_result(registry, read_experiment(job, design))
    return registered._replace(champion={**registered.champion, "reason": reason})


def _needs_a_test(advice: str, winner: str, baseline: str, incumbent: Incumbent | None, is_new: bool) -> bool:
    """`winner` and `baseline` are kinds of recipe. A champion that won a test is replaced only by another."""
    tested = incumbent.tested_against if incumbent else ()
    if incumbent and is_new:
        return (advice == "test" or bool(incumbent.beat)) and winner not in tested
    return advice == "test" and baseline not in (winner, *tested)


def _usual_measure(study: Study | None) -> Measure:
    return "likes" if study and "likes" in measures_of(study) else "clicks"


def _started(design: Design) -> str:
    challenger, control = (f"{arm.method} (version {arm.version})" for arm in (design.challenger, design.control))
    split = f"{per_cent(design.share)} of the users get {challenger}, and the rest {control}"
    return f"An A/B test has started: {split}. {design.measure.capitalize()} per user will decide."
