"""Where the champion stands once it is registered: whether it is live, and what changed since the last run."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.config.wording import listed, per_cent
from pipeline.fitting.recipe import Incumbent


class Version(NamedTuple):
    number: int
    record: Incumbent


@dataclass(frozen=True)
class Standing:
    """`new` holds this run's winner, and `previous` the last run's. `live` is the number that the alias points to.

    `reason` says why the alias moved or stayed, and `arm` which arm of a running A/B test the winner is, if any.
    """

    new: Version
    previous: Version | None
    live: int | None
    reason: str
    is_testing: bool = False
    arm: str | None = None

    def live_sentence(self, advice: str) -> str:
        if self.arm:
            return f"Some users see it now, as the {self.arm} of an A/B test. It is version {self.new.number}."
        if self.live != self.new.number:
            stays = f"version {self.live} is still served" if self.live else "nothing is served"
            # The reason for a hold has just been given.
            why = "" if advice == "hold" else f", because {self.reason}"
            return f"Users do not see it. It is stored as version {self.new.number}, but {stays}{why}."
        remark = "" if advice == "ship" else " This advice does not stop that."
        return f"It is already the champion, as version {self.live}, so servers now show it to all users.{remark}"

    def change_sentence(self) -> str:
        assert self.previous is not None
        if self.previous.number == self.new.number:
            return "Nothing has changed since the last run."
        before, now = self.previous.record, self.new.record
        size = f"the log went from {before.clicks:,} pairs of user and item to {now.clicks:,}"
        best = f"the best model changed from {before.recipe.name} to {now.recipe.name}"
        changes = [
            f"the log has the same {now.clicks:,} pairs of user and item" if now.clicks == before.clicks else size
        ]
        changes.append(f"the best model is still {now.recipe.name}" if now.recipe.name == before.recipe.name else best)
        if now.objective != before.objective:
            changes.append(f"it is now chosen by {now.objective} in place of {before.objective}")
        elif before.value:
            changes.append(f"the score that chose it moved by {per_cent(now.value / before.value - 1, '+')}")
        return f"Since the last run (version {self.previous.number}), {listed(changes)}."
