"""The tables, split, graph and features of a study, together: what every fit and measurement starts from."""

from dataclasses import dataclass, field, replace

from data_contracts.names import Parts, Views
from pipeline.config.profile import Profile
from pipeline.config.study import Study
from pipeline.features.sources import check_features
from pipeline.features.stage import Features
from pipeline.graph.stage import Graph, training_graph, whole_graph
from pipeline.ingest.tables import Tables, build_tables
from pipeline.metrics.objective import Objective, resolve_objective
from pipeline.splits.stage import Split, split_events
from pipeline.storage.job import Job


@dataclass(frozen=True)
class Dataset:
    """`graph` holds what is trained on: the training part, or the `whole` log in the refit's dataset."""

    tables: Tables
    split: Split
    graph: Graph
    profile: Profile
    objective: Objective
    warnings: tuple[str, ...]
    features: Features = field(default_factory=Features)
    whole: bool = False

    @property
    def fingerprint(self) -> str:
        return self.tables.digest("events", "users", "items", "item_traits", "randomised")

    def views(self, part: str) -> list[str]:
        """The views of a held-out part on which methods are compared."""
        return [view for view in self.split.record.part(part).views if view != Views.COLD]

    def with_features(self, features: Features) -> "Dataset":
        # What decoding found replaces what could be told from the files' names.
        stale = tuple(f"The feature '{name}' " for name in features.stages)
        warnings = [warning for warning in self.warnings if not warning.startswith(stale)]
        warnings += [stage.record.warning for stage in features.stages.values() if stage.record.warning]
        return replace(self, features=features, warnings=tuple(warnings))


def assemble(study: Study, split: Split, graph: Graph) -> Dataset:
    """The dataset, with no feature extracted yet. Raises if the data cannot give the objective or a feature."""
    tables = split.tables
    views = split.record.validation.views.keys() & split.record.test.views.keys()
    objective = resolve_objective(study.evaluation.objective, views)
    profile = _profile(study, tables, graph)
    warnings = [*_warnings(study, split, profile, views), *check_features(study, tables)]
    return Dataset(tables, split, graph, profile, objective, tuple(dict.fromkeys(warnings)))


def prepare_data(job: Job) -> Dataset:
    """Ingest, split and build the graph in one call, outside any flow."""
    split = split_events(job, build_tables(job))
    return assemble(job.study, split, training_graph(job, split))


def with_whole_log(job: Job, dataset: Dataset) -> Dataset:
    """The dataset of the refit, which trains on every event."""
    graph = whole_graph(job, dataset.tables)
    return replace(dataset, graph=graph, profile=_profile(job.study, dataset.tables, graph), whole=True)


def _profile(study: Study, tables: Tables, graph: Graph) -> Profile:
    pairs, read = graph.stage.record, tables.record
    return Profile(
        *read.sizes, pairs.clicks, pairs.engaged, pairs.likes, read.has_categories, study.feature_types, read.timed
    )


def _warnings(study: Study, split: Split, profile: Profile, views: set[str]) -> list[str]:
    tables, test = split.tables, split.record.part(Parts.TEST)
    warnings = list(tables.record.warnings)
    if rejected := tables.record.data.rejected:
        warnings.append(f"{rejected:,} rows were rejected, and are listed in {tables.table('rejected').name}.")
    if 2 * test.cold_users > test.users:
        warnings.append(
            f"{test.cold_users:,} of the {test.users:,} test users have no training clicks, "
            "so the headline metrics cover a minority of them."
        )
    sources = study.log.all_sources
    for key, count in (("engaged", profile.engaged), ("like", profile.likes)):
        if not count and any(getattr(source, key) for source in sources):
            warnings.append(f"No training row meets the `{key}` condition.")
    asked = {Views.SLATE: any(source.slate for source in sources), Views.RANDOMISED: study.randomised_log}
    for view in asked:
        if asked[view] and view not in views:
            warnings.append(f"The `{view}` view is empty in validation or in test, so it cannot be the objective.")
    return warnings
