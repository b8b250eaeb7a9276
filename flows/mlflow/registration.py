"""The last stage of a run or a refresh: a new version, and the alias if it has earned it."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow import records
from flows.mlflow.aliases import move, note_newest, notice_moves
from flows.mlflow.model_files import load_recommender, verify_model
from flows.mlflow.registry import ALIAS, Registry
from flows.mlflow.retries import retried
from flows.mlflow.steering import CLICKS_TAG, STOCK_TAG, Steering
from flows.mlflow.tags import (
    BROKEN_TAG,
    DATA_TAG,
    FINGERPRINT_TAG,
    HISTORY_TAG,
    READ_TAG,
    RECIPE_TAG,
    REFRESH_TAG,
    origin_of,
)
from flows.mlflow.tracking import Tracker, metric_key
from flows.mlflow.version_files import MODEL, mend, sound_files, upload
from pipeline.config.findings import Finding
from pipeline.config.wording import figure
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.recipe import Incumbent, Recipe
from pipeline.health.check import Health
from pipeline.health.stock import stock_is_sound
from pipeline.ingest.tables import Tables, servable_ids
from pipeline.report.page import FILE_NAME as REPORT
from pipeline.report.standing import Standing, Version
from pipeline.selection.lists import fault_in_lists
from pipeline.selection.outcome import Outcome
from pipeline.selection.refit import ModelRecord
from pipeline.storage.digests import digest_of
from pipeline.storage.job import Job, registry_turn
from pipeline.storage.workspace import Stage, Workspace


class Champion(TypedDict):
    """`version` holds this run's winner, and `promoted` says whether this run moved the alias to it."""

    method: str
    version: int
    promoted: bool
    reason: str


class Registration(NamedTuple):
    """Someone should be told of a version that `is_held` back from its alias. One that `is_unfit` gave bad lists."""

    champion: Champion
    is_held: bool = False
    is_unfit: bool = False


@dataclass(frozen=True)
class Candidate:
    """A model to register. With a `hold`, which says why, its `aliases` do not move to it.

    The history in `health` is stored with it for later checks, and `tables` are those of the data that it serves.
    """

    model: Stage[ModelRecord]
    fingerprint: str
    record: Incumbent
    tags: dict[str, str]
    description: str
    reason: str
    hold: str | None
    health: Health
    tables: Tables
    aliases: tuple[str, ...] = (ALIAS,)


@retried
def register(job: Job, registry: Registry, tracker: Tracker, candidate: Candidate) -> Registration:
    """Safe to call again at any point: a version is found by its fingerprint before one is made."""
    with registry_turn(job.workspace, registry.name):
        client, method = registry.client, candidate.record.recipe.name
        usable = (each for each in registry.versions() if BROKEN_TAG not in each.tags)
        same = [each for each in usable if each.tags.get(FINGERPRINT_TAG) == candidate.fingerprint]
        sound = next((each for each in same if not mend(client, each, job.workspace, candidate.model.folder)), None)
        aliases = notice_moves(registry).aliases
        if sound and all(aliases.get(alias) == int(sound.version) for alias in candidate.aliases):
            return still_current(job, registry, method, sound)

        # Fetched again, since a repair changes its tags.
        version = registry.version(int((sound or _create_version(registry, tracker, candidate)).version))
        fault, past, steering = _fault(registry, version, candidate), records.history(registry), notice_moves(registry)
        holds = [_held_by_hand(steering, version, candidate), candidate.hold, fault]
        hold = "; ".join(filter(None, [*holds, _stands_aside(registry, steering, candidate)]))
        is_promoted = not hold and ALIAS in candidate.aliases
        tags = {
            "promoted": str(is_promoted).lower(),
            "reason": hold or candidate.reason,
            READ_TAG: job.started.isoformat(),
        }
        for key, value in (tags | {HISTORY_TAG: candidate.health.history.model_dump_json()}).items():
            client.set_model_version_tag(registry.name, version.version, key, value)
        for alias in () if hold else candidate.aliases:
            move(registry, alias, int(version.version))
        if not (fault or steering.is_frozen or candidate.fingerprint in steering.barred):
            if not candidate.hold:
                note_newest(registry, CLICKS_TAG, registry.version(int(version.version)))
            if not candidate.hold or stock_is_sound(candidate.health.findings, candidate.tables, past):
                note_newest(registry, STOCK_TAG, registry.version(int(version.version)))
    stored = Champion(method=method, version=int(version.version), promoted=is_promoted, reason=tags["reason"])
    return Registration(stored, any(holds), bool(fault))


@retried
def still_current(job: Job, registry: Registry, method: str, version: ModelVersion) -> Registration:
    """Note that the study's files hold what this version has, so that any other news is older."""
    registry.client.set_model_version_tag(registry.name, version.version, READ_TAG, job.started.isoformat())
    for tag in (CLICKS_TAG, STOCK_TAG):
        note_newest(registry, tag, registry.version(int(version.version)))
    reason = "nothing has changed since this version was registered"
    return Registration(Champion(method=method, version=int(version.version), promoted=False, reason=reason))


