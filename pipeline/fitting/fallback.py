"""The list for a visitor about whom nothing is known: what is trending, or without times the most clicked."""

from itertools import pairwise
from pathlib import Path

import torch

from pipeline.config.durations import microseconds
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.ingest.periods import boundaries, suited_period
from pipeline.methods.trending import HALF_LIVES
from pipeline.scoring.query import Known
from pipeline.scoring.rules.counts import most_clicked
from pipeline.scoring.scorer import Scorer
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record

_LIST = 20
_PERIODS = 8


class FallbackRecord(Record):
    half_life: str


def fallback_half_life(job: Job, dataset: Dataset) -> str | None:
    """The half-life whose lists would have held most clicks of the last training periods, or None without times.

    It is chosen inside the training rows, since a validation part that is drawn at random cannot reward recency.
    """
    if not dataset.profile.timed:
        return None
    given = job.study.split.period if dataset.split.refreshes else None

    def build(_: Path) -> FallbackRecord:
        history = tensors.known_of(dataset, "cpu").history
        user, item, time = history.distinct.items.rows, history.distinct.items.values, history.latest
        period = given or suited_period(user.numpy(), time.numpy()) or job.study.split.period
        held = dict.fromkeys(HALF_LIVES, 0)
        for start, end in pairwise(boundaries(time.numpy(), period, _PERIODS).tolist()):
            earlier = (time < start).nonzero()[:, 0]
            clicks = item[(time >= start) & (time < end)].bincount(minlength=dataset.profile.items)
            items, ages = item[earlier], (start - time[earlier]).float()
            for half_life in held:
                weights = (-ages / microseconds(half_life)).clamp(min=-60).exp2()
                counts = torch.zeros(len(clicks)).index_add_(0, items, weights)
                held[half_life] += int(clicks[counts.topk(min(_LIST, len(counts) // 4 + 1)).indices].sum())
        return FallbackRecord(half_life=max(held, key=lambda half_life: held[half_life]))

    inputs = [dataset.graph.stage.digest(), given]
    return job.workspace.stage("fallback", FallbackRecord, build, version=1, inputs=inputs).record.half_life


def fallback_scorer(known: Known, half_life: str | None) -> Scorer:
    return most_clicked(known.history, known.items, microseconds(half_life) if half_life else None)
