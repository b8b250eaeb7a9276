"""All of a study's files to its tables: ids become row numbers here."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from data_contracts import schemas, store
from data_contracts.store import Sizes
from pipeline.config.errors import InputError
from pipeline.config.paths import files_of, shown
from pipeline.config.study import FileSpec, Part, Source, Study
from pipeline.ingest.catalogue import catalogue
from pipeline.ingest.item_file import item_tables
from pipeline.ingest.log_file import ingest_file
from pipeline.ingest.minimums import apply_minimums
from pipeline.ingest.numbers import read_numbers
from pipeline.storage.file_digests import file_digests
from pipeline.storage.job import Job
from pipeline.storage.limits import BYTES_PER_LOG_ROW, require_memory
from pipeline.storage.workspace import Facts, Stage, digest_of

_HOUR = 3_600_000_000

Ingested = Sequence[tuple[Stage, Part | None]]


def build_tables(job: Job) -> Stage:
    """Writes `events`, `users`, `items`, `item_traits`, `slates`, `rejected` and any `randomised` and `truth`."""
    study = job.study
    log = [(stage, source.part) for source in study.log.all_sources for stage in _ingest(job, source)]
    randomised = _ingest(job, _randomised_source(study)) if study.randomised_log else []
    for stages in ([stage for stage, _ in log], randomised):
        _check_rejections(stages, study.log.max_rejected_share)
    rows = sum(stage.facts["usable"] for stage, _ in log)
    require_memory(f"A log of {rows:,} rows", rows * BYTES_PER_LOG_ROW, "Keep fewer with `where` or a narrower `path`.")

    def content(spec: FileSpec | None) -> object:
        return spec and [
            spec.but(path=()),
            list(file_digests(job.workspace, files_of(spec.path, study.folder)).values()),
        ]

    inputs = {
        "log": [(stage.digest(), stage.facts, part) for stage, part in log],
        "randomised": [(stage.digest(), stage.facts) for stage in randomised],
        "relevant": study.randomised_log and bool(_randomised_source(study).like),
        "minimums": [study.log.min_user_clicks, study.log.min_item_clicks],
        "items": content(study.items),
        "truth": content(study.truth),
    }
    return job.workspace.stage(
        "tables", lambda folder: _build(folder, study, log, randomised), version=1, inputs=inputs
    )


def sizes_of(tables: Stage) -> Sizes:
    return Sizes(*tables.facts["sizes"])


def _ingest(job: Job, source: Source) -> list[Stage]:
    folder = job.study.folder
    digests = file_digests(job.workspace, files_of(source.path, folder))
    return [ingest_file(job.workspace, source, path, shown(path, folder), digest) for path, digest in digests.items()]


def _randomised_source(study: Study) -> Source:
    """Only relevance is read from it, so it need not have the log's other columns."""
    assert study.randomised_log is not None
    source = study.randomised_log.inheriting(study.log).but(time="", slate=())
    return source.but(click="", engaged="") if source.like else source


def _check_rejections(stages: Sequence[Stage], limit: float) -> None:
    rows, rejected = (sum(stage.facts[key] for stage in stages) for key in ("rows", "rejected"))
    if rejected > limit * rows:
        worst = max(stages, key=lambda stage: stage.facts["rejected"])
        table = store.read(schemas.REJECTED, worst.table("rejected"))
        file, line, reason, text = table.filter(reason=table["reason"].mode().sort()[0]).row(0)
        hint = " Set `time_format` if the times are good." if reason.endswith("a time") else ""
        raise InputError(
            f"{rejected:,} of {rows:,} rows cannot be used, which is over max_rejected_share = {limit}. "
            f"The commonest fault is that of {file}, line {line}: {reason} ({text[:120]}).{hint} "
            f"That file's rejected rows are in {worst.table('rejected')}."
        )


def _build(folder: Path, study: Study, log: Ingested, randomised: Sequence[Stage]) -> Facts:
    events, user_ids, item_ids, slate_ids = _numbered_events(log)
    if not events["click"].any():
        read = sum(stage.facts["rows"] for stage, _ in log)
        raise InputError(
            f"The log has no clicks: {read:,} rows were read and {len(events):,} kept. Check `where` and `click`."
        )
    events = apply_minimums(events, study.log)

    kept_users, kept_items = events["user"].unique().sort(), events["item"].unique().sort()
    users = (
        user_ids.gather(kept_users)
        .to_frame("user_id")
        .select(pl.int_range(pl.len(), dtype=pl.Int32).alias("user"), "user_id")
    )
    items, warnings = catalogue(study, item_ids.gather(kept_items))
    sizes = Sizes(len(users), len(items))
    events = events.with_columns(
        user=_rows_of(user_ids, users["user_id"]).gather(events["user"]),
        item=_rows_of(item_ids, items["item_id"]).gather(events["item"]),
    )
    events, slates = _number_slates(events, slate_ids)
    events = _with_moments(events).select(list(schemas.EVENTS.columns))
    # Any order of the same rows gives the same table.
    events = events.sort("user", "item", "moment", "slate", "part", "click", "engaged", "like")

    stages = [*(stage for stage, _ in log), *randomised]
    rejected = pl.concat(store.read(schemas.REJECTED, stage.table("rejected")) for stage in stages)
    store.write(schemas.REJECTED, rejected, folder / "rejected.parquet")
    store.write(schemas.EVENTS, events, folder / "events.parquet", sizes)
    store.write(schemas.SLATES, slates, folder / "slates.parquet", sizes)
    store.write(schemas.USERS, users, folder / "users.parquet", sizes)
    for schema in (schemas.ITEMS, schemas.ITEM_TRAITS):
        store.write(schema, items.select(list(schema.columns)), folder / f"{schema.name}.parquet", sizes)
    if randomised:
        warnings += _write_randomised(folder, study, randomised, users, items)
    if study.truth:
        store.write(
            schemas.TRUTH, _known(_read_truth(study.truth, study.folder), users, items), folder / "truth.parquet", sizes
        )

    pair = pl.col("user").cast(pl.Int64) * sizes.item + pl.col("item")
    data = {key: sum(stage.facts[key] for stage, _ in log) for key in ("rows", "rejected")}
    data |= {"users": sizes.user, "items": len(kept_items)}
    data |= events.select(clicks=pair.filter("click").n_unique(), likes=pair.filter("like").n_unique()).row(
        0, named=True
    )
    return {
        "data": data,
        "sizes": sizes,
        "catalogue": digest_of(items["item_id"].to_list()),
        "has_categories": bool(items["category"].count()),
        "rejections": dict(rejected["reason"].value_counts().sort("count", "reason", descending=True).head(10).rows()),
        "warnings": [*(warning for stage in stages for warning in stage.facts["warnings"]), *warnings],
    }


