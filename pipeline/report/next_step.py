"""The one command that a reader of the report should run next."""

import shlex
from pathlib import Path
from typing import NamedTuple

from pipeline.experiments.result import ExperimentResult
from pipeline.report.decision import Reasoning
from pipeline.report.standing import Standing
from pipeline.storage.job import Job

_USUAL_WORKSPACE = "workspace"


class NextStep(NamedTuple):
    """`does` completes "Next, ..."."""

    does: str
    command: str


def next_step(job: Job, reasoning: Reasoning, standing: Standing, *, is_baseline: bool) -> NextStep:
    """`is_baseline` says that the winner is the very model that an A/B test would set against it."""
    name, version, is_live = job.study.name, str(standing.new.number), standing.live == standing.new.number
    if standing.is_testing:
        return NextStep("read the A/B test that is running", _command(job, "experiment", "status", *_study(job)))
    if reasoning.remedy:
        return NextStep(reasoning.remedy, _command(job, "run", *_study(job), *reasoning.options))
    if reasoning.advice == "hold":
        does = "bring more rows, or more signals such as likes. To see what each method lacks"
        return NextStep(does, _command(job, "check", *_study(job)))
    if reasoning.advice == "ship":
        if is_live:
            return NextStep("serve it", _command(job, "serve", name))
        return NextStep("make it the champion", _command(job, "promote", name, "--version", version))
    start = "experiment", "start", name, "--challenger", version
    if not is_live:
        return NextStep("give it to half of the users, as an A/B test", _command(job, *start))
    if is_baseline:
        does = "serve it with a few random items, so that the next report can estimate its gain"
        return NextStep(does, _command(job, "serve", name, "--explore", "0.1", "--log", "served"))
    return NextStep(
        "give half of the users a standard model, as an A/B test", _command(job, *start, "--control", "baseline")
    )


def step_in_a_test(job: Job, result: ExperimentResult) -> NextStep:
    stop = "experiment", "stop", job.study.name
    if result.stopped:
        return NextStep("train on the newest rows", _command(job, "run", *_study(job)))
    if result.outcome == "undecided":
        return NextStep("read the test again later", _command(job, "experiment", "status", *_study(job)))
    if result.outcome == "won":
        return NextStep("make the challenger the champion", _command(job, *stop, "--promote"))
    return NextStep("end the test", _command(job, *stop))


def _study(job: Job) -> list[str]:
    """A study that was given as a dict has no file, so it gets the usual name."""
    file = _as_typed(Path(job.study.origin)) if job.study.origin else "study.toml"
    return [file, *(word for each in job.study.overrides for word in ("--set", each))]


def _command(job: Job, *words: str) -> str:
    workspace = _as_typed(job.workspace.root)
    return shlex.join(["recause", *words, *["--workspace", workspace] * (workspace != _USUAL_WORKSPACE)])


def _as_typed(path: Path) -> str:
    """From the folder in which the run was started, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
