"""The stack: a ranker over the other methods' standardised scores, learnt from labelled validation rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from data_contracts.names import Parts
from pipeline.config.errors import FitError
from pipeline.dataset import held_out, tensors
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.evaluation.untrained import POPULARITY
from pipeline.fitting.plan import WITHOUT_CAUSAL, StackSettings
from pipeline.fitting.trained import Component, CrossFit, Role, TrainedModel, Weights
from pipeline.metrics.validator import affordable, means
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.wrappers import log_popularity, standardised
from pipeline.selection.blend import distinct_components
from pipeline.selection.guard import guarded_value
from pipeline.selection.regression import Examples, cross_fitted, learn
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record

_TOP_UPS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1.0, 2.0)


class Learnt(Record):
    """The weights from all of validation, and those of `CrossFit`."""

    weights: Weights
    cross_fitted: tuple[tuple[Weights, ...], ...]

    def with_more(self, place: int, share: float) -> "Learnt":
        """With one component's weight raised by this share of the weights' total size."""

        def raised(row: Weights) -> Weights:
            return (*row[:place], round(row[place] + share * sum(map(abs, row)), 3), *row[place + 1 :])

        folds = tuple(tuple(map(raised, period)) for period in self.cross_fitted)
        return Learnt(weights=raised(self.weights), cross_fitted=folds)


class StackRecord(Record):
    stacks: list[Learnt]


def learn_stacks(
    job: Job, dataset: Dataset, label: str, settings: StackSettings, evaluations: Sequence[Evaluation]
) -> list[TrainedModel]:
    """The stack, and if it had causal methods to choose from, the same without them."""
    eligible = [each for each in evaluations if each.model.eligible]
    if not eligible:
        raise FitError("there is no method to stack")
    # Popularity is always a term, so the method of that name would only repeat it.
    models = [each.model for each in eligible if each.model.name != POPULARITY] or [eligible[0].model]
    components = distinct_components(models)
    everything = list(range(len(components)))
    others = [place for place in everything if components[place].spec.method.role != "causal"]
    choices = [everything, others] if 0 < len(others) < len(components) else [everything]
    names: list[tuple[str, Role]] = [(label, "stack"), (f"{label}-{WITHOUT_CAUSAL}", "ablation")]
    learnt = _learnt(job, dataset, label, components, choices, settings.members, _guard_leader(dataset, eligible))
    return [_model(*name, components, each) for name, each in zip(names, learnt, strict=False)]


def learn_again(
    job: Job, dataset: Dataset, label: str, components: Sequence[Component], rivals: Sequence[Evaluation]
) -> TrainedModel:
    """A stack of these very components. Its old weights have seen today's validation rows, so they are learnt anew."""
    (learnt,) = _learnt(
        job, dataset, label, components, [list(range(len(components)))], None, _guard_leader(dataset, rivals)
    )
    return _model(label, "stack", components, learnt)


def _guard_leader(dataset: Dataset, evaluations: Sequence[Evaluation]) -> TrainedModel | None:
    eligible = [each for each in evaluations if dataset.guard and each.model.eligible]
    return max(eligible, key=lambda each: guarded_value(dataset, each)).model if eligible else None


def _learnt(
    job: Job,
    dataset: Dataset,
    label: str,
    components: Sequence[Component],
    choices: list[list[int]],
    most: int | None,
    leader: TrainedModel | None,
) -> list[Learnt]:
    """A stack for each of `choices`, which number the components that it may use. `leader` is best on the guard."""

    def build(_: Path) -> StackRecord:
        scorers = [each.scorer(0, job.device) for each in components]
        scorers.append(log_popularity(tensors.click_counts(dataset, job.device)[1]))
        periods, stacks = list(_examples(dataset, scorers, job.device)), []
        for allowed in choices:
            weights = learn(Examples.joined(periods), allowed, most)
            stacks.append(Learnt(weights=weights, cross_fitted=cross_fitted(periods, allowed, most)))
        if leader:
            stacks = list(_guarded(job, dataset, scorers, leader, zip(stacks, choices, strict=True)))
        return StackRecord(stacks=stacks)

    unweighted = TrainedModel("", "blend", tuple(replace(each, weight=1.0) for each in components))
    inputs = [
        [unweighted.inputs(dataset), held_out.view_inputs(dataset, Parts.VALIDATION), dataset.labels, choices, most],
        leader and [leader.inputs(dataset), str(dataset.guard)],
    ]
    return job.workspace.stage(f"stack:{label}", StackRecord, build, version=1, inputs=inputs).record.stacks


def _guarded(
    job: Job, dataset: Dataset, scorers: list[Scorer], leader: TrainedModel, stacks: Iterable[tuple[Learnt, list[int]]]
) -> Iterator[Learnt]:
    """Each stack, with just enough of its best component on the guard's view added to keep the guard.

    The labels are blind to what the guard measures, so no regression on them would keep it.
    """
    assert dataset.guard is not None
    validator, seen = held_out.validator(dataset, job.device, dataset.guard.on), tensors.seen_items(dataset, job.device)
    floor = dataset.guard.share * validator(leader.scorer(dataset, job.device))
    value_of = cache(lambda place: validator(scorers[place]))

    def keeps_guard(stack: Learnt) -> bool:
        rows = np.array([stack.weights, *chain(*stack.cross_fitted)])
        used = np.flatnonzero(rows.any(0))
        return min(means(validator.blends([scorers[place] for place in used], seen, rows[:, used].tolist()))) >= floor

    for stack, allowed in stacks:
        options = (stack.with_more(max(allowed, key=value_of), share) if share else stack for share in _TOP_UPS)
        yield next(filter(keeps_guard, options), stack)


def _examples(dataset: Dataset, scorers: Sequence[Scorer], device: str) -> Iterator[Examples]:
    """The labelled rows of each validation period, scored as serving would have scored them then."""
    periods, seen = dataset.split.periods[Parts.VALIDATION], tensors.seen_items(dataset, device)
    for period in periods:
        parts = [Examples(np.zeros((0, len(scorers))), np.zeros(0, bool), np.zeros(0, np.int64))]
        if whole := held_out.load_views(dataset, period, device).get(dataset.labels or ""):
            view = affordable(whole, len(periods))
            current, past = [view.current(each) for each in scorers], view.update.seen if view.update else seen
            for chunk in view.chunks():
                relevant, real = view.labels(chunk)
                scores = torch.stack([standardised(each, past, chunk.users, chunk.candidates) for each in current], 2)
                scores = scores.masked_fill(~real[..., None], torch.nan)
                columns = scores - scores.nanmean(1, keepdim=True), relevant, chunk.users[:, None].expand_as(real)
                parts.append(Examples(*(column[real].cpu().numpy() for column in columns)))
        yield Examples.joined(parts)


def _model(name: str, role: Role, components: Sequence[Component], learnt: Learnt) -> TrainedModel:
    *weights, popularity = learnt.weights
    chosen = [replace(each, weight=weight) for each, weight in zip(components, weights, strict=True) if weight]
    ordered = tuple(sorted(chosen, key=lambda each: -each.weight))
    return TrainedModel(name, role, ordered, -popularity or 0.0, CrossFit(tuple(components), learnt.cross_fitted))
