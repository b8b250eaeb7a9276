"""The champion in memory, replaced when the alias moves."""

import logging
import time
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

from flows.mlflow.registry import Registry
from flows.mlflow.retries import gist
from pipeline.config.errors import InputError
from pipeline.scoring.recommender import Recommender

_SECONDS_BETWEEN_LOADS = 30

log = logging.getLogger("recause")


class Live(NamedTuple):
    version: int
    model: Recommender


class Follower:
    """`live` is replaced whole, so a request that has read it finishes on the version that it started with."""

    def __init__(self, registry: Callable[[], Registry]) -> None:
        self._registry = registry
        self.name = registry().name
        self.live = self._load(self._champion())
        self.problem: str | None = None
        self._failed = 0, 0.0

    def follow(self) -> None:
        """Look at the alias once. Whatever goes wrong, the version in memory goes on serving."""
        try:
            version = self._champion()
        except Exception as error:  # Each kind of store has its own errors.
            self._note(f"The alias cannot be read: {gist(error)}")
            return
        if version == self._failed[0] and time.monotonic() < self._failed[1]:
            return
        try:
            if version != self.live.version:
                self.live = self._load(version)
                log.info(f"Now serving version {version}.")
            self.problem = None
        except Exception as error:  # A damaged model can fail in any way.
            self._failed = version, time.monotonic() + _SECONDS_BETWEEN_LOADS
            self._note(f"Version {version} does not load: {gist(error)}")

    def _champion(self) -> int:
        if (champion := self._registry().champion()) is None:
            raise InputError(f"'{self.name}' has no champion. Run its study, or promote a version.")
        return int(champion.version)

    def _load(self, version: int) -> Live:
        # The arrays are mapped from files, which a repair may write again while we serve.
        model = deepcopy(self._registry().load(version))
        # These show that it answers, and build its indexes before a visitor has to wait for them.
        history = model.item_ids[:1] if model.reads_histories else None
        for candidates in (None, model.item_ids[:2]):
            model.recommend(model.user_ids[:1], history=history, candidates=candidates)
        model.recommend(history=[])
        return Live(version, model)

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            log.warning(f"{problem} Version {self.live.version} goes on serving.")
        self.problem = problem
