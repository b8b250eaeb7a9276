"""Finding a study's mistakes before a run starts, without doing the run's work."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from data_contracts import schemas
from data_contracts.names import Col, Views
from pipeline.config.errors import InputError
from pipeline.config.profile import Profile
from pipeline.config.study import Source, Study
from pipeline.dataset.assembly import prepare_data
from pipeline.features.sources import check_features, gather_for
from pipeline.fitting.plan import MethodChoice, plan_methods
from pipeline.ingest.catalogue import catalogue
from pipeline.ingest.log_file import read_source
from pipeline.ingest.sample import sampled
from pipeline.ingest.tables import build_tables, read_truth
from pipeline.metrics.objective import parse_objective
from pipeline.splits.holdout import read_cuts
from pipeline.storage.job import Job


def preflight(job: Job, choice: MethodChoice | None) -> None:
    """Try the study on the first rows of its log. If anything looks wrong there, check it on all the data.

    So a sample that is unlike the rest costs time and never stops a run, and every message is that of `check`.
    A refresh has no `choice` of methods, and needs only the tables.
    """
    with TemporaryDirectory() as scratch:
        try:
            _try_on_sample(job.study, choice, Path(scratch))
            return
        except InputError:
            pass
    if choice is None:
        check_features(job.study, build_tables(job))
    else:
        plan_methods(job.study, prepare_data(job).profile, choice)


def _try_on_sample(study: Study, choice: MethodChoice | None, scratch: Path) -> None:
    folders = (scratch / str(number) for number in count())
    sources = study.log.all_sources
    rows = pl.concat(_rows(study, sampled(source, study, next(folders))) for source in sources)
    clicks = rows.filter(Col.CLICK)
    if clicks.is_empty():
        raise InputError("The sample has no clicks.")
    if panel := study.randomised_source:
        _rows(study, sampled(panel, study, next(folders)))
    if study.truth:
        read_truth(sampled(study.truth, study, next(folders)), study.folder)
    if study.split.cuts:
        read_cuts(study.split)
    items = catalogue(study, rows[Col.ITEM_ID].unique())[0][Col.ITEM_ID].to_list()
    for name in study.features:
        gather_for(study, name, items)
    if choice is None:
        return

    engaged, likes = clicks.select(pl.sum(Col.ENGAGED, Col.LIKE)).row(0)
    possible = {
        Views.NATURAL: study.holdout != "intervened",
        Views.BALANCED: True,
        Views.LIKED: likes,
        Views.POST_CLICK: 0 < likes < len(clicks) or 0 < engaged < len(clicks),
        Views.SLATE: rows[Col.SLATE_ID].count() and len(clicks) < len(rows),
        Views.RANDOMISED: panel,
        Views.OFF_POLICY: study.has_propensities,
    }
    if study.evaluation.objective:
        parse_objective(study.evaluation.objective, [view for view in possible if possible[view]])
    categories, timed = bool(study.items and study.items.category), bool(rows[Col.TIME].count())
    counts = rows[Col.USER_ID].n_unique(), len(items), len(clicks), engaged, likes
    profile = Profile(*counts, categories, study.feature_types, timed, len(rows) - len(clicks))
    plan_methods(study, replace(profile, has_propensities=study.has_propensities), choice)


def _rows(study: Study, source: Source) -> pl.DataFrame:
    tables, _, records = zip(*(read_source(source, Path(path), path) for path in source.path), strict=True)
    if any(record.rejected > study.log.max_rejected_share * record.rows + 1 for record in records):
        raise InputError("The sample has many unusable rows.")
    return pl.concat(tables).select(list(schemas.types_of(schemas.SOURCE_ROWS)))
