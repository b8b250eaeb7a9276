"""How quickly a log's clicks go out of date. The fallback and the ranker both lean on it."""

from itertools import pairwise
from pathlib import Path

import torch

from pipeline.config.durations import microseconds
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.ingest.periods import boundaries, suited_period
from pipeline.methods.trending import HALF_LIVES
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record

_LIST = 20
_PERIODS = 8


class HalfLifeRecord(Record):
    half_life: str


def half_life_of_clicks(job: Job, dataset: Dataset) -> str | None:
    """The half-life whose lists would have held most clicks of the last training periods, or None without times.

    It is chosen inside the training rows, since a validation part that is drawn at random cannot reward recency.
    """
    if not dataset.profile.timed:
        return None
    given = job.study.split.period if dataset.split.refreshes else None

    def build(_: Path) -> HalfLifeRecord:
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
        return HalfLifeRecord(half_life=max(held, key=lambda half_life: held[half_life]))

    inputs = [dataset.graph.stage.digest(), given]
    return job.workspace.stage("half_life", HalfLifeRecord, build, version=1, inputs=inputs).record.half_life
