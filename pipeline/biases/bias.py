"""What is said of one bias, and the ratio of two rates by which most are measured."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

Floats = NDArray[np.float64]
Status = Literal["present", "absent", "unknown"]

Z = 1.959964
# With fewer events on either side, a ratio is too skewed for its interval to hold.
_FEWEST_EVENTS = 20


class Bias(TypedDict):
    """`value` has the 95% interval from `low` to `high`. docs/evaluation.md says what it is for each bias."""

    bias: str
    status: Status
    value: float | None
    low: float | None
    high: float | None
    sentence: str


class Figure(NamedTuple):
    value: float
    low: float
    high: float

    def status(self, matters: float, small: float) -> Status:
        """`present` if it is surely above what `matters`, and else `absent` if it is surely `small`."""
        return "present" if self.low > matters else "absent" if self.high < small else "unknown"

    def times(self) -> str:
        return f"{self.value:.2f} times as often ({self.low:.2f} to {self.high:.2f})"

    def of(self, bias: str, status: Status, sentence: str) -> Bias:
        sentence += " It would take more rows to tell whether that matters." * (status == "unknown")
        return Bias(bias=bias, status=status, value=self.value, low=self.low, high=self.high, sentence=sentence)


def unknown(bias: str, needs: str, known: str = "") -> Bias:
    sentence = f"{known} To tell, it would take {needs}.".lstrip()
    return Bias(bias=bias, status="unknown", value=None, low=None, high=None, sentence=sentence)


def ratio(observed: tuple[Floats, Floats], expected: tuple[Floats, Floats]) -> Figure | None:
    """Σ observed / Σ expected on one side, over the same on the other. None if there is too little to tell.

    Each entry is an item or a user, whose rows vary together. The interval is the delta method's.
    """
    if min(each.sum() for each in observed) < _FEWEST_EVENTS or min(map(np.count_nonzero, expected)) < _FEWEST_EVENTS:
        return None
    rates = [got.sum() / due.sum() for got, due in zip(observed, expected, strict=True)]
    shares = (got / got.sum() - due / due.sum() for got, due in zip(observed, expected, strict=True))
    value, reach = float(rates[0] / rates[1]), math.exp(Z * math.sqrt(sum(np.square(each).sum() for each in shares)))
    return Figure(value, value / reach, value * reach)
