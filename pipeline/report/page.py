"""The report: one HTML file that works offline.

Its stage runs before the champion is registered, and keeps the details. The first screen is written again afterwards,
when it can say whether the model is live.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pipeline.biases.bias import Bias
from pipeline.biases.stage import measure_biases
from pipeline.config.findings import Finding
from pipeline.config.wording import figure, per_cent
from pipeline.report.cohorts import CohortResult, by_cohort
from pipeline.report.controls import ControlEffect, control_effects, control_sentence
from pipeline.report.decision import HEADINGS, Decision, Help, advise, stack_sentences, trade_sentence, what_helped
from pipeline.report.details import details
from pipeline.report.forecast import Forecast, forecast
from pipeline.report.glossary import change, few
from pipeline.report.standing import Standing
from pipeline.report.verdict import model_findings, verdict
from pipeline.selection.outcome import Outcome
from pipeline.storage.atomic import replacing
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage

FILE_NAME = "report.html"
_DETAILS = "details.html"
_EXPERIMENT = re.compile(r'(?s)(<div id="experiment">).*?(</div>)')


class ReportRecord(Record):
    """What the report says in words. `findings` are about the models, and the `verdict` repeats them."""

    name: str
    decision: Decision
    trades: str
    forecast: Forecast
    biases: list[Bias]
    cohorts: list[CohortResult]
    controls: list[ControlEffect]
    helped: list[Help]
    stacks: list[str]
    verdict: list[str]
    findings: list[Finding]

    def held(self, reason: str) -> "ReportRecord":
        decision = Decision(advice="hold", reason=f"The best model failed a safety check: {reason}.")
        return self.model_copy(update={"decision": decision})


def write_report(job: Job, outcome: Outcome) -> Stage[ReportRecord]:
    dataset, cohorts, controls = outcome.dataset, by_cohort(outcome), control_effects(job, outcome)
    record = ReportRecord(
        name=job.study.name,
        decision=advise(outcome),
        trades=trade_sentence(outcome),
        forecast=forecast(dataset, outcome.test[outcome.winner.name]),
        biases=measure_biases(job, dataset),
        cohorts=cohorts,
        controls=controls,
        helped=list(what_helped(outcome)),
        stacks=list(stack_sentences(outcome)),
        verdict=[*verdict(job, outcome, cohorts), *([control_sentence(job, outcome, controls)] if controls else [])],
        findings=list(model_findings(outcome)),
    )

    def build(folder: Path) -> ReportRecord:
        values = {"verdict": record.verdict, "biases": record.biases, "cohorts": cohorts, "controls": controls}
        values |= details(job, outcome)
        html = _templates().get_template("details.html.jinja").render(values)
        (folder / _DETAILS).write_text(html, encoding="utf-8")
        _write_page(record, folder, None, folder, ())
        return record

    inputs = [
        [record, outcome.leaderboard.statuses, dataset.findings],
        [dataset.log.digest(), dataset.log.record, dataset.split.stage.digest()],
        [each.digest() for each in dataset.features.stages.values()],
        [
            (each.name, each.stage.folder.name, each.model.components[0].fits[0].record)
            for each in outcome.test.values()
        ],
    ]
    return job.workspace.stage("report", ReportRecord, build, version=10, inputs=inputs)


def write_final_page(
    report: Stage[ReportRecord],
    standing: Standing,
    folder: Path,
    findings: Sequence[Finding] = (),
    experiment: Sequence[str] = (),
) -> Path:
    """Write the report into `folder`. Its first screen gets the standing, the data's health and any A/B test."""
    page = _write_page(report.record, report.folder, standing, folder, findings)
    if experiment:
        show_experiment(page, experiment)
    return page


def show_experiment(page: Path, sentences: Sequence[str]) -> None:
    """Put an A/B test's result on the first screen of a finished report, in place of any earlier one."""
    lines = Markup("").join(Markup("<p>{}</p>").format(each) for each in sentences)
    html = _EXPERIMENT.sub(lambda found: f"{found[1]}{lines}{found[2]}", page.read_text(encoding="utf-8"), count=1)
    with replacing(page) as draft:
        draft.write_text(html, encoding="utf-8")


def _write_page(
    record: ReportRecord, stage: Path, standing: Standing | None, folder: Path, findings: Sequence[Finding]
) -> Path:
    heading, rest = HEADINGS[record.decision["advice"]], Markup((stage / _DETAILS).read_text(encoding="utf-8"))
    values = dict(record) | {"heading": heading, "standing": standing, "findings": findings, "details": rest}
    html = _templates().get_template("page.html.jinja").render(values)
    with replacing(folder / FILE_NAME) as draft:
        draft.write_text(html, encoding="utf-8")
    return folder / FILE_NAME


@cache
def _templates() -> Environment:
    loader = PackageLoader(__package__, ".")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters |= {"figure": figure, "per_cent": per_cent, "change": change, "few": few, "count": "{:,}".format}
    return pages
