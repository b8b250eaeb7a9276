"""The order in which a run trains its methods, and how much effort each gets.

Methods are trained from the cheapest to the dearest, and each fit is given a `StoppingRule`. The rule has a deadline
if the run has a time budget, or hurdles if the methods race. Since a rule depends on the fits before it, the order is
cut into batches, and only the fits of one batch may run side by side. A race begins with the methods that count, and
ends with those that are trained by gradient. Between them, each method that solves has a batch of its own, since it may
reuse the matrices of the one before.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.biases.stage import measure_biases
from pipeline.config.study import Study
from pipeline.config.study_file import DEFAULT_METHODS
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.comparisons import find_judging_view
from pipeline.evaluation.measurement import Evaluation
from pipeline.fitting.plan import Plan, can_share_a_process
from pipeline.fitting.spec import MethodSpec
from pipeline.methods.method import FAIR_TO_CLICK_BIAS, Method
from pipeline.running import steps
from pipeline.running.budget import Budget
from pipeline.running.hurdles import set_hurdles
from pipeline.running.runner import Runner
from pipeline.running.tally import Tally
from pipeline.selection.method_runs import MethodRun
from pipeline.storage.workspace import Workspace
from pipeline.training.stopping import NO_LIMITS, StoppingRule

# Up to this `cost_rank` a method only counts. Those methods set the first hurdles, and face none.
_LAST_COUNTING_RANK = 80


@dataclass
class Effort:
    """How much effort each method of one run gets. Call `note` as each fit ends.

    Attributes:
        required: The names of the methods in the champion's recipe, which are finished whatever they cost.
        budget: The run's time, if it has a limit.
        raced: The labels of the methods that are stopped if they fall far behind.
    """

    dataset: Dataset
    required: set[str]
    budget: Budget | None = None
    raced: frozenset[str] = frozenset()
    _finished: list[Evaluation] = field(default_factory=list, init=False)

    def batches(self, specs: Sequence[MethodSpec]) -> list[list[MethodSpec]]:
        """Return the methods in the order of training, cut where a stopping rule needs the results so far."""
        in_order = sorted(specs, key=lambda spec: spec.method.cost_rank)
        if self.budget:
            required_first = sorted(in_order, key=lambda spec: spec.method.name not in self.required)
            return [[spec] for spec in required_first]
        # A method with a popularity penalty reuses the fit of its unpenalised form. It goes last, since it would only
        # wait for that fit if the two ran side by side.
        in_order.sort(key=lambda spec: spec.settings.popularity_penalty != 0)
        if not self.raced:
            return [in_order]
        counting = [spec for spec in in_order if spec.method.cost_rank <= _LAST_COUNTING_RANK]
        solving = [spec for spec in in_order if spec not in counting and not spec.is_by_gradient]
        by_gradient = [spec for spec in in_order if spec not in counting and spec.is_by_gradient]
        return [counting, *([spec] for spec in solving), by_gradient]

    def stopping_rules(self, workspace: Workspace, batch: Sequence[MethodSpec]) -> dict[str, StoppingRule]:
        """Return the limits on each fit of a batch that is about to start, by its label."""
        rules = {spec.label: NO_LIMITS for spec in batch}
        # A run must end with some model to serve, however little time it has.
        has_a_model = any(evaluation.model.eligible for evaluation in self._finished)
        if self.budget and (self.required or has_a_model):
            for spec in batch:
                if spec.method.name not in self.required:
                    rules[spec.label] = StoppingRule(deadline=time.time() + self.budget.max_fit_seconds(spec))

        racers = [spec for spec in batch if spec.label in self.raced]
        if racers:
            # Fits end in any order, which must not decide a tie for the lead.
            finished = sorted(self._finished, key=lambda evaluation: evaluation.name)
            hurdles = set_hurdles(workspace, self.dataset, finished)
            rules |= {spec.label: StoppingRule(hurdles=hurdles.of(spec)) for spec in racers}
        return rules

    def note(self, spec: MethodSpec, run: MethodRun) -> None:
        """Record a method's validation figures and times, on which later stopping rules depend."""
        self._finished += run.evaluations
        if self.budget and run.evaluations:
            fitting = sum(fit.record.seconds for fit in run.evaluations[0].model.components[0].fits)
            measuring = max(0.0, run.times[-1] - run.times[0] - fitting)
            self.budget.note(spec, fitting, measuring)


def choose_raced(
    workspace: Workspace, study: Study, dataset: Dataset, plan: Plan, required: set[str]
) -> frozenset[str]:
    """Return the labels of the methods that may be stopped. The others are finished however they do.

    Those are the methods that the user chose or gave a setting, those of the champion's recipe, and those that answer a
    question about a bias. A finished method draws in its controls.
    """
    statuses = {bias["bias"]: bias["status"] for bias in measure_biases(study, workspace, dataset)}
    finished = set()
    for spec in plan.specs:
        is_chosen = spec.fixed or (spec.label in study.methods and spec.label not in DEFAULT_METHODS)
        if is_chosen or spec.method.name in required or _answers_a_question(dataset, spec.method, statuses):
            finished.add(spec.label)
    others = {spec.label for spec in plan.specs} - finished
    return frozenset(others - {spec.label for spec in stopped_methods_to_finish(plan.specs, others)})


