"""The second, short Prefect flow: bring the champion up to date with new rows and items, without training."""

from flows import tasks
from flows.mlflow import records, registration
from flows.mlflow.pruning import delete_old_refreshes
from flows.mlflow.refreshes import Lineage, lineages_of, refreshed_candidate
from flows.mlflow.registration import Registration
from flows.mlflow.registry import Registry
from flows.mlflow.store import open_store
from flows.mlflow.tags import DATA_TAG, FINGERPRINT_TAG
from flows.mlflow.version_files import mend
from flows.study_flow import alerting, tracking
from flows.summary import RefreshSummary, refresh_summary
from flows.task_graph import stage_task, task_graph
from pipeline.config import progress
from pipeline.dataset.packing import served_data
from pipeline.dataset.snapshot import Snapshot
from pipeline.health.check import Health
from pipeline.selection.refresh import RefreshRecord, refresh_model
from pipeline.storage.atomic import write_json
from pipeline.storage.cleaning import SUMMARY, forget_refreshes
from pipeline.storage.job import Job, registry_turn
from pipeline.storage.workspace import Stage


def refresh_champion(job: Job, *, server_stops: bool = False) -> RefreshSummary:
    """The body of the flow. With `server_stops`, it ends only when Prefect's server has recorded every task."""
    with alerting(job):
        with task_graph(None, server_stops=server_stops):
            summary = refresh_stages(job, Registry(open_store(job.workspace), job.study.name))
        if job.workspace.run:
            write_json(job.workspace.run / SUMMARY, summary)
        forget_refreshes(job.workspace, job.study.name)
    return summary


def refresh_stages(job: Job, registry: Registry) -> RefreshSummary:
    tables = tasks.ingest(job)
    today = tasks.read_clicks_and_features(job, tables)
    health = tasks.check_health(job, tables, today.features, records.history(registry))
    champion, *arms = lineages_of(registry)
    registered = _refreshed(job, registry, champion, today, health)
    findings = [*tasks.after_registering(job, registry, registered), *health.findings]
    for arm in arms:
        version = _refreshed(job, registry, arm, today, health).champion
        progress.steps.info(f"The experiment's {arm.aliases[0]} has version {version['version']}: {version['reason']}.")
    return refresh_summary(job, tables, findings, int(champion.trained.version), registered.champion)


def _refreshed(job: Job, registry: Registry, lineage: Lineage, today: Snapshot, health: Health) -> Registration:
    is_current = lineage.current.tags[DATA_TAG] == served_data(job.study, today)
    if is_current and not mend(registry.client, lineage.current, job.workspace):
        return registration.still_current(job, registry, lineage.record.recipe.name, lineage.current)
    return register(job, registry, lineage, today, health, update_model(job, registry, lineage, today))


@stage_task("Updating the model", after=[tasks.read_clicks_and_features])
def update_model(job: Job, registry: Registry, lineage: Lineage, today: Snapshot) -> Stage[RefreshRecord]:
    trained = lineage.trained
    mend(registry.client, trained, job.workspace)
    model = refresh_model(job, registry.load(int(trained.version)), trained.tags[FINGERPRINT_TAG], today)
    progress.steps.info(
        f"{model.record.new_users:,} users and {model.record.new_items:,} items are new to the trained model."
    )
    return model


@stage_task(after=[update_model, tasks.check_health])
def register(
    job: Job, registry: Registry, lineage: Lineage, today: Snapshot, health: Health, model: Stage[RefreshRecord]
) -> Registration:
    with tracking(job) as tracker:
        tracker.log_counts({f"data/{key}": value for key, value in today.tables.record.data.numbers.items()})
        tracker.log_health(health.findings)
        candidate = refreshed_candidate(lineage, today, health, model)
        registered = registration.register(job, registry, tracker, candidate)
    with registry_turn(job.workspace, registry.name):
        deleted = delete_old_refreshes(registry, job.study.refresh.keep)
    if deleted:
        progress.steps.info(f"Deleted the old refresh versions {', '.join(map(str, deleted))}.")
    return registered
