"""The report stage: one HTML file that works offline."""

from itertools import product
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from scipy.stats import kendalltau

from data_contracts import schemas, store
from data_contracts.names import Views
from pipeline.evaluation.stage import cutoffs
from pipeline.metrics.evaluator import SEGMENTS
from pipeline.report import charts
from pipeline.report.bias import describe_bias
from pipeline.report.samples import sample_lists
from pipeline.report.verdict import headline_metrics, trades, verdict
from pipeline.selection.outcome import Outcome
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage

FILE_NAME = "report.html"

_VIEW_NOTES: dict[str, str] = {
    Views.NATURAL: "Held-out clicks as they were logged. It shows how well a method predicts clicks, bias and all.",
    Views.BALANCED: (
        "Held-out clicks, resampled so that popular items count for less. It is a proxy: it cannot tell an item "
        "that is popular from one that is good, so it can over-correct, and it leaves other biases in."
    ),
    Views.LIKED: (
        "Held-out likes. It is nearer to satisfaction than clicks are, but holds only what was shown and clicked."
    ),
    Views.SLATE: (
        "The clicks of held-out slates, ranked among what was shown with them. It removes the effect of what was "
        "shown, but not of position, looks or bait."
    ),
    Views.RANDOMISED: (
        "Items shown at random, ranked among themselves. It is the only real data that can credit a correction, "
        "but it is small, so its intervals are wide."
    ),
    Views.TRUTH: (
        "The simulator's own chance of a like, over the whole catalogue. No real log has it, "
        "and it takes no part in any choice."
    ),
}


class ReportRecord(Record):
    verdict: list[str]


def write_report(job: Job, outcome: Outcome) -> Stage[ReportRecord]:
    dataset, sentences = outcome.dataset, verdict(job, outcome)

    def build(folder: Path) -> ReportRecord:
        pages = Environment(
            loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        html = pages.get_template("report.html.jinja").render(verdict=sentences, **_sections(job, outcome))
        (folder / FILE_NAME).write_text(html, encoding="utf-8")
        return ReportRecord(verdict=sentences)

    inputs = [
        [job.study.name, sentences, outcome.leaderboard.statuses, outcome.baseline, dataset.warnings],
        [
            dataset.log.digest(),
            dataset.log.record,
            dataset.split.stage.digest(),
            [each.digest() for each in dataset.features.stages.values()],
        ],
        [(each.stage.folder.name, each.model.components[0].fits[0].record) for each in outcome.test.values()],
    ]
    return job.workspace.stage("report", ReportRecord, build, version=3, inputs=inputs)


def _sections(job: Job, outcome: Outcome) -> dict[str, Any]:
    dataset, headlines = outcome.dataset, headline_metrics(job, outcome)
    items = store.read(schemas.ITEMS, dataset.log.table("items"))
    k = cutoffs(job, dataset)[1]
    view = next((view for view in (Views.NATURAL, Views.BALANCED) if view in headlines), dataset.objective.view)
    objective = dataset.objective
    points = {
        name: (each.value(view, f"popularity@{k}"), each.objective(dataset)) for name, each in outcome.test.items()
    }
    return {
        "name": job.study.name,
        "objective": objective,
        "champion": outcome.choice.winner,
        "baseline": outcome.baseline,
        "trades": trades(job, outcome),
        "comparisons": outcome.comparisons,
        "boards": [_board(outcome, view, metric) for view, metric in headlines.items()],
        "against_popularity": charts.accuracy_against_popularity(points, outcome.choice.winner, str(objective)),
        "segment_view": view,
        "k": k,
        "segments": {
            name: [
                each.find(view, metric)
                for metric in (*(f"{part}_recall@{k}" for part in SEGMENTS), f"coverage@{k}", f"gini@{k}")
            ]
            for name, each in outcome.test.items()
        },
        "bias": describe_bias(dataset, items),
        "agreement": _agreement(outcome, headlines),
        "curves": _curves(outcome),
        "samples": sample_lists(job, outcome),
        "data": dataset.log.record.data,
        "rejections": dataset.log.record.rejections,
        "split": dataset.split.record,
        Views.COLD: next((row for row in outcome.cold if row["metric"] == f"ndcg@{k}"), None),
        "warnings": dataset.warnings,
        "absent": [row for row in outcome.leaderboard.statuses if row["status"] != "ok"],
    }


def _board(outcome: Outcome, view: str, metric: str) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {**result, "role": each.model.role, "auc": each.find(view, "auc")}
        for each in outcome.test.values()
        if (result := each.find(view, metric))
    ]
    rows.sort(key=lambda row: -row["value"])
    scale = max(row["high"] or row["value"] for row in rows) or 1.0
    return {"view": view, "metric": metric, "note": _VIEW_NOTES[view], "rows": rows, "scale": scale}


def _agreement(outcome: Outcome, headlines: dict[str, str]) -> dict[str, list[float | None]]:
    """Kendall's τ between each two views' orders of the methods."""
    values = {view: [each.value(view, metric) for each in outcome.test.values()] for view, metric in headlines.items()}
    table: dict[str, list[float | None]] = {view: [] for view in values}
    for first, second in product(values, repeat=2):
        ordered = min(len(set(values[first])), len(set(values[second]))) > 1
        table[first].append(float(kendalltau(values[first], values[second]).statistic) if ordered else None)
    return table if len(values) > 1 and len(outcome.test) > 2 else {}


def _curves(outcome: Outcome) -> list[dict[str, Any]]:
    curves: dict[Path, dict[str, Any]] = {}
    for each in outcome.test.values():
        for component in each.model.components:
            fit = component.fits[0]
            if {"loss", "validation"} <= fit.record.curves.keys() and fit.folder not in curves:
                chart = charts.training_curve(
                    fit.record.curves["loss"], fit.record.curves["validation"], fit.record.chosen["epochs"]
                )
                curves[fit.folder] = {
                    "name": component.spec.label,
                    "chart": chart,
                    "diagnostics": fit.record.diagnostics,
                }
    return list(curves.values())
