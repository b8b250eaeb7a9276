"""A run in MLflow: a parent for the study, a child for each row of its results, and a child for each trial."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException

from flows.mlflow.store import artifact_location
from pipeline.config.errors import InputError
from pipeline.evaluation.stage import Result
from pipeline.selection.outcome import Outcome
from pipeline.storage.job import Job

_PARENT = "mlflow.parentRunId"
_WORKSPACE = "recause.workspace"


def metric_key(part: str, result: Result) -> str:
    """MLflow allows no `@` in a name."""
    return f"{part}/{result['view']}/{result['metric'].replace('@', '_at_')}"


def _metrics(part: str, results: Sequence[Result]) -> dict[str, float]:
    return {metric_key(part, result): result["value"] for result in results}


@dataclass(frozen=True)
class Tracker:
    client: MlflowClient
    experiment: str
    run: str
    tags: dict[str, str]

    @classmethod
    def start(cls, client: MlflowClient, job: Job) -> "Tracker":
        """Runs of one study queue, so any that this workspace has left open was killed, and is closed as failed."""
        name = job.study.name
        found = client.get_experiment_by_name(name)
        if found and found.lifecycle_stage != "active":
            raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it, or give the study another name.")
        experiment = found.experiment_id if found else client.create_experiment(name, artifact_location(job.workspace))
        tags = {_WORKSPACE: job.workspace.identity}
        for run in client.search_runs(
            [experiment], f"attributes.status = 'RUNNING' and tags.`{_WORKSPACE}` = '{tags[_WORKSPACE]}'"
        ):
            client.set_terminated(run.info.run_id, "FAILED")
        return cls(client, experiment, client.create_run(experiment, tags=tags, run_name=name).info.run_id, tags)

    @contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # The first fault is the one to report, and the next run closes this one if the store is down.
            with suppress(MlflowException):
                self.client.set_terminated(self.run, "FAILED")
            raise
        self.client.set_terminated(self.run)

    def log_outcome(self, job: Job, outcome: Outcome, report: Path) -> None:
        """Safe to call again after a fault half way."""
        dataset, winner = outcome.dataset, outcome.choice.winner
        params: dict[str, Any] = {
            "objective": dataset.objective,
            "holdout": job.study.holdout,
            "seed": job.study.seed,
            "champion": winner,
        }
        counts = {f"data/{key}": value for key, value in dataset.tables.facts["data"].items()}
        counts |= {f"balanced/{key}": value for key, value in dataset.split.facts["test"]["balance"].items()}
        metrics = counts | _metrics("test", [*outcome.test[winner].results, *outcome.cold])
        self._log(self.run, params | {"data_fingerprint": dataset.fingerprint}, metrics, {})
        self.client.log_dict(self.run, job.study.model_dump(mode="json", exclude_unset=True), "study.json")
        self.client.log_artifact(self.run, str(report))

        earlier = self._children()
        for name, tested in outcome.test.items():
            contender = tested.model
            fit, entry = contender.members[0].fits[0].facts, contender.members[0].entry
            metrics = _metrics("test", tested.results) | _metrics("validation", outcome.field.validation[name].results)
            params = {"formula": contender.formula(), "data_fingerprint": dataset.fingerprint}
            if contender.role == "blend":
                self._child(earlier, name, params, metrics, {})
            else:
                params |= {
                    "method": entry.name,
                    **entry.settings.model_dump(),
                    **fit["chosen"],
                    "popularity_penalty": contender.penalty,
                }
                self._child(earlier, name, params, metrics | fit["diagnostics"], fit["curves"])
        for label, trials in outcome.field.trials.items():
            for number, trial in enumerate(trials, 1):
                status = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}[trial.state]
                value = {} if trial.value is None else {"objective": trial.value}
                self._child(
                    earlier,
                    f"{label} trial {number}",
                    trial.params | {"trial": trial.state},
                    value,
                    {"validation": trial.curve},
                    status,
                )
        for row in outcome.field.statuses:
            if row["status"] == "failed":
                self._child(earlier, row["method"], {"failure": row["reason"]}, {}, {}, "FAILED")

    def _children(self) -> dict[str, Run]:
        return {
            run.info.run_name: run
            for run in self.client.search_runs(
                [self.experiment], f"tags.`{_PARENT}` = '{self.run}'", max_results=50_000
            )
        }

    def _child(
        self,
        earlier: Mapping[str, Run],
        name: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, float],
        curves: Mapping[str, Sequence[float]],
        status: str = "FINISHED",
    ) -> None:
        run = earlier.get(name) or self.client.create_run(
            self.experiment, tags=self.tags | {_PARENT: self.run}, run_name=name
        )
        if run.info.status == "RUNNING":
            self._log(run.info.run_id, params, metrics, curves)
            self.client.set_terminated(run.info.run_id, status)

    def _log(
        self, run: str, params: Mapping[str, Any], metrics: Mapping[str, float], curves: Mapping[str, Sequence[float]]
    ) -> None:
        now = int(time.time() * 1000)
        points = [Metric(key, value, now, 0) for key, value in metrics.items()]
        points += [
            Metric(f"epoch/{key}", value, now, step)
            for key, values in curves.items()
            for step, value in enumerate(values, 1)
        ]
        self.client.log_batch(run, points, [Param(key, str(value)[:500]) for key, value in params.items()])