def _fault(registry: Registry, version: ModelVersion, candidate: Candidate) -> str | None:
    with sound_files(registry.client, version) as folder:
        try:
            verify_model(folder, candidate.model.folder)
            fault = fault_in_lists(load_recommender(folder), servable_ids(candidate.tables))
        except Exception as error:
            registry.client.set_model_version_tag(registry.name, version.version, BROKEN_TAG, str(error)[:500])
            raise
    return fault and f"the new model is unfit to serve: {fault}"


def _held_by_hand(steering: Steering, version: ModelVersion, candidate: Candidate) -> str | None:
    if ALIAS in candidate.aliases and (steering.is_frozen if REFRESH_TAG in candidate.tags else steering.is_pinned):
        return f"the alias is pinned to version {steering.champion}{', which is frozen' * steering.is_frozen}"
    if candidate.fingerprint in steering.barred:
        return f"version {version.version} was rolled back, and returns only if you promote it"
    return None


def _stands_aside(registry: Registry, steering: Steering, candidate: Candidate) -> str | None:
    """Why it gets no alias though nothing is wrong."""
    if REFRESH_TAG not in candidate.tags:
        return "an A/B test is running, and its arms stay as they are" if steering.experiment else None
    holders = (registry.find(steering.aliases.get(alias)) for alias in candidate.aliases)
    if any(each is None or origin_of(each) != int(candidate.tags[REFRESH_TAG]) for each in holders):
        return "another model got the alias while this refresh was being made"
    return None


@retried
def champions_damage(registry: Registry, workspace: Workspace) -> list[Finding]:
    """Repair the champion if it is damaged, and give a severe finding if it cannot be."""
    champion = registry.champion()
    damage = champion and mend(registry.client, champion, workspace)
    clause = f"the champion cannot be served or repaired, so promote another version. {damage}"
    return [Finding.of("champion", clause, severe=True)] if damage else []


def fingerprint_of(dataset: Dataset, recipe: Recipe, model: Stage[ModelRecord]) -> str:
    return digest_of([dataset.fingerprint, recipe.substance, model.digest(), str(dataset.objective)])


def winner_of(outcome: Outcome, model: Stage[ModelRecord], tracker: Tracker, decision: str) -> Candidate:
    """The candidate of a run: its winner, refitted. Its description opens with the `decision`."""
    dataset, winner, data = outcome.dataset, outcome.winner, outcome.dataset.log.record.data
    fingerprint = fingerprint_of(dataset, winner.recipe, model)
    value = outcome.leaderboard.validation[winner.name].objective(dataset)
    record = Incumbent(recipe=winner.recipe, clicks=data.clicks, objective=str(dataset.objective), value=value)
    tested = outcome.test[winner.name]
    results = [row for headline in outcome.headlines.items() if (row := tested.find(*headline))]
    metrics = ", ".join(f"{row['view']} {row['metric']} {figure(row['value'])}" for row in results)
    formula = "" if winner.formula() == winner.name else f" ({winner.formula()})"
    description = (
        f"{decision}\n\n**{winner.name}**{formula}, "
        f"refitted on {data.clicks:,} clicks without repeats, by {data.users:,} users. "
        f"Measured on test before the refit: {metrics}. "
        f"[Read the report]({tracker.report_route})."
    )
    tags = {"data_fingerprint": dataset.fingerprint, "report": f"{tracker.artifacts}/{REPORT}"}
    tags |= {metric_key("before_refit", row): f"{row['value']:.6f}" for row in results}
    assert dataset.health is not None
    reason, hold = outcome.choice.reason, outcome.choice.hold
    return Candidate(model, fingerprint, record, tags, description, reason, hold, dataset.health, dataset.log)


@retried
def advise_again(registry: Registry, version: int, decision: str) -> None:
    """Replace the advice at the top of a version's description."""
    about = (registry.version(version).description or "").rpartition("\n\n")[2]
    registry.client.update_model_version(registry.name, str(version), f"{decision}\n\n{about}")


@retried
def standing_of(registry: Registry, candidate: Candidate, champion: Champion, previous: Version | None) -> Standing:
    """Where a candidate stands now that it has been registered as `champion`."""
    steering, new = Steering.of(registry), Version(champion["version"], candidate.record)
    arms = {number: arm for arm, number in steering.arms.items() if number and steering.experiment}
    return Standing(new, previous, steering.champion, champion["reason"], bool(arms), arms.get(new.number))


def _create_version(registry: Registry, tracker: Tracker, candidate: Candidate) -> ModelVersion:
    client, name = registry.client, registry.name
    files = upload(client, tracker.run, candidate.model.folder)
    if registry.model() is None:
        client.create_registered_model(name, description=f"Recommenders from the recause study '{name}'.")
    tags = candidate.tags | files | {"method": candidate.record.recipe.name, FINGERPRINT_TAG: candidate.fingerprint}
    tags |= {DATA_TAG: candidate.model.record.data, RECIPE_TAG: candidate.record.model_dump_json()}
    source = f"{tracker.artifacts}/{MODEL}"
    return client.create_model_version(name, source, tracker.run, tags=tags, description=candidate.description)
