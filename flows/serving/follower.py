"""The champion in memory, or an experiment's two arms, replaced when the registry changes."""

import logging
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from flows.mlflow.editions import Edition, edition_of, load_edition, require_champion
from flows.mlflow.registry import Registry
from flows.mlflow.retries import gist
from flows.mlflow.serving_state import read_state
from pipeline.config.errors import InputError
from pipeline.experiments.design import CONTROL, Design
from pipeline.scoring.recommender import Recommender

_SECONDS_BETWEEN_LOADS = 30

log = logging.getLogger("recause")


class Loaded(NamedTuple):
    edition: Edition
    model: Recommender


class Assignment(NamedTuple):
    """The user's `arm`, and whether another model answers in its place."""

    experiment: str
    arm: str
    substituted: bool


class Live(NamedTuple):
    """`arms` has those that have loaded, and `default` answers for any other. The champion is the control."""

    default: Loaded
    arms: dict[str, Loaded]
    experiment: Design | None

    def serving(self, user_id: str | None) -> tuple[Loaded, Assignment | None]:
        if self.experiment is None:
            return self.default, None
        arm = CONTROL if user_id is None else self.experiment.arm_of(user_id)
        return self.arms.get(arm, self.default), Assignment(self.experiment.id, arm, arm not in self.arms)


class Follower:
    """`live` is replaced whole, so a request that has read it finishes on the version that it started with."""

    live: Live

    def __init__(self, registry: Callable[[], Registry]) -> None:
        self._registry, self.name = registry, registry().name
        self.problems: list[str] = []
        self._failures: dict[Edition, tuple[float, str]] = {}
        self._update(None)

    def follow(self) -> None:
        """Look at the registry once. Whatever goes wrong, what is in memory goes on serving."""
        try:
            self._update(self.live)
        except Exception as error:  # Each kind of store has its own errors.
            self._note([f"The alias cannot be read: {gist(error)}"])

    def _update(self, before: Live | None) -> None:
        registry = self._registry()
        state = read_state(registry)
        champion = require_champion(registry, state)
        held = [before.default, *before.arms.values()] if before else []
        wanted = {arm: edition_of(registry, state, version) for arm, version in state.arms.items()}
        self._failures = {edition: failure for edition, failure in self._failures.items() if edition in wanted.values()}

        arms: dict[str, Loaded] = {}
        for arm, edition in wanted.items():
            if loaded := self._loaded(registry, edition, held):
                arms[arm] = loaded
        problems = [problem for _, problem in self._failures.values()]
        usable = [*arms.values(), *held]
        if not usable:
            raise InputError(" ".join(problems))
        if state.experiment:
            problems += [f"The {arm}'s users get another model." for arm in wanted if arm not in arms]
        if state.is_frozen:
            problems.append(f"Version {champion.number} is frozen, so it gets no news of clicks or of stock.")
        self.live = Live(usable[0], arms, state.experiment)
        if before and _described(before) != _described(self.live):
            log.info(f"Now serving {_described(self.live)}.")
        self._note(problems)

    def _loaded(self, registry: Registry, edition: Edition, held: list[Loaded]) -> Loaded | None:
        """That edition, or while it does not load an older one of the same trained model."""
        exact = next((each for each in held if each.edition == edition), None)
        again_at = self._failures[edition][0] if edition in self._failures else float("inf") if exact else 0
        if time.monotonic() >= again_at:
            try:
                model, problem = load_edition(registry, edition)
                exact = Loaded(edition, _warmed_up(model))
            except Exception as error:  # A damaged model can fail in any way.
                problem = f"Version {edition.version} does not load: {gist(error)}"
            self._failures.pop(edition, None)
            if problem:
                self._failures[edition] = time.monotonic() + _SECONDS_BETWEEN_LOADS, problem
        return exact or next((each for each in held if each.edition.origin == edition.origin), None)

    def _note(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self.problems:
                log.warning(f"{problem} Serving {_described(self.live)}.")
        self.problems = problems


def _warmed_up(model: Recommender) -> Recommender:
    # The arrays are mapped from files, which a repair may write again while we serve.
    model = deepcopy(replace(model))
    # These show that it answers, and build its indexes before a visitor has to wait for them.
    history = model.item_ids[:1] if model.reads_histories else None
    for candidates in (None, model.item_ids[:2]):
        model.recommend(model.user_ids[:1], history=history, candidates=candidates)
    model.recommend(history=[])
    return model


def _described(live: Live) -> str:
    if live.experiment is None:
        return str(live.default.edition)
    return "an experiment: " + "; ".join(f"the {arm} is {each.edition}" for arm, each in live.arms.items())
