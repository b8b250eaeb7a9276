"""A finished split, as the stages after it see it."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.ingest.tables import Tables
from pipeline.splits.records import SplitRecord
from pipeline.storage.workspace import Stage


@dataclass(frozen=True)
class Period:
    """Held-out rows that are measured at once: a whole part, or one period of a backtest.

    `tables` is what a model knows at its start. Its views use their row numbers, and carry on past the last for the
    users and items that they lack. `name` starts the names of its tables in the `split` stage.
    """

    split: Stage[SplitRecord]
    name: str
    tables: Tables

    @property
    def views(self) -> Path:
        return self.split.table(self.name)

    @property
    def past(self) -> Path:
        return self.split.table(f"{self.name}_past")

    @property
    def showings(self) -> Path:
        return self.split.table(f"{self.name}_showings")

    @property
    def requests(self) -> Path:
        """Only what the server logged has them."""
        return self.split.table(f"{self.name}_requests")

    def ids(self, table: str) -> Path:
        """The `users` or `items` table behind the row numbers of its views."""
        own = self.split.table(f"{self.name}_{table}")
        return own if own.exists() else self.tables.table(table)

    def digest(self) -> str:
        return self.split.digest(self.name, f"{self.name}_past")


@dataclass(frozen=True)
class Split:
    """`log` has the tables of the whole log, and `tables` those that training uses. Only a backtest's differ."""

    log: Tables
    tables: Tables
    stage: Stage[SplitRecord]
    periods: dict[str, tuple[Period, ...]]

    @property
    def record(self) -> SplitRecord:
        return self.stage.record

    @property
    def is_backtest(self) -> bool:
        return self.record.holdout == "backtest"
