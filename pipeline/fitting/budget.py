"""`run --minutes`: the cheapest methods first, and only while there is still time to finish the run."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pipeline.fitting.plan import Combiner, RankerSettings
from pipeline.fitting.spec import MethodSpec
from pipeline.training import TrainingSettings

# Roughly by what a fit costs on a CPU, with any other method last. A control stands beside its causal method. Rescaled
# EASE includes the plain one, and chance is measured in any case, so those two can wait.
_CHEAPEST_FIRST = (
    *("popularity", "ctr", "ctr-deep", "trending", "repeat", "content", "content-deep", "covisit"),
    *(
        "ease-rescaled",
        "ease-sparse-rescaled",
        "ease-deep",
        "ease-sparse-deep",
        "mf-pnsm",
        "dice",
        "ease",
        "ease-sparse",
    ),
    *("ials", "mf", "mf-penalised", "ips", "funnel-deep-only", "funnel", "two-tower", "vbpr", "causalrec"),
)
# What is still to do, in terms of what has been done. A refit by gradient has more rows, but no wasted epochs. Any
# other is of one setting, where the fit tried several.
_REFIT_BY_GRADIENT, _OTHER_REFIT, _REFITTED = 0.9, 0.25, 2
_TEST_AND_BLEND, _RANKER = 2.5, 4
_REGISTERING_SECONDS = 8


class OutOfTime(Exception):
    """A fit would leave too little time to finish the run. Its last checkpoint is kept."""


def cheapest_first(specs: Sequence[MethodSpec], required: Collection[str]) -> list[MethodSpec]:
    """The methods that are `required` go before all others."""
    order = {name: place for place, name in enumerate(_CHEAPEST_FIRST)}
    return sorted(specs, key=lambda spec: (spec.method.name not in required, order.get(spec.method.name, len(order))))


@dataclass
class Budget:
    """The run `ends` then, in seconds since 1970. `preparing` is how long the data took, as the refit's will again."""

    ends: float
    preparing: float
    _refits: list[float] = field(default_factory=list)
    _measuring: float = 0.0

    def note(self, spec: MethodSpec, fitting: float, measuring: float) -> None:
        """How long a finished method took to fit, whenever that was, and how long it has just taken to measure."""
        self._refits.append(_refit_share(spec) * fitting)
        self._measuring += measuring

    @property
    def spare(self) -> float:
        """The seconds that are left besides the test, the blend, the refit of the slowest methods and registering."""
        refits = sum(sorted(self._refits)[-_REFITTED:])
        finishing = _TEST_AND_BLEND * self._measuring + refits + self.preparing / 2 + _REGISTERING_SECONDS
        return self.ends - time.time() - finishing

    def allows(self, combiner: Combiner) -> bool:
        """Time has been kept for a blend or a stack. A ranker's trees cannot be stopped, and cost like a few fits."""
        needed = _RANKER * max(self._refits, default=0.0) if isinstance(combiner, RankerSettings) else -self._measuring
        return self.spare > needed

    def longest_fit(self, spec: MethodSpec) -> float:
        """How long this fit may take. If it joins the slowest, its own refit takes the place of one of theirs."""
        displaced = sorted([0.0] * _REFITTED + self._refits)[-_REFITTED]
        return min(self.spare, (self.spare + displaced) / (1 + _refit_share(spec)))


def _refit_share(spec: MethodSpec) -> float:
    return _REFIT_BY_GRADIENT if isinstance(spec.settings, TrainingSettings) else _OTHER_REFIT
