"""All that can change what a study serves."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from flows.promotion.state import Version
from pipeline.config.promotion import Advice, IncumbentStatus, PromotionMode, StandIn, StockNews
from pipeline.experiments.design import ArmName, Measure


class ExperimentTerms(NamedTuple):
    """An experiment's design, but for its arms."""

    id: str
    share: float
    measure: Measure
    started: datetime


class Registered(NamedTuple):
    """A version that has been stored and tried. A `fault` says why its lists are unfit to serve."""

    version: Version
    fault: str | None = None


@dataclass(frozen=True)
class RunFinished:
    """A run has registered its winner.

    Attributes:
        advice: What the run's own figures advise.
        reason: Why the winner won.
        safety_hold: Why the data or the model is broken, if it is.
        stock_news: How far the item file can be trusted under a safety hold.
        compared_with: The `recipe` of the version that was champion when the run began.
        incumbent: How that recipe did in this run.
        stand_ins: Those that have been registered so far. The winner is there under each role that it would fill.
        is_only_method: Whether the run was asked for a single method.
        is_randomised: Whether the objective is on items shown at random.
        terms: Those of the experiment that starts under mode = "test".
    """

    winner: Version
    advice: Advice
    reason: str
    mode: PromotionMode
    safety_hold: str | None
    stock_news: StockNews
    compared_with: str | None
    incumbent: IncumbentStatus
    stand_ins: Mapping[StandIn, Registered]
    is_only_method: bool
    is_randomised: bool
    terms: ExperimentTerms


@dataclass(frozen=True)
class Refreshed:
    """A refresh has brought a trained model up to date as `version`, or found that version up to date."""

    version: Version
    safety_hold: str | None
    stock_news: StockNews


@dataclass(frozen=True)
class PromotedByHand:
    """Someone has chosen the champion. With `freeze`, they also distrust any data that is newer than its own."""

    version: Version
    at: datetime
    freeze: bool = False


@dataclass(frozen=True)
class Unpinned:
    """Someone has let runs and refreshes move the champion again."""


@dataclass(frozen=True)
class AliasMoved:
    """Someone has moved one of our aliases through MLflow, or with a `version` of None removed it."""

    alias: str
    version: Version | None
    at: datetime


@dataclass(frozen=True)
class ExperimentStarted:
    """Someone has started an A/B test. A `control` of None is the champion."""

    challenger: Version
    control: Version | None
    terms: ExperimentTerms


@dataclass(frozen=True)
class ExperimentEnded:
    """The experiment with this `id` has ended, and `promoted` is the arm that is to be the champion, if any.

    `winner` is the arm that its last reading showed to be better. A pin holds against a run, and not against a person.
    """

    id: str
    at: datetime
    winner: ArmName | None
    promoted: ArmName | None
    by: Literal["hand", "run"]


Event = RunFinished | Refreshed | PromotedByHand | Unpinned | AliasMoved | ExperimentStarted | ExperimentEnded
