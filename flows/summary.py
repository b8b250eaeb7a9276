"""What `--json` prints. Keys may be added, and none may go or change: docs/commands.md describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.config.study import Study
    from pipeline.dataset.assembly import Dataset
    from pipeline.selection.outcome import Outcome
    from pipeline.storage.job import Job
    from pipeline.storage.workspace import Stage

SCHEMA_VERSION = 1

Summary = dict[str, Any]


def check_summary(study: Study, dataset: Dataset, statuses: Sequence[Mapping[str, Any]]) -> Summary:
    tables = {name.removesuffix(".parquet"): str(dataset.tables.folder / name) for name in dataset.tables.digests}
    return {
        "schema_version": SCHEMA_VERSION,
        "name": study.name,
        "objective": str(dataset.objective),
        "data": dataset.tables.facts["data"],
        "split": dataset.split.facts,
        "tables": tables | {"pairs": str(dataset.split.table("pairs")), "edges": str(dataset.graph.table("edges"))},
        "methods": list(statuses),
        "warnings": list(dataset.warnings),
    }


def run_summary(
    job: Job, outcome: Outcome, report: Stage, champion: Mapping[str, Any], register_seconds: float
) -> Summary:
    from pipeline.report.page import FILE_NAME
    from pipeline.report.verdict import headline_metrics

    summary = check_summary(job.study, outcome.dataset, outcome.field.statuses)
    summary["tables"]["per_user"] = str(outcome.per_user)
    for name, stage in outcome.dataset.features.items():
        summary["tables"] |= {f"{table}:{name}": str(stage.table(table)) for table in ("vectors", "gaps")}
    return summary | {
        "stages": [
            *job.workspace.stages_run(),
            {"name": "register", "reused": False, "seconds": round(register_seconds, 3)},
        ],
        "headlines": headline_metrics(job, outcome),
        "results": [row for each in outcome.test.values() for row in each.results],
        "validation": [row for each in outcome.field.validation.values() for row in each.results],
        "cold_users": outcome.cold,
        "comparisons": [asdict(each) for each in outcome.comparisons],
        "verdict": report.facts["verdict"],
        "champion": dict(champion),
        "report": str(report.folder / FILE_NAME),
    }


def leaderboard(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """A header, and a row per method with its headline figure on each view, best on the objective first."""
    figures = list(summary["headlines"].items())
    values = {(row["method"], row["view"], row["metric"]): row["value"] for row in summary["results"]}
    methods = sorted(
        dict.fromkeys(row["method"] for row in summary["results"]), key=lambda name: -values[name, *figures[0]]
    )
    rows = [[name, *(f"{values[name, *figure]:.4f}" for figure in figures)] for name in methods]
    return ["method", *(" ".join(figure) for figure in figures)], rows


def registration_sentence(summary: Summary) -> str:
    champion = summary["champion"]
    state = "now the champion" if champion["promoted"] else "the alias has not moved"
    return (
        f"{champion['method']} is version {champion['version']} of '{summary['name']}'; {state} ({champion['reason']})."
    )


def as_markdown(summary: Summary) -> str:
    header, rows = leaderboard(summary)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return "\n\n".join([*summary["verdict"], table, registration_sentence(summary), f"Report: `{summary['report']}`"])
