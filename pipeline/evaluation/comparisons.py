"""The paired comparisons on test that the verdict rests on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
    """A correction is judged against its uncorrected reading only on a randomised log: logged views prefer the bias."""
    pairs = list(dict.fromkeys(_pairs(test, baseline, winner)))
    randomised = "randomised" in dataset.views("test")
    views = ["randomised" if pair.kind == "uncorrected" and randomised else dataset.objective.view for pair in pairs]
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
    for name, contender in singles.items():
        entry = contender.members[0].entry
        if contender.role == "causal":
            for control in entry.method.controls(entry.settings):
                found = [
                    other
                    for other, each in singles.items()
                    if (each.members[0].entry.name, each.members[0].reading) == (control, "")
                ]
                if found:
                    yield _Pair(name, control if control in found else found[0], "control")
            if baseline:
                yield _Pair(name, baseline, "baseline")
        elif contender.role == "uncorrected":
            yield _Pair(entry.label, name, "uncorrected")
        elif contender.role == "corrected" and name == contender.members[0].name and entry.label in singles:
            yield _Pair(name, entry.label, "uncorrected")
    if baseline and winner != baseline:
        yield _Pair(winner, baseline, "baseline")
