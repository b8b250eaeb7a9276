"""Every file of the log and of the randomised log, each parsed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import polars as pl

from data_contracts import schemas, store
from data_contracts.names import Col
from pipeline.config.errors import InputError
from pipeline.config.paths import files_of, shown
from pipeline.config.study import Part, Source
from pipeline.ingest.kinds import merged
from pipeline.ingest.log_file import FileRecord, ingest_source
from pipeline.ingest.served import Joined, ServedFiles, ingest_served
from pipeline.storage.job import Job
from pipeline.storage.limits import BYTES_PER_LOG_ROW, require_memory
from pipeline.storage.workspace import Stage


@dataclass(frozen=True)
class LogFiles:
    """The stage of each file, in order, with the part that its source names and that source's number."""

    stages: tuple[Stage[FileRecord], ...]
    parts: tuple[Part | None, ...]
    sources: tuple[int, ...]

    @property
    def inputs(self) -> object:
        """What a stage that reads these files depends on."""
        return [[(stage.digest(), stage.record) for stage in self.stages], self.parts]

    @property
    def total(self) -> FileRecord:
        records = [stage.record for stage in self.stages]
        return FileRecord(
            rows=sum(record.rows for record in records),
            rejected=sum(record.rejected for record in records),
            anonymous=sum(record.anonymous for record in records),
            kinds=merged(kind for record in records for kind in record.kinds),
            usable=sum(record.usable for record in records),
            warnings=[warning for record in records for warning in record.warnings],
        )

    def rows(self) -> pl.DataFrame:
        """Every usable row, in file order, with its part."""
        # Only the files of one source are sure to have the same columns.
        runs = groupby(zip(self.stages, self.parts, self.sources, strict=True), lambda file: file[1:])
        tables = [
            store.read(schemas.SOURCE_ROWS, *(file[0].table("rows") for file in files)).with_columns(
                pl.lit(part, schemas.Part).alias(Col.PART)
            )
            for (part, _), files in runs
        ]
        return pl.concat(tables, how="diagonal")


class Log(NamedTuple):
    main: LogFiles
    randomised: LogFiles
    served: ServedFiles | None

    @property
    def inputs(self) -> object:
        """What a stage that reads the main log depends on."""
        return [self.main.inputs, self.served and self.served.inputs]

    def joined(self) -> Joined:
        """The main log's rows, beside what was served."""
        return self.served.joined_to(self.main.rows()) if self.served else Joined(self.main.rows())


def ingest_log(job: Job) -> Log:
    panel = job.study.randomised_source
    main, randomised = _ingest_sources(job, job.study.log.all_sources), _ingest_sources(job, [panel] if panel else [])
    log = Log(main, randomised, ingest_served(job))
    rows = log.main.total.usable
    require_memory(f"A log of {rows:,} rows", rows * BYTES_PER_LOG_ROW, "Keep fewer with `where` or a narrower `path`.")
    return log


def _ingest_sources(job: Job, sources: Sequence[Source]) -> LogFiles:
    """Parse the files that are new or changed, and raise if too many of all the rows are rejected."""
    folder = job.study.folder
    stages: list[Stage[FileRecord]] = []
    numbers: list[int] = []
    for number, source in enumerate(sources):
        names = {path: shown(path, folder) for path in files_of(source.path, folder)}
        stages += ingest_source(job.workspace, source, names)
        numbers += [number] * len(names)
    files = LogFiles(tuple(stages), tuple(sources[number].part for number in numbers), tuple(numbers))
    _check_rejections(files, job.study.log.max_rejected_share, sources)
    return files


def _check_rejections(files: LogFiles, limit: float, sources: Sequence[Source]) -> None:
    total = files.total
    if total.rejected > limit * total.rows:
        worst = max(files.stages, key=lambda stage: stage.record.rejected)
        table = store.read(schemas.REJECTED, worst.table("rejected"))
        file, line, reason, text = table.filter(pl.col(Col.REASON) == table[Col.REASON].mode().sort()[0]).row(0)
        hint = " Set `time_format` if the times are good." if reason.endswith("a time") else ""
        if reason in (f"{source.user} is empty" for source in sources):
            hint = ' If those are guests, set anonymous = [""] to leave them out.'
        raise InputError(
            f"{total.rejected:,} of {total.rows:,} rows cannot be used, which is over max_rejected_share = {limit}. "
            f"The commonest fault is that of {file}, line {line}: {reason} ({text[:120]}).{hint} "
            f"That file's rejected rows are in {worst.table('rejected')}."
        )
