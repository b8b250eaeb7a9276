"""An A/B test in the registry: starting it, keeping its result, and stopping it."""

from typing import Literal

from mlflow.entities.model_registry import ModelVersion
from pydantic import TypeAdapter

from flows.mlflow.aliases import end_experiment, move, notice_moves
from flows.mlflow.registry import ALIAS, Registry
from flows.mlflow.retries import retried
from flows.mlflow.steering import EXPERIMENT_TAG, Steering
from flows.mlflow.tags import RECIPE_TAG, origin_of
from pipeline.config.errors import InputError
from pipeline.experiments.design import CHALLENGER, CONTROL, Arm, Design, Measure
from pipeline.experiments.result import ExperimentResult
from pipeline.fitting.recipe import Incumbent
from pipeline.storage.workspace import Record

_RESULT_TAG, _PAIRS_TAG = "recause.experiment.result", "recause.experiment.pairs"
_MOST_PAIRS = 50


class TestedPair(Record):
    """The kinds of recipe in a finished test, and the one that won it, if any."""

    format: Literal[1] = 1
    kinds: tuple[str, str]
    winner: str | None


_PAIRS = TypeAdapter(list[TestedPair])


def require_room(registry: Registry) -> Steering:
    """The steering, if an experiment may start."""
    steering = notice_moves(registry)
    if steering.champion is None:
        raise InputError(f"'{registry.name}' has no champion. Run its study, or promote a version.")
    if steering.experiment:
        raise InputError(f"'{registry.name}' has an experiment already. End it with `recause experiment stop`.")
    if steering.is_frozen:
        raise InputError("The champion is frozen, so the arms would not stay equally fresh. Unpin it first.")
    return steering


def start(
    registry: Registry, control: ModelVersion, challenger: ModelVersion, share: float, measure: Measure
) -> Design:
    if origin_of(control) == origin_of(challenger):
        raise InputError(f"Both arms would be the model that was trained as version {origin_of(control)}.")
    design = Design(control=_arm(control), challenger=_arm(challenger), share=share, measure=measure)
    _record(registry, require_room(registry), design)
    return design


@retried
def _record(registry: Registry, steering: Steering, design: Design) -> None:
    """The design comes last, since servers go by it."""
    move(registry, CHALLENGER, design.challenger.version)
    if design.control.version != steering.champion:
        move(registry, CONTROL, design.control.version)
    elif CONTROL in Steering.of(registry).aliases:
        registry.client.delete_registered_model_alias(registry.name, CONTROL)
    registry.set_tag(EXPERIMENT_TAG, design.model_dump_json())


@retried
def stop(registry: Registry, design: Design, promoted: int | None) -> None:
    """End the experiment. The version that is `promoted`, if any, becomes the champion."""
    steering, result = Steering.of(registry), last_result(registry, design)
    winner = {"won": design.challenger.kind, "lost": design.control.kind}.get(result.outcome if result else "")
    pair = TestedPair(kinds=(design.control.kind, design.challenger.kind), winner=winner)
    others = [each for each in tested_pairs(registry) if set(each.kinds) != set(pair.kinds)]
    registry.set_tag(_PAIRS_TAG, _PAIRS.dump_json([*others, pair][-_MOST_PAIRS:]).decode())
    # It ends first, or the control's users would for a moment be counted with the challenger's model.
    end_experiment(registry, steering)
    if promoted:
        move(registry, ALIAS, promoted)


def tested_pairs(registry: Registry) -> list[TestedPair]:
    return _PAIRS.validate_json(Steering.of(registry).tags.get(_PAIRS_TAG, "[]"))


def last_result(registry: Registry, design: Design) -> ExperimentResult | None:
    stored = Steering.of(registry).tags.get(_RESULT_TAG)
    result = ExperimentResult.model_validate_json(stored) if stored else None
    return result if result and result.id == design.id else None


@retried
def note_result(registry: Registry, result: ExperimentResult) -> None:
    """Keep it for later commands, and show it as an MLflow run of its own, with a step for each hour."""
    client, experiment = registry.client, registry.client.get_experiment_by_name(registry.name)
    registry.set_tag(_RESULT_TAG, result.model_dump_json())
    if experiment is None or experiment.lifecycle_stage != "active":
        return
    found = client.search_runs([experiment.experiment_id], f"tags.`{EXPERIMENT_TAG}` = '{result.id}'")
    name, tags = f"{registry.name} A/B test {result.started:%Y-%m-%d %H:%M}", {EXPERIMENT_TAG: result.id}
    run = (found[0] if found else client.create_run(experiment.experiment_id, tags=tags, run_name=name)).info.run_id
    figures = {f"users/{arm}": float(each.users) for arm, each in result.arms.items()}
    for measure, each in result.changes.items():
        figures |= {f"{measure}/{key}": value for key, value in each if value is not None}
    for key, value in figures.items():
        client.log_metric(run, key, value, step=int(24 * result.days))
    client.set_tag(run, "outcome", result.outcome)
    client.set_tag(run, "mlflow.note.content", "\n\n".join(result.sentences))
    client.set_terminated(run)


def _arm(version: ModelVersion) -> Arm:
    if RECIPE_TAG not in version.tags:
        raise InputError(f"Version {version.version} was not made by recause.")
    recipe = Incumbent.model_validate_json(version.tags[RECIPE_TAG]).recipe
    return Arm(version=int(version.version), method=recipe.name, kind=recipe.kind)
