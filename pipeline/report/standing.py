"""Where the winner stands once it is registered: what is being served, and what changed since the last run."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.config.promotion import Advice
from pipeline.config.wording import listed, per_cent
from pipeline.fitting.recipe import Incumbent


class RunResult(NamedTuple):
    """A run's winner: the number of its version, and its recipe and record."""

    version: int
    record: Incumbent


class ServedModel(NamedTuple):
    method: str
    version: int

    def __str__(self) -> str:
        return f"{self.method} (version {self.version})"


class Serving(NamedTuple):
    """What servers show. There is a `control` only while an A/B test runs."""

    champion: ServedModel | None
    challenger: ServedModel | None = None
    control: ServedModel | None = None

    def sentence(self, remark: str = "") -> str:
        """Say what users get. A `remark` follows the champion's name."""
        if self.control:
            return f"Servers split the users between {self.control} and the challenger, {self.challenger}."
        if self.champion is None:
            return "Nothing is served."
        champion = f"{self.champion}, {remark}" if remark else self.champion
        return f"Servers show the champion, {champion}."


@dataclass(frozen=True)
class Standing:
    """What a run has left behind.

    Attributes:
        previous: The last run's winner.
        reason: Why the winner got the alias `champion`, or did not.
        remark: Words that follow the champion's name, where it is not a winner that ships.
        needs_another_run: Whether the champion changed during the run, so that the two were not compared.
        won_its_test: Whether the winner's methods won their last A/B test.
        has_met_the_champion: Whether an A/B test has set them against the champion's.
    """

    winner: RunResult
    previous: RunResult | None
    serving: Serving
    reason: str
    remark: str = ""
    needs_another_run: bool = False
    is_frozen: bool = False
    won_its_test: bool = False
    has_met_the_champion: bool = False

    @property
    def is_testing(self) -> bool:
        return self.serving.control is not None

    @property
    def is_champion(self) -> bool:
        """Whether the winner is the champion."""
        return self._is_the_winner(self.serving.champion)

    def serving_sentences(self, advice: Advice) -> str:
        """Say what users get, and where that leaves the winner."""
        version, serving = self.winner.version, self.serving
        if self.is_champion and not self.is_testing:
            return self._as_the_champion(advice)

        served = serving.sentence(self.remark)
        if self.is_testing and any(self._is_the_winner(model) for model in serving):
            return served
        if self._is_the_winner(serving.challenger):
            why = f", because {self.reason}" if advice == "ship" else ""
            return f"{served} The winner waits as the challenger (version {version}){why}."
        # The reason for a hold has just been given.
        why = "" if advice == "hold" else f", because {self.reason}"
        return f"{served} The winner is only stored, as version {version}{why}."

    def change_sentence(self) -> str:
        """Say what has changed since the `previous` run."""
        assert self.previous is not None
        if self.previous.version == self.winner.version:
            return "Nothing has changed since the last run."
        before, now = self.previous.record, self.winner.record
        changes = []
        if now.clicks == before.clicks:
            changes.append(f"the log has the same {now.clicks:,} pairs of user and item")
        else:
            changes.append(f"the log went from {before.clicks:,} pairs of user and item to {now.clicks:,}")
        if now.recipe.name == before.recipe.name:
            changes.append(f"the winner is still {now.recipe.name}")
        else:
            changes.append(f"the winner changed from {before.recipe.name} to {now.recipe.name}")
        if now.objective != before.objective:
            changes.append(f"it is now chosen by {now.objective} in place of {before.objective}")
        elif not before.is_comparable_with(now):
            changes.append("the study now measures it by other rules")
        elif before.value:
            changes.append(f"the score that chose it moved by {per_cent(now.value / before.value - 1, '+')}")
        return f"Since the last run (version {self.previous.version}), {listed(changes)}."

    def _as_the_champion(self, advice: Advice) -> str:
        sentence = f"It is the champion (version {self.winner.version})"
        if advice == "ship":
            sentence += ", so servers show it to all users."
        elif self.won_its_test:
            sentence += " and servers show it, since it has won an A/B test already."
        else:
            sentence += f" and servers show it, {self.remark or 'since it was being served already'}."
        if self.serving.challenger:
            sentence += f" The challenger, {self.serving.challenger}, still waits for an A/B test."
        return sentence

    def _is_the_winner(self, served: ServedModel | None) -> bool:
        return served is not None and served.version == self.winner.version
