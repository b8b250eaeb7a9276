"""The limits at which a fit is abandoned: a deadline, and the race. `pipeline.running.effort` sets them for each fit.

In the race, a fit is measured after epochs 1, 2, 4, 8 and 16. Its figure is then projected, as if its next two
doublings of epochs would each gain as much as the last did:

    projected = figure + 2 · (figure − the figure at half as many epochs)

It goes on if that is a large enough share of the way from chance to the leader, on any one of its hurdles. The share
rises from round to round. A method that is not validated after each epoch has only the first round, with the first
setting that it tries.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.config.wording import figure
from pipeline.scoring.model.scorer import Scorer

StopReason = Literal["out of time", "hopeless"]
# A fit's figure on each hurdle, by the hurdle's name.
Figures = dict[str, float]

# The share that a fit needs in order to join the winner, by the epochs that it has had. Epoch 1 only gives the slope.
SHARE_BY_EPOCHS = {1: 0.0, 2: 0.35, 4: 0.5, 8: 0.65, 16: 0.75}
_FIRST_ROUND = 2
# Where a fit is of use only if it comes first, it needs this many times that share.
_TO_LEAD = 1.25
_DOUBLINGS_AHEAD = 2


class FitStopped(Exception):
    """A fit was abandoned. Its last checkpoint is kept, so a later run can resume it.

    Attributes:
        reason: Which limit it met.
        when: For a hopeless fit, how far it had come, as in "after 4 epochs, with 0.01 where ease has 0.2".
    """

    def __init__(self, reason: StopReason, when: str = "") -> None:
        super().__init__(reason, when)
        self.reason = reason
        self.when = when


class Hurdle(NamedTuple):
    """One measure on validation, on which a fit may show that it is worth finishing.

    Attributes:
        name: The measure, such as "natural/ndcg@20".
        load: Given a device, returns the function that measures a scorer.
        chance: The figure of a random list.
        leader: The name of the best model so far.
        leaders_figure: Its figure.
        is_for_the_lead: Whether a fit is of use here only if it comes first, and not also as part of a blend.
    """

    name: str
    load: Callable[[str], Callable[[Scorer], float]]
    chance: float
    leader: str
    leaders_figure: float
    is_for_the_lead: bool = False

    def is_cleared(self, projected: float, epochs: int) -> bool:
        """Return whether a projected figure is enough, after this many epochs."""
        share = SHARE_BY_EPOCHS[epochs]
        if self.is_for_the_lead:
            share *= _TO_LEAD
        return projected - self.chance >= share * (self.leaders_figure - self.chance)


@dataclass(frozen=True)
class StoppingRule:
    """The limits on one fit. By default there are none.

    Attributes:
        deadline: The fit is out of time if it is still running then, in seconds since 1970.
        hurdles: Those of its race, with the objective first. Without any, the fit is not raced.
    """

    deadline: float = math.inf
    hurdles: tuple[Hurdle, ...] = ()

    def check_time(self) -> None:
        """Raise `FitStopped` if the deadline has passed."""
        if time.time() > self.deadline:
            raise FitStopped("out of time")


class Race:
    """One fit's race.

    Args:
        as_served: Makes a scorer of the fit ready to be measured.
    """

    def __init__(self, hurdles: Sequence[Hurdle], device: str, as_served: Callable[[Scorer], Scorer]) -> None:
        self._hurdles = hurdles
        self._validators = {hurdle.name: hurdle.load(device) for hurdle in hurdles}
        self._as_served = as_served

    def measure(self, scorers: Sequence[Scorer]) -> Figures:
        """Return the figure on each hurdle of whichever of a fit's scorers does best there."""
        served = [self._as_served(scorer) for scorer in scorers]
        return {name: max(map(validator, served)) for name, validator in self._validators.items()}

    def check_epochs(self, figures_by_epochs: Mapping[int, Figures], epochs: int) -> None:
        """Raise `FitStopped` if the fit clears no hurdle after this many epochs, which must end a round."""
        now = figures_by_epochs[epochs]
        # A fit that was begun outside a race, or in one with other hurdles, has no slope yet.
        earlier = figures_by_epochs.get(epochs // 2, {})
        for hurdle in self._hurdles:
            if hurdle.name not in earlier or hurdle.name not in now:
                return
            gain = now[hurdle.name] - earlier[hurdle.name]
            projected = max(earlier[hurdle.name], now[hurdle.name] + _DOUBLINGS_AHEAD * gain)
            if hurdle.is_cleared(projected, epochs):
                return
        raise FitStopped("hopeless", f"after {epochs} epochs, {self._describe(now)}")

    def check_first_setting(self, scorer: Scorer) -> None:
        """Raise `FitStopped` if the first scorer of a method without epochs clears no hurdle."""
        served = self._as_served(scorer)
        figures = {}
        for hurdle in self._hurdles:
            figures[hurdle.name] = self._validators[hurdle.name](served)
            if hurdle.is_cleared(figures[hurdle.name], _FIRST_ROUND):
                return
        raise FitStopped("hopeless", f"after its first setting, {self._describe(figures)}")

    def _describe(self, figures: Figures) -> str:
        objective = self._hurdles[0]
        own, leaders = figure(figures[objective.name], 3), figure(objective.leaders_figure, 3)
        return f"with {objective.name} {own} on validation, where {objective.leader} has about {leaders}"


NO_LIMITS = StoppingRule()
