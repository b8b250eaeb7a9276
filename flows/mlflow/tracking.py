"""A run in MLflow: a parent for the study, and a child for each row of the leaderboard and for each trial."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from data_contracts import Parts
from flows.mlflow import migrations
from flows.mlflow.location import USUAL_UI, runs_page, server_address
from flows.mlflow.retries import StoreUnavailable, retried
from flows.mlflow.store import artifact_location
from flows.mlflow.tags import COMMAND_TAG, FINDINGS_TAG, PARENT_TAG, WORKSPACE_TAG
from pipeline.config.addresses import redact_values
from pipeline.config.errors import InputError
from pipeline.config.findings import Finding
from pipeline.config.study import Study
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.measurement import Evaluation, Result
from pipeline.evaluation.untrained import FALLBACK
from pipeline.fitting.criterion import choose_criterion
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.trials import Tuning
from pipeline.metrics.objective import Objective
from pipeline.report.rendering.page import FILE_NAME as REPORT
from pipeline.running.study_run import StudyRun
from pipeline.selection.champion import Outcome
from pipeline.selection.method_runs import MethodRun
from pipeline.storage.workspace import Workspace

_STATUS_OF_TRIAL = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
_LONGEST_PARAMETER = 500
_LONGEST_TAG = 5000
_DESCRIPTION_TAG = "mlflow.note.content"


@dataclass(frozen=True)
class _RunValues:
    """What is logged on one MLflow run. Each of the `curves` has a value for each epoch."""

    params: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Tracker:
    """Writes what a run or a refresh finds to its parent run in MLflow, and to that run's children.

    Attributes:
        run_id: The parent run's id.
        artifact_uri: Where the parent run's files go.
        shared_tags: The tags that the parent and every child have.
        child_ids: The id of each child so far, by its name.
    """

    client: MlflowClient
    experiment_id: str
    run_id: str
    artifact_uri: str
    shared_tags: dict[str, str]
    child_ids: dict[str, str] = field(default_factory=dict)

    @classmethod
    @retried
    def start(cls, client: MlflowClient, study_run: StudyRun, tags: Mapping[str, str]) -> "Tracker":
        """Start the parent run, named after the study and the time, with these tags."""
        workspace = study_run.workspace
        experiment_id = _find_or_create_experiment(client, study_run.study.name, workspace)
        _fail_killed_runs(client, experiment_id, workspace, study_run.command)
        shared_tags = {WORKSPACE_TAG: workspace.identity, COMMAND_TAG: study_run.command}
        run = client.create_run(experiment_id, tags={**tags, **shared_tags}, run_name=study_run.name)
        return cls(
            client=client,
            experiment_id=experiment_id,
            run_id=run.info.run_id,
            artifact_uri=run.info.artifact_uri,
            shared_tags=shared_tags,
        )

    @property
    def page(self) -> str:
        """The address of the parent run in MLflow's UI."""
        return runs_page(self._ui, self.experiment_id, self.run_id)

    @property
    def report_page(self) -> str:
        """The address of the report in MLflow's UI."""
        return f"{self._ui}/{self.report_route}"

    @property
    def report_route(self) -> str:
        """A link to the report from another page of MLflow's UI, wherever that is served."""
        return f"#/experiments/{self.experiment_id}/runs/{self.run_id}/artifacts/{REPORT}"

    @property
    def _ui(self) -> str:
        """The tracking server, or else where `recause ui` usually serves the workspace's store."""
        return server_address(self.client.tracking_uri) or USUAL_UI

    @contextmanager
    def closing(self) -> Iterator[None]:
        """End the parent run when the block ends, as failed if it raises."""
        try:
            yield
        except StoreUnavailable:
            raise
        except BaseException:
            # The first fault is the one to report, and the next run closes this one if the store is down.
            with suppress(MlflowException):
                self.client.set_terminated(self.run_id, "FAILED")
            raise
        retried(self.client.set_terminated)(self.run_id)

    def log_method(self, dataset: Dataset, run: MethodRun) -> None:
        """Add a child for each of a method's models, lasting as long as the work on it did."""
        # Consecutive times give each model's (start, end).
        spans = list(pairwise(run.times))
        if run.failure:
            self._log_child(run.label, spans[0], _RunValues(params={"failure": run.failure}), "FAILED")
        for evaluation, span in zip(run.evaluations, spans, strict=False):
            self._log_child(evaluation.model.name, span, _model_values(dataset, evaluation))

    def log_trials(self, dataset: Dataset, specs: Sequence[MethodSpec], tuning: Tuning) -> None:
        """Add a child for each trial in the tuning of these methods."""
        for spec in specs:
            trials = tuning.trials.get(spec.label, [])
            for number, trial in enumerate(trials, start=1):
                metrics = {}
                if trial.value is not None:
                    metrics["objective"] = trial.value
                values = _RunValues(
                    params=trial.params | {"trial": trial.state},
                    metrics=metrics,
                    curves={_validation_curve_name(dataset, spec): trial.curve},
                )
                self._log_child(f"{spec.label} trial {number}", trial.span, values, _STATUS_OF_TRIAL[trial.state])

    @retried
    def log_outcome(self, study: Study, outcome: Outcome, report: Path) -> None:
        """Add every child's figures, and give the parent the winner's, the study and the report."""
        now = time.time()
        self._log_values(self.run_id, _parent_values(study, outcome), now)
        study_keys = redact_values(study.model_dump(mode="json", exclude_unset=True))
        self.client.log_dict(self.run_id, study_keys, "study.json")
        self.client.log_artifact(self.run_id, str(report))
        for name, tested in outcome.test.items():
            metrics = _test_metrics(outcome, tested.results)
            for result in outcome.leaderboard.validation[name].results:
                metrics[metric_key(Parts.VALIDATION, result)] = result["value"]
            self._log_values(self.child_ids[name], _RunValues(metrics=metrics), now)

    @retried
    def log_decision(self, advice: str, conclusion: str, report: Path) -> None:
        """Tag the parent with the advice, describe it by the conclusion, and replace its report with the final one."""
        self.client.set_tag(self.run_id, "decision", advice)
        # The link comes first, since MLflow folds a long description.
        description = f"[Read the report]({self.report_route}).\n\n{conclusion}"
        self.client.set_tag(self.run_id, _DESCRIPTION_TAG, description[:_LONGEST_TAG])
        self.client.log_artifact(self.run_id, str(report))

    @retried
    def log_health(self, findings: Sequence[Finding]) -> None:
        """Tag the parent with the data's health and the findings' sentences, and log how many there are."""
        severe_count = sum(finding.severe for finding in findings)
        if severe_count:
            health = "severe"
        elif findings:
            health = "warning"
        else:
            health = "ok"
        self.client.set_tag(self.run_id, "health", health)
        if findings:
            sentences = " ".join(finding.sentence for finding in findings)
            self.client.set_tag(self.run_id, FINDINGS_TAG, sentences[:_LONGEST_TAG])
        self.log_counts({"health/findings": len(findings), "health/severe": severe_count})

    @retried
    def log_counts(self, counts: Mapping[str, float]) -> None:
        """Log these numbers as metrics of the parent."""
        self._log_values(self.run_id, _RunValues(metrics=counts), time.time())

    @retried
    def _log_child(self, name: str, span: tuple[float, float], values: _RunValues, status: str = "FINISHED") -> None:
        """Log a child that has ended. `span` is its start and its end, in seconds since 1970."""
        started, ended = span
        # An attempt that failed half way may have made it already.
        if name not in self.child_ids:
            tags = self.shared_tags | {PARENT_TAG: self.run_id}
            child = self.client.create_run(self.experiment_id, _milliseconds(started), tags, name)
            self.child_ids[name] = child.info.run_id
        self._log_values(self.child_ids[name], values, ended)
        self.client.set_terminated(self.child_ids[name], status, _milliseconds(ended))

    def _log_values(self, run_id: str, values: _RunValues, when: float) -> None:
        timestamp = _milliseconds(when)
        metrics = [Metric(key, value, timestamp, step=0) for key, value in values.metrics.items()]
        for key, curve in values.curves.items():
            for epoch, value in enumerate(curve, start=1):
                metrics.append(Metric(f"epoch/{key}", value, timestamp, step=epoch))
        params = [Param(key, str(value)[:_LONGEST_PARAMETER]) for key, value in values.params.items()]
        self.client.log_batch(run_id, metrics, params)


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def _find_or_create_experiment(client: MlflowClient, name: str, workspace: Workspace) -> str:
    """Return the id of the study's MLflow experiment, which holds all its runs."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return client.create_experiment(name, artifact_location(client, workspace))
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it, or give the study another name.")
    return str(experiment.experiment_id)


def _fail_killed_runs(client: MlflowClient, experiment_id: str, workspace: Workspace, command: str) -> None:
    """Mark as failed each MLflow run of this command that the workspace left open.

    A workspace does only one run and one refresh of a study at a time, so any that is still open was killed.
    """
    left_open = f"attributes.status = 'RUNNING' and tags.`{WORKSPACE_TAG}` = '{workspace.identity}'"
    for run in client.search_runs([experiment_id], left_open):
        if migrations.may_be_run_of(run, command):
            client.set_terminated(run.info.run_id, "FAILED")


def metric_key(prefix: str, result: Result) -> str:
    """Return a result's metric name in MLflow, such as "test/natural/ndcg_at_10". MLflow allows no `@`."""
    metric = result["metric"].replace("@", "_at_")
    return f"{prefix}/{result['view']}/{metric}"


