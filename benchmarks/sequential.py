"""How often simulated A/B tests that are read every day declare a winner."""

from dataclasses import dataclass

import numpy as np

from benchmarks.measuring import print_table
from pipeline.metrics.sequential import lift
from pipeline.report.forecast import sequential_users_per_arm

DAYS = 30


@dataclass(frozen=True)
class Crowd:
    """Each user's daily rate of clicks is log-normal with this `spread`, and varies again from day to day.

    Users arrive over the first `arriving` days, and a share of them has a past in the log.
    """

    users: int = 2000
    spread: float = 1.5
    share: float = 0.5
    gain: float = 0.0
    arriving: int = DAYS
    with_a_past: float = 0.6

    def sums(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Each user's arm, first day and clicks before the test; and their clicks up to each day."""
        rate, entered = 0.3 * rng.lognormal(0, self.spread, self.users), rng.integers(self.arriving, size=self.users)
        is_challenger, has_past = rng.random((2, self.users)) < [[self.share], [self.with_a_past]]
        before = rng.poisson(28 * rate * rng.gamma(4, 0.25, self.users)) * has_past
        daily = rate * (1 + self.gain * is_challenger) * (np.arange(DAYS)[:, None] >= entered)
        return is_challenger, entered, before, rng.negative_binomial(1, 1 / (1 + daily)).cumsum(0)

    def first_verdict(self, seed: int) -> int:
        """1 if the challenger is the first to be declared the winner, −1 if the control is, and else 0."""
        is_challenger, entered, before, sums = self.sums(np.random.default_rng(seed))
        for day in range(DAYS):
            here, days = entered <= day, day + 1.0 - entered
            found = lift(
                sums[day, here].astype(float), is_challenger[here], np.column_stack([days, before * days])[here]
            )
            if found.low is not None and found.low * found.high > 0:
                return int(np.sign(found.low))
        return 0


def at_the_forecasts_size(spread: float, with_a_past: float) -> Crowd:
    clicks = Crowd(50_000, spread).sums(np.random.default_rng(0))[3][-1]
    return Crowd(2 * sequential_users_per_arm(clicks.astype(float), 0.05), spread, gain=0.05, with_a_past=with_a_past)


def main() -> None:
    crowds = {
        "Equal arms": (Crowd(), 1000),
        "Equal arms, all there from the first day, none with a past": (Crowd(arriving=1, with_a_past=0), 1000),
        "Equal arms, a tenth in the challenger, spread 2": (Crowd(share=0.1, spread=2), 1000),
        "A gain of 5%, spread 0.7, none with a past": (at_the_forecasts_size(0.7, 0), 200),
        "A gain of 5%, spread 0.7": (at_the_forecasts_size(0.7, 0.6), 200),
    }
    rows = []
    for name, (crowd, tests) in crowds.items():
        verdicts = np.array([crowd.first_verdict(seed) for seed in range(tests)])
        rows.append(
            [name, f"{crowd.users:,}", f"{tests:,}", f"{np.mean(verdicts == 1):.1%}", f"{np.mean(verdicts == -1):.1%}"]
        )
    print_table(["Tests", "Users", "How many", "The challenger wins", "The control wins"], rows)


if __name__ == "__main__":
    main()
