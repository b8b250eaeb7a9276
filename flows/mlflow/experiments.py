"""An A/B test's last result, as the registry keeps it and as MLflow shows it."""

from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.tags import EXPERIMENT_RESULT_TAG, EXPERIMENT_TAG
from pipeline.experiments.design import Design
from pipeline.experiments.result import ExperimentResult


@retried
def last_result(registry: Registry, design: Design) -> ExperimentResult | None:
    """Return what this experiment showed when it was last read, or None if it never was."""
    stored = registry.tags().get(EXPERIMENT_RESULT_TAG)
    if stored is None:
        return None
    result = ExperimentResult.model_validate_json(stored)
    return result if result.id == design.id else None


@retried
def note_result(registry: Registry, result: ExperimentResult) -> None:
    """Keep it for later commands, and show it as an MLflow run of its own, with a step for each hour."""
    registry.set_tag(EXPERIMENT_RESULT_TAG, result.model_dump_json())
    client = registry.client
    study = client.get_experiment_by_name(registry.name)
    if study is None or study.lifecycle_stage != "active":
        return

    runs = client.search_runs([study.experiment_id], f"tags.`{EXPERIMENT_TAG}` = '{result.id}'")
    if runs:
        run_id = runs[0].info.run_id
    else:
        name = f"{registry.name} A/B test {result.started:%Y-%m-%d %H:%M}"
        run_id = client.create_run(study.experiment_id, tags={EXPERIMENT_TAG: result.id}, run_name=name).info.run_id

    figures = {f"users/{name}": float(arm.users) for name, arm in result.arms.items()}
    for measure, change in result.changes.items():
        figures |= {f"{measure}/{key}": value for key, value in change if value is not None}
    for key, value in figures.items():
        client.log_metric(run_id, key, value, step=int(24 * result.days))
    client.set_tag(run_id, "outcome", result.outcome)
    client.set_tag(run_id, "mlflow.note.content", "\n\n".join(result.sentences))
    client.set_terminated(run_id)
