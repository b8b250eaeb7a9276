"""The second, short Prefect flow: bring the champion up to date with new rows and items, without training."""

import logging

from flows import tasks
from flows.mlflow import records, registration
from flows.mlflow.pruning import delete_old_refreshes
from flows.mlflow.refreshes import Lineage, lineage_of, refreshed_candidate
from flows.mlflow.registration import DATA_TAG, FINGERPRINT_TAG, Registration
from flows.mlflow.registry import Registry
from flows.mlflow.store import open_store
from flows.mlflow.version_files import mend
from flows.study_flow import alerting, tracking
from flows.summary import RefreshSummary, refresh_summary
from flows.task_graph import stage_task, task_graph
from pipeline.dataset.packing import served_data
from pipeline.dataset.snapshot import Snapshot
from pipeline.health.check import Health
from pipeline.selection.refresh import RefreshRecord, refresh_model
from pipeline.storage.atomic import write_json
from pipeline.storage.cleaning import SUMMARY, forget_refreshes
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage

log = logging.getLogger("recause")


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
    lineage = lineage_of(registry)
    tables = tasks.ingest(job)
    today = tasks.read_clicks_and_features(job, tables)
    health = tasks.check_health(job, tables, today.features, records.history(registry))
    is_current = lineage.champion.tags[DATA_TAG] == served_data(job.study, today)
    if is_current and not mend(registry.client, lineage.champion, job.workspace):
        registered = Registration.unchanged(lineage.record.recipe.name, lineage.champion)
    else:
        registered = register(job, registry, lineage, today, health, update_model(job, registry, lineage, today))
    findings = [*tasks.after_registering(job, registry, registered), *health.findings]
    return refresh_summary(job, tables, findings, int(lineage.trained.version), registered.champion)


@stage_task(after=[tasks.read_clicks_and_features])
def update_model(job: Job, registry: Registry, lineage: Lineage, today: Snapshot) -> Stage[RefreshRecord]:
    trained = lineage.trained
    mend(registry.client, trained, job.workspace)
    model = refresh_model(job, registry.load(int(trained.version)), trained.tags[FINGERPRINT_TAG], today)
    log.info(f"{model.record.new_users:,} users and {model.record.new_items:,} items are new to the trained model.")
    return model


@stage_task(after=[update_model, tasks.check_health])
def register(
    job: Job, registry: Registry, lineage: Lineage, today: Snapshot, health: Health, model: Stage[RefreshRecord]
) -> Registration:
    with tracking(job) as tracker:
        tracker.log_counts({f"data/{key}": value for key, value in today.tables.record.data.numbers.items()})
        tracker.log_health(health.findings)
        candidate = refreshed_candidate(lineage, today, health, model)
        registered = registration.register(registry, tracker, job.workspace, candidate)
    if deleted := delete_old_refreshes(registry, job.study.refresh.keep):
        log.info(f"Deleted the old refresh versions {', '.join(map(str, deleted))}.")
    return registered
