"""Training events to edges: a row per user and item, with the flags of all of its events."""

from pathlib import Path

from data_contracts import schemas, store
from data_contracts.store import Sizes
from pipeline.splits.pairs import collapse, past_items
from pipeline.storage.job import Job
from pipeline.storage.workspace import Facts, Stage


def build_graph(job: Job, source: Stage, table: str, sizes: Sizes, name: str = "graph") -> Stage:
    """`edges` and `past`, from one table of events: the training part, or for the refit the whole log."""
    exclude = job.study.evaluation.exclude

    def build(folder: Path) -> Facts:
        edges = collapse(store.read(schemas.EVENTS, source.table(table)))
        store.write(schemas.EDGES, edges, folder / "edges.parquet", sizes)
        store.write(schemas.PAST, past_items(edges, exclude), folder / "past.parquet", sizes)
        return {"clicks": edges["click"].sum(), "engaged": edges["engaged"].sum(), "likes": edges["like"].sum()}

    return job.workspace.stage(name, build, version=1, inputs=[source.digest(table), sizes, exclude])
