"""What is served for an alias: its version's model, with the newest sound clicks and stock that any version holds."""

import logging
from functools import cache
from typing import NamedTuple

from flows.mlflow.registry import Registry
from flows.mlflow.retries import gist, retried
from flows.mlflow.steering import CLICKS_TAG, STOCK_TAG, Steering
from flows.mlflow.tags import DATA_TAG, origin_of, read_at
from flows.mlflow.version_files import FILES_TAG
from pipeline.placing.catching_up import can_catch_up, caught_up, restocked
from pipeline.scoring.recommender import Recommender
from pipeline.storage.digests import digest_of

log = logging.getLogger("recause")


class Edition(NamedTuple):
    """A `version`, which was trained as `origin`. It takes its `clicks` and its `stock` from those versions, if any.

    `files` changes when any of them is written again, as it is when a user is forgotten.
    """

    version: int
    origin: int
    clicks: int | None = None
    stock: int | None = None
    files: tuple[str, ...] = ()

    def __str__(self) -> str:
        sources = (("clicks and stock", self.clicks), ("stock", self.stock))
        return f"version {self.version}" + "".join(f", with the {what} of version {n}" for what, n in sources if n)


def edition_of(registry: Registry, steering: Steering, number: int) -> Edition:
    newest = version = registry.version(number)
    sources: list[int | None] = [None, None]
    used = [version]
    for place, tag in enumerate((CLICKS_TAG, STOCK_TAG) if not steering.is_frozen else ()):
        for later in filter(None, (registry.find(each) for each in steering.numbers(tag) if each != number)):
            if read_at(later) > read_at(newest) and later.tags.get(DATA_TAG) != newest.tags.get(DATA_TAG):
                sources[place], newest = int(later.version), later
                used.append(later)
    files = tuple(digest_of(each.tags[FILES_TAG]) for each in used if FILES_TAG in each.tags)
    return Edition(number, origin_of(version), sources[0], sources[1], files)


def load_edition(registry: Registry, edition: Edition) -> tuple[Recommender, str | None]:
    """The model, and any problem. A rollback must work even if the later versions are damaged."""
    model = (load := cache(registry.load))(edition.version)
    try:
        if edition.clicks:
            trained, later = load(edition.origin), load(edition.clicks)
            model = caught_up(trained, later) if can_catch_up(trained, later) else restocked(model, later)
        return restocked(model, load(edition.stock)) if edition.stock else model, None
    except Exception as error:  # A damaged model can fail in any way.
        return model, f"Version {edition.version} lacks the newest clicks or stock, which do not load: {gist(error)}"


@retried
def load_served(registry: Registry, number: int | None = None) -> Recommender:
    """The champion as it is served, or exactly the version with this number."""
    steering = Steering.of(registry)
    if number is not None or steering.champion is None:
        return registry.load(number)
    model, problem = load_edition(registry, edition_of(registry, steering, steering.champion))
    if problem:
        log.warning(problem)
    return model