def _objective_key(part: str) -> str:
    return f"0_objective/{part}"


def _test_metrics(outcome: Outcome, results: Sequence[Result]) -> dict[str, float]:
    """Return results on test as MLflow's metrics, after the objective and each view's headline.

    A run's Overview lists its hundreds of metrics as they were logged, and other pages sort them by name. So the few
    that matter come first, under names that do too.
    """
    objective = {}
    headlines = {}
    all_results = {}
    for result in results:
        value = result["value"]
        if Objective(result["view"], result["metric"]) == outcome.dataset.objective:
            objective[_objective_key(Parts.TEST)] = value
        if outcome.headlines.get(result["view"]) == result["metric"]:
            headlines[metric_key(f"1_{Parts.TEST}", result)] = value
        all_results[metric_key(Parts.TEST, result)] = value
    return objective | headlines | all_results


def _parent_values(study: Study, outcome: Outcome) -> _RunValues:
    """Return the study's main choices, the size of its data, and the figures of its winner and its fallback."""
    dataset = outcome.dataset
    winner = outcome.choice.winner
    params = {
        "objective": dataset.objective,
        "holdout": dataset.split.rules.holdout,
        "seed": study.seed,
        "winner": winner,
        "data_fingerprint": dataset.fingerprint,
    }

    metrics = {_objective_key(Parts.VALIDATION): outcome.leaderboard.validation[winner].objective(dataset)}
    fallback_results = [result for result in outcome.cold if result["method"] == FALLBACK]
    metrics |= _test_metrics(outcome, [*outcome.test[winner].results, *fallback_results])
    for key, count in dataset.log.record.data.numbers.items():
        metrics[f"data/{key}"] = count
    for key, value in dataset.split.record.test.balance:
        metrics[f"balanced/{key}"] = value
    return _RunValues(params=params, metrics=metrics)


