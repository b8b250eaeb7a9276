"""A study's data, read and split: the stages that everything after them starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pipeline.config.profile import FeatureType, Profile
from pipeline.features.sources import check_features
from pipeline.graph.stage import build_graph
from pipeline.ingest.tables import build_tables, sizes_of
from pipeline.metrics.objective import Objective, resolve_objective
from pipeline.splits.stage import split_events
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage


@dataclass(frozen=True)
class Dataset:
    """`graph` holds what is trained on: the training part, or the `whole` log in the refit's dataset."""

    tables: Stage
    split: Stage
    graph: Stage
    profile: Profile
    objective: Objective
    warnings: tuple[str, ...]
    features: Mapping[str, Stage] = field(default_factory=dict)
    whole: bool = False

    @property
    def events(self) -> tuple[Stage, str]:
        """The stage and table of the events behind `graph`."""
        return (self.tables, "events") if self.whole else (self.split, "train")

    @property
    def fingerprint(self) -> str:
        return self.tables.digest("events", "users", "items", "item_traits", "randomised")

    def views(self, part: str) -> list[str]:
        return [view for view in self.split.facts[part]["views"] if view != "cold"]


def prepare_data(job: Job) -> Dataset:
    """Ingest, split and build the graph. Every mistake in the data surfaces here."""
    tables = build_tables(job)
    split = split_events(job, tables)
    graph = build_graph(job, split, "train", sizes_of(tables))
    features = {name: FeatureType(spec.kind, spec.role) for name, spec in job.study.features.items()}
    profile = Profile(
        *sizes_of(tables), **graph.facts, has_categories=tables.facts["has_categories"], features=features
    )
    views = split.facts["validation"]["views"].keys() & split.facts["test"]["views"].keys()
    objective = resolve_objective(job.study.evaluation.objective, views)
    warnings = [*_warnings(job, tables, split, profile, views), *check_features(job.study, tables)]
    return Dataset(tables, split, graph, profile, objective, tuple(dict.fromkeys(warnings)))


def with_whole_log(job: Job, dataset: Dataset) -> Dataset:
    graph = build_graph(job, dataset.tables, "events", sizes_of(dataset.tables), "graph:all")
    return replace(dataset, graph=graph, profile=replace(dataset.profile, **graph.facts), whole=True)


def _warnings(job: Job, tables: Stage, split: Stage, profile: Profile, views: set[str]) -> list[str]:
    warnings = list(tables.facts["warnings"])
    if rejected := tables.facts["data"]["rejected"]:
        warnings.append(f"{rejected:,} rows were rejected, and are listed in {tables.table('rejected').name}.")
    test = split.facts["test"]
    if 2 * test["cold_users"] > test["users"]:
        warnings.append(
            f"{test['cold_users']:,} of the {test['users']:,} test users have no training clicks, "
            "so the headline figures cover a minority of them."
        )
    sources = job.study.log.all_sources
    for key, count in (("engaged", profile.engaged), ("like", profile.likes)):
        if not count and any(getattr(source, key) for source in sources):
            warnings.append(f"No training row meets the `{key}` condition.")
    for view, asked in (("slate", any(source.slate for source in sources)), ("randomised", job.study.randomised_log)):
        if asked and view not in views:
            warnings.append(f"The `{view}` view is empty in validation or in test, so it cannot be the objective.")
    return warnings
