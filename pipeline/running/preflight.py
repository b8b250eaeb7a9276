"""Finding a study's mistakes before a run starts, without doing the run's work."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from data_contracts import Col, Views, schemas, store
from pipeline.config.errors import InputError
from pipeline.config.input_files import Source
from pipeline.config.profile import Profile
from pipeline.config.study import Study
from pipeline.config.study_settings import SplitChoice
from pipeline.dataset.assembly import prepare_data
from pipeline.features.gathering import check_features, gather_for_items
from pipeline.fitting.plan import MethodChoice, plan_methods
from pipeline.ingest.attributes import read_users, users_without_a_row
from pipeline.ingest.catalogue import catalogue
from pipeline.ingest.item_file import read_item_file
from pipeline.ingest.log_file import FileRecord, ingest_stages, read_source
from pipeline.ingest.partitions import Partitions
from pipeline.ingest.tables import build_tables
from pipeline.ingest.unbiased import read_truth
from pipeline.metrics.objective import parse_objective
from pipeline.reading.sample import sampled
from pipeline.sources.file_stages import local_files
from pipeline.sources.listing import list_files
from pipeline.sources.remote import Remote
from pipeline.splits.holdout import read_cuts
from pipeline.storage.workspace import Workspace

# How many rows of a remote file are tried.
_REMOTE_SAMPLE_ROWS = 100_000


def preflight(study: Study, workspace: Workspace, choice: MethodChoice | None, kept: SplitChoice | None = None) -> None:
    """Try the study on the first rows of its log. If anything looks wrong there, check it on all the data.

    So a sample that is unlike the rest costs time and never stops a run, and every error is the same as
    `recause check` would give.

    Args:
        choice: The methods to run, or None for a refresh, which trains no method and needs only the tables.
        kept: The champion's hold-out and `exclude`, or None if no champion is known.

    Raises:
        InputError: The study cannot be run on the whole of its data.
    """
    with TemporaryDirectory() as scratch, suppress(InputError):
        _try_on_sample(study, workspace, choice, Path(scratch))
        return
    if choice is None:
        tables = build_tables(study, workspace)
        check_features(study, workspace, tables)
    else:
        dataset = prepare_data(study, workspace, kept=kept)
        plan_methods(study, dataset.profile, choice)


def _try_on_sample(study: Study, workspace: Workspace, choice: MethodChoice | None, scratch: Path) -> None:
    """Read a little of every file, and plan a run on that. Only the errors that this raises matter."""
    samples = []
    for number, source in enumerate(study.log.all_sources):
        samples.append(_sample_source(study, workspace, source, scratch / f"log-{number}"))
    rows = pl.concat(samples)
    if not rows[Col.CLICK].any():
        raise InputError("The sample has no clicks.")

    _try_other_files(study, workspace, rows, scratch)
    if study.split.cuts:
        read_cuts(study.split, study.log.timezone)
    items = catalogue(study, read_item_file(study, workspace), rows[Col.ITEM_ID].unique()).items
    item_ids = items[Col.ITEM_ID].to_list()
    for name in study.features:
        gather_for_items(study, workspace, name, item_ids)
    if choice is None:
        return

    profile = _profile_of_sample(study, rows, len(item_ids))
    if study.evaluation.objective:
        views = _possible_views(study, rows, profile)
        parse_objective(study.evaluation.objective, views, has_values=study.has_values)
    plan_methods(study, profile, choice)


def _try_other_files(study: Study, workspace: Workspace, log_rows: pl.DataFrame, scratch: Path) -> None:
    """Read the randomised log, the simulator's truth and the user file, if the study has them."""
    if study.randomised_source:
        _sample_source(study, workspace, study.randomised_source, scratch / "randomised")
    if study.truth:
        truth_files = list(local_files(study, workspace, study.truth))
        read_truth(study, workspace, sampled(study.truth, truth_files[:1], scratch / "truth"))
    if study.users:
        user_attributes, _, _ = read_users(study, workspace, study.users)
        users_without_a_row(user_attributes, log_rows[Col.USER_ID].unique())


def _profile_of_sample(study: Study, rows: pl.DataFrame, item_count: int) -> Profile:
    """Return a rough profile. It counts rows, whereas a real run counts the distinct pairs in training."""
    clicks = rows.filter(Col.CLICK)
    return Profile(
        users=rows[Col.USER_ID].n_unique(),
        items=item_count,
        clicks=len(clicks),
        engaged=int(clicks[Col.ENGAGED].sum()),
        likes=int(clicks[Col.LIKE].sum()),
        has_categories=bool(study.items and study.items.category),
        features=study.feature_types,
        timed=rows[Col.TIME].count() > 0,
        non_clicks=len(rows) - len(clicks),
        has_propensities=study.has_propensities,
        ordered=study.may_have_order,
        sessions=study.has_sessions,  # A count of 0 or 1 is enough to plan the methods.
    )


def _possible_views(study: Study, rows: pl.DataFrame, profile: Profile) -> list[str]:
    """Return the views that a split of data like this sample could have."""
    has_mixed_likes = 0 < profile.likes < profile.clicks
    has_mixed_engagement = 0 < profile.engaged < profile.clicks
    has_slates = rows[Col.SLATE_ID].count() > 0
    is_possible = {
        Views.NATURAL: study.holdout != "intervened",
        Views.BALANCED: True,
        Views.LIKED: profile.likes > 0,
        Views.POST_CLICK: has_mixed_likes or has_mixed_engagement,
        Views.SLATE: has_slates and profile.non_clicks > 0,
        Views.NEXT: study.may_have_order,
        Views.BASKET: study.has_sessions,
        Views.RANDOMISED: study.randomised_source is not None,
        Views.OFF_POLICY: study.has_propensities,
    }
    return [view for view in is_possible if is_possible[view]]


def _sample_source(study: Study, workspace: Workspace, source: Source, scratch: Path) -> pl.DataFrame:
    """Return some rows of the source's newest file, and of its first file if both are local.

    The first file is skipped under a `window`, since the run itself may never open it.
    """
    names = list_files(source, study.folder)
    newest = Partitions(names).newest
    if isinstance(newest, Remote):
        rows = _sample_remote_file(study, workspace, source, newest, names[newest])
    else:
        first = next(iter(names))
        files = [newest]
        if isinstance(first, Path) and not study.log.window:
            files = [first, newest]
        rows = _sample_local_files(study, source, files, scratch)
    return rows.select(list(schemas.required_types(schemas.SOURCE_ROWS)))


def _sample_remote_file(study: Study, workspace: Workspace, source: Source, file: Remote, name: str) -> pl.DataFrame:
    # A remote file must be copied whole even for a sample. So it is ingested now, and the run reuses that stage.
    (stage,) = ingest_stages(study, workspace, source).of({file: name}).values()
    _require_few_rejections(study, stage.record)
    return store.scan(stage.table("rows")).head(_REMOTE_SAMPLE_ROWS).collect()


def _sample_local_files(study: Study, source: Source, files: Sequence[Path], scratch: Path) -> pl.DataFrame:
    shortened = sampled(source, files, scratch)
    tables = []
    for path in shortened.path:
        rows, _, record = read_source(shortened, Path(path), path)
        _require_few_rejections(study, record)
        tables.append(rows)
    return pl.concat(tables)


def _require_few_rejections(study: Study, record: FileRecord) -> None:
    # One extra rejected row is allowed, since sampling may cut the last row short.
    if record.rejected > study.log.max_rejected_share * record.rows + 1:
        raise InputError("The sample has many unusable rows.")