def _model_values(dataset: Dataset, evaluation: Evaluation) -> _RunValues:
    """Return a model's objective on validation, and for a single method its settings and how its fit went.

    Its other figures wait for `log_outcome`, so that they come after the headlines on test.
    """
    model = evaluation.model
    metrics = {_objective_key(Parts.VALIDATION): evaluation.objective(dataset)}
    params: dict[str, Any] = {"formula": model.formula(), "data_fingerprint": dataset.fingerprint}
    if model.is_combined:
        return _RunValues(params=params, metrics=metrics)

    component = model.components[0]
    spec = component.spec
    fit = component.fits[0].record
    params["method"] = spec.method.name
    params |= spec.settings.model_dump()
    params |= fit.chosen
    params["popularity_penalty"] = model.penalty

    # A fit's curves and diagnostics describe its main scorer, before any penalty.
    if component.variant:
        params["variant_of"] = spec.label
        return _RunValues(params=params, metrics=metrics)
    curves = dict(fit.curves)
    validation_curve = curves.pop(Parts.VALIDATION, None)
    if validation_curve and not model.penalty:
        curves[_validation_curve_name(dataset, spec)] = validation_curve
    return _RunValues(params=params, metrics=metrics | fit.diagnostics, curves=curves)


def _validation_curve_name(dataset: Dataset, spec: MethodSpec) -> str:
    """Return a name that says what the fit was stopped on, such as "validation_natural_ndcg_at_10"."""
    criterion = choose_criterion(dataset, spec)
    name = f"{Parts.VALIDATION}_{criterion.objective}"
    if criterion.guard:
        name += "_with_guard"
    return name.replace("/", "_").replace("@", "_at_")
