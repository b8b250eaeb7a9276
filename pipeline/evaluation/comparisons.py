"""The paired comparisons on test that the verdict rests on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from data_contracts.names import Parts, Views
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.metrics.statistics import ALPHA, holm, paired_difference

Kind = Literal["control", "baseline", "uncorrected"]
Outcome = Literal["better", "worse", "no clear difference", "cannot be judged"]


@dataclass(frozen=True)
class Comparison:
    """`method` less `against`, with its 95% interval. `p` is adjusted by Holm's rule over all that can be judged."""

    method: str
    against: str
    kind: Kind
    view: str
    metric: str
    difference: float
    low: float | None
    high: float | None
    p: float | None
    outcome: Outcome


class _Pair(NamedTuple):
    method: str
    against: str
    kind: Kind


def best_baseline(dataset: Dataset, validation: Mapping[str, Evaluation]) -> str | None:
    plain = [name for name, each in validation.items() if each.model.role == "baseline"]
    return max(plain, key=lambda name: validation[name].objective(dataset), default=None)


def compare(dataset: Dataset, test: Mapping[str, Evaluation], baseline: str | None, winner: str) -> list[Comparison]:
    """Compare causal methods with their controls and the best baseline, and the winner with that baseline.

    A correction is tested against its uncorrected variant only on a randomised log, since logged views prefer the bias.
    """
    pairs = list(dict.fromkeys(_pairs(test, baseline, winner)))
    randomised = Views.RANDOMISED in dataset.views(Parts.TEST)
    views = [
        Views.RANDOMISED if pair.kind == "uncorrected" and randomised else dataset.objective.view for pair in pairs
    ]
    metric = dataset.objective.metric
    gaps = [
        paired_difference(test[pair.method].sample(view, metric), test[pair.against].sample(view, metric))
        for pair, view in zip(pairs, views, strict=True)
    ]
    judged = [place for place, pair in enumerate(pairs) if randomised or pair.kind != "uncorrected"]
    adjusted = dict(zip(judged, holm([gaps[place].p for place in judged]), strict=True))
    return [
        Comparison(
            *pair,
            view,
            metric,
            gap.mean,
            gap.low,
            gap.high,
            adjusted.get(place),
            outcome_of(gap.mean, adjusted.get(place)),
        )
        for place, (pair, view, gap) in enumerate(zip(pairs, views, gaps, strict=True))
    ]


def outcome_of(difference: float, p: float | None) -> Outcome:
    if p is None:
        return "cannot be judged"
    return "no clear difference" if p >= ALPHA else "better" if difference > 0 else "worse"


def _pairs(test: Mapping[str, Evaluation], baseline: str | None, winner: str) -> Iterator[_Pair]:
    singles = {name: each.model for name, each in test.items() if each.model.role != "blend"}
    for name, model in singles.items():
        spec = model.components[0].spec
        if model.role == "causal":
            for control in spec.method.controls(spec.settings):
                found = [
                    other
                    for other, each in singles.items()
                    if (each.components[0].spec.method.name, each.components[0].variant) == (control, "")
                ]
                if found:
                    yield _Pair(name, control if control in found else found[0], "control")
            if baseline:
                yield _Pair(name, baseline, "baseline")
        elif model.role == "uncorrected":
            yield _Pair(spec.label, name, "uncorrected")
        elif model.role == "corrected" and name == model.components[0].name and spec.label in singles:
            yield _Pair(name, spec.label, "uncorrected")
    if baseline and winner != baseline:
        yield _Pair(winner, baseline, "baseline")
