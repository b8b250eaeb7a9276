"""The stack: a ranker over the other methods' standardised scores, learnt from labelled validation rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from data_contracts import Parts
from pipeline.dataset import held_out
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.evaluation.untrained import POPULARITY
from pipeline.fitting.plan import WITHOUT_CAUSAL, StackSettings
from pipeline.fitting.trained import Component, CrossFit, Role, TrainedModel, Weights, terms_of
from pipeline.metrics.validator import affordable
from pipeline.scoring.rules.blend import standardised
from pipeline.scoring.scorer import Scorer
from pipeline.selection.blend import distinct_components
from pipeline.selection.guard import Guard, Shortfalls
from pipeline.selection.regression import Examples, cross_fitted, learn
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record

_TOP_UPS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1.0, 2.0)


class StackWeights(Record):
    """The weights from all of validation, and those of `CrossFit`."""

    weights: Weights
    cross_fitted: tuple[tuple[Weights, ...], ...]

    def with_more(self, number: int, share: float) -> "StackWeights":
        """With one component's weight raised by this share of the weights' total size."""

        def raised(row: Weights) -> Weights:
            return (*row[:number], round(row[number] + share * sum(map(abs, row)), 3), *row[number + 1 :])

        folds = tuple(tuple(map(raised, period)) for period in self.cross_fitted)
        return StackWeights(weights=raised(self.weights), cross_fitted=folds)


class StackRecord(Record):
    stacks: list[StackWeights]


def learn_stacks(
    job: Job, dataset: Dataset, label: str, settings: StackSettings, eligible: Sequence[Evaluation]
) -> list[TrainedModel]:
    """The stack, and if it had causal methods to choose from, the same without them."""
    # Popularity is always a term, so the method of that name would only repeat it.
    models = [each.model for each in eligible if each.model.name != POPULARITY] or [eligible[0].model]
    components = distinct_components(models)
    everything = list(range(len(components)))
    others = [number for number in everything if components[number].spec.method.role != "causal"]
    choices = [everything, others] if 0 < len(others) < len(components) else [everything]
    names: list[tuple[str, Role]] = [(label, "stack"), (f"{label}-{WITHOUT_CAUSAL}", "ablation")]
    learnt = _learnt(job, label, components, choices, settings.members, Guard.among(dataset, eligible))
    return [_model(*name, components, each) for name, each in zip(names, learnt, strict=False)]


def learn_again(
    job: Job, dataset: Dataset, label: str, components: Sequence[Component], rivals: Sequence[Evaluation]
) -> TrainedModel:
    """A stack of these very components. Its old weights have seen today's validation rows, so they are learnt anew."""
    everything = list(range(len(components)))
    (learnt,) = _learnt(job, label, components, [everything], None, Guard.among(dataset, rivals))
    return _model(label, "stack", components, learnt)


def _learnt(
    job: Job, label: str, components: Sequence[Component], choices: list[list[int]], most: int | None, guard: Guard
) -> list[StackWeights]:
    """A stack for each of `choices`, which number the components that it may use."""
    dataset = guard.dataset

    def build(_: Path) -> StackRecord:
        scorers, stacks = terms_of(dataset, components, job.device), []
        periods, shortfalls = list(_examples(dataset, scorers, job.device)), guard.shortfalls(scorers, job.device)
        for allowed in choices:
            weights = learn(Examples.joined(periods), allowed, most)
            stack = StackWeights(weights=weights, cross_fitted=cross_fitted(periods, allowed, most))
            stacks.append(_guarded(stack, allowed, shortfalls))
        return StackRecord(stacks=stacks)

    unweighted = TrainedModel("", "blend", tuple(replace(each, weight=1.0) for each in components))
    labels = [held_out.view_inputs(dataset, Parts.VALIDATION), dataset.labels]
    inputs = [unweighted.inputs(dataset), labels, choices, most, guard.inputs]
    return job.workspace.stage(f"stack:{label}", StackRecord, build, version=1, inputs=inputs).record.stacks


def _guarded(stack: StackWeights, allowed: list[int], shortfalls: Shortfalls) -> StackWeights:
    """The stack, with just enough of its best component on the guard's view added to keep the guard.

    The labels are blind to what the guard measures, so no regression on them would keep it.
    """

    def keeps_guard(option: StackWeights) -> bool:
        return max(shortfalls([option.weights, *chain(*option.cross_fitted)])) <= 0

    if keeps_guard(stack):
        return stack
    alone = np.eye(len(stack.weights))
    best = min(allowed, key=lambda number: shortfalls([tuple(alone[number])]))
    return next(filter(keeps_guard, (stack.with_more(best, share) for share in _TOP_UPS)), stack)


def _examples(dataset: Dataset, scorers: Sequence[Scorer], device: str) -> Iterator[Examples]:
    """The labelled rows of each validation period, scored as serving would have scored them then."""
    periods = dataset.split.periods[Parts.VALIDATION]
    for period in periods:
        parts = [Examples(np.zeros((0, len(scorers))), np.zeros(0, bool), np.zeros(0, np.int64))]
        if whole := held_out.load_views(dataset, period, device).get(dataset.labels or ""):
            view = affordable(whole, len(periods))
            current = [each.current(view.known) for each in scorers]
            for chunk in view.chunks():
                relevant, real = chunk.labels()
                scores = torch.stack([standardised(each, chunk.query, chunk.offer.to_score) for each in current], 2)
                scores = scores.masked_fill(~real[..., None], torch.nan)
                columns = scores - scores.nanmean(1, keepdim=True), relevant, chunk.query.users[:, None].expand_as(real)
                parts.append(Examples(*(column[real].cpu().numpy() for column in columns)))
        yield Examples.joined(parts)


def _model(name: str, role: Role, components: Sequence[Component], learnt: StackWeights) -> TrainedModel:
    *weights, popularity = learnt.weights
    chosen = [replace(each, weight=weight) for each, weight in zip(components, weights, strict=True) if weight]
    ordered = tuple(sorted(chosen, key=lambda each: -each.weight))
    return TrainedModel(name, role, ordered, -popularity or 0.0, CrossFit(tuple(components), learnt.cross_fitted))