def _rows_of(ids: pl.Series, known: pl.Series) -> pl.Series:
    """The place of each id in `known`, or null."""
    return ids.replace_strict(known, pl.int_range(len(known), eager=True), default=None, return_dtype=pl.Int32)


def _numbered_events(log: Ingested) -> tuple[pl.DataFrame, pl.Series, pl.Series, pl.Series]:
    """Every usable row in file order, numbered by the sorted ids of users, items and slates that come with it."""
    rows = pl.concat(
        store.read(schemas.SOURCE_ROWS, stage.table("rows")).with_columns(part=pl.lit(part, schemas.Part))
        for stage, part in log
    )
    user_ids, item_ids, slate_ids = (
        rows[key].drop_nulls().unique().sort() for key in ("user_id", "item_id", "slate_id")
    )
    events = rows.select(
        pl.exclude("user_id", "item_id", "slate_id"),
        user=_rows_of(rows["user_id"], user_ids),
        item=_rows_of(rows["item_id"], item_ids),
        slate=_rows_of(rows["slate_id"], slate_ids),
    )
    return events, user_ids, item_ids, slate_ids


def _number_slates(events: pl.DataFrame, slate_ids: pl.Series) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A slate is one user's, so two users' rows with the same id, such as a date, are two slates."""
    named = events.select("user", "slate").drop_nulls().unique().sort("user", "slate")
    named = named.with_columns(number=pl.int_range(pl.len(), dtype=pl.Int32))
    events = events.join(named, ["user", "slate"], "left", maintain_order="left").with_columns(slate="number")
    return events, named.select(slate="number", user="user", slate_id=slate_ids.gather(named["slate"]))


def _with_moments(events: pl.DataFrame) -> pl.DataFrame:
    """Order events by time, or else by place in the files. Untimed rows of a timed log come first, an hour apart."""
    if not events["time"].count():
        return events.with_columns(moment=pl.int_range(pl.len()))
    time = pl.col("time").cast(pl.Int64)
    if not events["time"].has_nulls():
        return events.with_columns(moment=time)
    later_untimed = time.is_null().cum_sum(reverse=True).over("user").cast(pl.Int64)
    return events.with_columns(moment=time.fill_null(time.min() - _HOUR * later_untimed))


def _known(rows: pl.DataFrame, users: pl.DataFrame, items: pl.DataFrame) -> pl.DataFrame:
    """The rows whose ids the tables have, by row number."""
    user, item = _rows_of(rows["user_id"], users["user_id"]), _rows_of(rows["item_id"], items["item_id"])
    numbered = rows.select(user.alias("user"), item.alias("item"), pl.exclude("user_id", "item_id"))
    return numbered.drop_nulls(["user", "item"]).sort("user", "item")


def _write_randomised(
    folder: Path, study: Study, stages: Sequence[Stage], users: pl.DataFrame, items: pl.DataFrame
) -> list[str]:
    rows = pl.concat(store.read(schemas.SOURCE_ROWS, stage.table("rows")) for stage in stages)
    pairs = rows.group_by("user_id", "item_id").agg(
        relevant=pl.any("like" if _randomised_source(study).like else "click")
    )
    known = _known(pairs, users, items)
    store.write(schemas.RANDOMISED, known, folder / "randomised.parquet", Sizes(len(users), len(items)))
    lost = len(pairs) - len(known)
    return [
        f"{lost:,} of the randomised log's {len(pairs):,} pairs have an unknown user or item, and are left out."
    ] * bool(lost)


def _read_truth(spec: FileSpec, folder: Path) -> pl.DataFrame:
    pieces = []
    for _, table in item_tables(spec, folder, "item_id", ["user_id", "probability"]):
        probability = read_numbers(table, table.column("probability"), spec.decimal)[0]
        if not probability.is_between(0, 1).fill_null(False).all():
            raise InputError(f"{table.name}: every probability must be a number from 0 to 1.")
        pieces.append(
            pl.DataFrame(
                {"user_id": table.text("user_id"), "item_id": table.text("item_id"), "probability": probability}
            )
        )
    return pl.concat(pieces).group_by("user_id", "item_id").agg(pl.mean("probability").cast(pl.Float32))
