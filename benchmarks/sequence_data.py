"""Studies of the public logs of sessions, sequences and baskets, from the files in which they are passed around."""

import json
import pickle
from pathlib import Path

import polars as pl

from benchmarks.common import write_study


class _PlainLists(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        raise pickle.UnpicklingError(f"only lists of numbers are read, and this file names {module}.{name}")


def _lists(path: Path) -> list:
    with path.open("rb") as file:
        return _PlainLists(file).load()


def diginetica(source: Path, folder: Path) -> Path:
    """The papers' test sessions. The last 5% of their training sessions are validation."""
    sessions, (prefixes, targets) = _lists(source / "all_train_seq.txt"), _lists(source / "test.txt")
    # The test file has every prefix of a session, the longest first.
    cases = [[*prefix, target] for prefix, target in zip(prefixes, targets, strict=True)]
    test = [case for before, case in zip([[], *cases], cases, strict=False) if len(before) < 3 or case != before[:-1]]
    cut = len(sessions) * 19 // 20
    parts = {"train": sessions[:cut], "validation": sessions[cut:], "test": test}
    folder.mkdir(parents=True, exist_ok=True)
    for part, lists in parts.items():
        rows = pl.DataFrame({"item": lists}).with_columns(session=pl.format(f"{part}-{{}}", pl.int_range(pl.len())))
        rows.explode("item").write_parquet(folder / f"{part}.parquet")
    log = {
        "session": "session",
        "item": "item",
        "sources": [{"path": f"{part}.parquet", "part": part} for part in parts],
    }
    evaluation = {"objective": "next/hit@20", "exclude": "none"}
    return write_study(folder, {"name": "diginetica", "log": log, "evaluation": evaluation})


def beauty(source: Path, folder: Path) -> Path:
    log = {"path": str(source.resolve()), "layout": "lists", "user": "user", "item": "item"}
    keys = {"name": "beauty", "log": log, "split": {"holdout": "last"}, "evaluation": {"objective": "next/hit@10"}}
    return write_study(folder, keys)


def tafeng(source: Path, folder: Path) -> Path:
    users = json.loads(source.read_bytes())
    rows = [(user, number, item) for user in users for number, basket in enumerate(users[user]) for item in basket]
    folder.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(rows, ["user", "basket", "item"], orient="row").write_parquet(folder / "log.parquet")
    log = {"path": "log.parquet", "user": "user", "session": "basket", "item": "item"}
    evaluation = {"objective": "natural/recall@10", "exclude": "none"}
    return write_study(folder, {"name": "tafeng", "log": log, "split": {"holdout": "last"}, "evaluation": evaluation})
