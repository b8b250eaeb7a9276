"""A few users' lists under the champion and under a plain baseline."""

import base64
import io
from typing import Any

import numpy as np

from pipeline.evaluation.comparisons import best_baseline
from pipeline.features.media import load_image
from pipeline.features.sources import gather
from pipeline.selection.outcome import Outcome
from pipeline.selection.refit import recommender_of
from pipeline.sources.remote import File, here
from pipeline.storage.job import Job

_USERS = 3
_ITEMS = 6
_THUMBNAIL = (96, 96)


def sample_lists(job: Job, outcome: Outcome) -> list[dict[str, Any]]:
    """The users are drawn at random, and the lists come from the fits that were measured."""
    dataset = outcome.dataset
    winner = outcome.choice.winner
    plain = best_baseline(outcome.leaderboard.validation, dataset.objective.view, dataset.objective.metric, winner)
    models = {name: recommender_of(dataset, outcome.test[name].model) for name in (winner, plain) if name is not None}
    champion = models[winner]
    users = np.random.default_rng(job.study.seed).permutation(champion.modelled.nonzero()[:, 0].numpy())[:_USERS]
    pictured = dataset.profile.named(kind="image")
    images = gather(job, pictured[0], dataset.tables).files if pictured else {}

    def cards(name: str, user: str) -> list[dict[str, str | None]]:
        listed = [row["item_id"] for row in models[name].recommend([user], _ITEMS)]
        return [{"title": champion.title_of(item) or item, "image": _thumbnail(images.get(item))} for item in listed]

    user_ids = [champion.user_ids[row] for row in users]
    return [{name: cards(name, user) for name in models} for user in user_ids]


def _thumbnail(file: File | None) -> str | None:
    if file is None:
        return None
    try:
        with here(file) as path:
            image = load_image(path)
    except Exception:  # The feature stage has already counted and named it.
        return None
    image.thumbnail(_THUMBNAIL)
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
