"""What standard error shows while a command works: one live line on a terminal, and elsewhere a line for each phase."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pipeline.config import progress
from pipeline.config.wording import printable

log = logging.getLogger("recause")


class _Lines(logging.Handler):
    """Prints notices and warnings, and all that these loggers say."""

    def __init__(self, *shown: logging.Logger) -> None:
        super().__init__()
        self._names = {each.name for each in (log, *shown)}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name in self._names:
            # A live display puts its own stream here, which prints above it.
            print(*map(printable, self.format(record).split("\n")), sep="\n", file=sys.stderr, flush=True)


class _Live(logging.Handler):
    """The phase, the time so far, and the latest step."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
        from rich.table import Column

        super().__init__()
        step = TextColumn("{task.fields[step]}", style="dim", markup=False, table_column=Column(no_wrap=True, ratio=1))
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False), step
        self.display = Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, expand=True
        )
        self._task = self.display.add_task("Starting", total=None, step="")

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == progress.phases.name:
            self.display.update(self._task, description=record.getMessage(), step="")
        elif record.name not in (log.name, progress.results.name):
            self.display.update(self._task, step=printable(record.getMessage()))


@contextmanager
def _listening(handler: logging.Handler, *loggers: logging.Logger) -> Iterator[None]:
    with ExitStack() as stack:
        for each in loggers:
            each.addHandler(handler)
            stack.callback(each.removeHandler, handler)
        yield


@contextmanager
def notices() -> Iterator[None]:
    log.propagate = False
    with _listening(_Lines(), log):
        yield


@contextmanager
def working(*, verbose: bool) -> Iterator[None]:
    """Show a long command's progress. With `verbose`, every step gets a line."""
    if verbose or not sys.stderr.isatty():
        shown = (progress.phases, progress.steps) if verbose else (progress.phases,)
        with _listening(_Lines(*shown), *shown):
            yield
        return
    live = _Live()
    with live.display, _listening(live, log, progress.counts):
        # A command that does not end in time after Ctrl-C is killed, and could not bring the cursor back.
        live.display.console.show_cursor()
        yield