def _answers_a_question(dataset: Dataset, method: Method[Any], bias_statuses: Mapping[str, str]) -> bool:
    """Return whether this log can say if a causal method's correction helps, and has or may have its bias."""
    status = bias_statuses.get(method.measured_bias, "unknown")
    if not method.measured_bias and "present" in bias_statuses.values():
        # A method that names no one bias, as the funnel does not, is taken to answer for any.
        status = "present"
    if method.role != "causal" or status == "absent":
        return False
    if status == "present":
        return find_judging_view(dataset, method, dataset.split.record.views) is not None
    # A method learns the bias first and its correction later, so on a view without the bias its first epochs mislead.
    view = dataset.for_fitting.objective.view
    return view in FAIR_TO_CLICK_BIAS and view in (*method.judging_views, *method.fair_views)


def train_methods(
    runner: Runner, workspace: Workspace, effort: Effort, specs: Sequence[MethodSpec]
) -> Iterator[MethodRun]:
    """Train the methods, and yield each one's run as it ends."""
    tally = Tally(effort.dataset, specs)
    for run in _train_in_order(runner, workspace, effort, specs):
        tally.note(run)
        yield run


def _train_in_order(
    runner: Runner, workspace: Workspace, effort: Effort, specs: Sequence[MethodSpec]
) -> Iterator[MethodRun]:
    """Yield each method's run. One that was stopped waits for its fellows, if those may have it finished after all."""
    for batch in effort.batches(specs):
        stopped = {}
        for run in _train_batch(runner, workspace, effort, batch, effort.stopping_rules(workspace, batch)):
            if run.hopeless and stopped_methods_to_finish(batch, {run.label}):
                stopped[run.label] = run
            else:
                yield run

        owed = stopped_methods_to_finish(batch, set(stopped))
        yield from _train_batch(runner, workspace, effort, owed, {spec.label: NO_LIMITS for spec in owed})
        owed_labels = {spec.label for spec in owed}
        yield from (run for label, run in stopped.items() if label not in owed_labels)


def _train_batch(
    runner: Runner, workspace: Workspace, effort: Effort, batch: Sequence[MethodSpec], rules: dict[str, StoppingRule]
) -> Iterator[MethodRun]:
    dataset = effort.dataset
    calls = {}
    for spec in batch:
        if rules[spec.label].deadline <= time.time():
            yield MethodRun(spec.label, left_out=True)
        else:
            calls[f"train {spec.label}"] = (workspace, dataset, spec, rules[spec.label])
    if not calls:
        return

    # On a large log a closed-form fit keeps every core busy, but a fit by gradient does not.
    is_by_gradient = all(spec.is_by_gradient for spec in batch)
    two_at_a_time = bool(effort.raced) and is_by_gradient and len(calls) > 1 and can_share_a_process(dataset, batch)
    specs = {spec.label: spec for spec in batch}
    with runner.side_by_side(dataset.device, wanted=two_at_a_time):
        for run in runner.run_each(steps.train, calls):
            effort.note(specs[run.label], run)
            yield run


def stopped_methods_to_finish(specs: Sequence[MethodSpec], stopped: set[str]) -> list[MethodSpec]:
    """Return the stopped methods that must be finished after all, so that no comparison is with a partial fit.

    A causal method and its controls are all stopped or all finished, and so are methods that share a fit. `stopped`
    holds the stopped methods' labels.
    """
    groups = []
    for spec in specs:
        groups.append({other.method.name for other in specs if other.cache_key() == spec.cache_key()})
        if spec.method.role == "causal":
            groups.append({spec.method.name, *spec.method.controls(spec.settings)})

    to_finish = {spec.method.name for spec in specs if spec.label not in stopped}
    # Groups may share a control, so finishing one group can draw in another. One pass per group covers any chain.
    for _ in groups:
        for group in groups:
            if group & to_finish:
                to_finish |= group
    return [spec for spec in specs if spec.label in stopped and spec.method.name in to_finish]


def train_combiners(
    runner: Runner, workspace: Workspace, effort: Effort, plan: Plan, method_runs: Sequence[MethodRun]
) -> Iterator[MethodRun]:
    """Yield each blend, stack and ranker of the trained methods, in the plan's order."""
    calls = {}
    for label, settings in plan.combiners.items():
        calls[label] = (workspace, effort.dataset, label, settings, method_runs)
    if effort.budget is None:
        by_label = {run.label: run for run in runner.run_each(steps.combine, calls)}
        for label in plan.combiners:
            yield by_label[label]
        return

    for label, settings in plan.combiners.items():
        if effort.budget.allows(settings):
            yield runner.run(steps.combine.named(label), *calls[label])
        else:
            yield MethodRun(label, left_out=True)
