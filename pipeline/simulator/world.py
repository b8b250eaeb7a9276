"""A structural causal model of a feed, with a dial for each bias that a method claims to remove.

    interests, content ──► match ──┬──► click ──► engaged ──► like
    hype ──────────── conformity ──┤                 ▲          ▲
    look ────────── visual appeal ─┤      match, quality        │
    bait ───────────── clickbait ──┘                            │
    campaign (hidden) ──► content vector, and ──────────────────┘

Bait also lowers an item's quality. An item acts on likes only through engagement, so the front door is open.
The truth is the chance of a like when the user is made to open the item and no campaign is at work.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy.special import expit

from pipeline.config.settings import Settings

TOPICS = 10
STYLES = 6
MOST_INTERESTS = 3

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]


class World(Settings):
    """A dial is off at 0 and on at 1. Each user is shown `slates` slates of `slate_size` items, over `days`.

    `poor_campaigns` is no dial. With it, campaigns go to the items of least merit, and merit matters twice as much.
    """

    users: PositiveInt = 600
    items: Annotated[int, Field(ge=TOPICS)] = 300
    slates: PositiveInt = 12
    slate_size: PositiveInt = 12
    randomised_items: PositiveInt = 16
    days: PositiveInt = 28
    seed: int = 0

    conformity: NonNegativeFloat = 0.0
    visual_appeal: NonNegativeFloat = 0.0
    clickbait: NonNegativeFloat = 0.0
    confounder: NonNegativeFloat = 0.0
    drifting_interests: Annotated[float, Field(ge=0, le=1)] = 0.0
    poor_campaigns: bool = False


@dataclass(frozen=True)
class Population:
    """The world's exogenous variables. No dial changes what is drawn, only what it does."""

    world: World
    topic: Rows
    merit: Floats
    hype: Floats
    style: Rows
    polish: Floats
    bait: Floats
    campaign: Floats
    interests: Rows
    phase: Floats
    conformism: Floats
    favourite_style: Rows

    @classmethod
    def draw(cls, world: World) -> "Population":
        rng = np.random.default_rng([world.seed, 0])
        users, items = world.users, world.items
        drawn = cls(
            world,
            topic=rng.permutation(items) % TOPICS,
            merit=rng.normal(size=items),
            hype=rng.normal(size=items),
            style=rng.integers(STYLES, size=items),
            polish=rng.normal(size=items),
            bait=(rng.random(items) < 0.3).astype(float),
            campaign=(rng.random(items) < 0.3).astype(float),
            interests=rng.random((users, TOPICS)).argsort(1)[:, :MOST_INTERESTS],
            phase=rng.random(users),
            conformism=rng.beta(2, 2, size=users),
            favourite_style=rng.integers(STYLES, size=users),
        )
        if not world.poor_campaigns:
            return drawn
        poorest = drawn.merit.argsort().argsort() < drawn.campaign.sum()
        return replace(drawn, campaign=poorest.astype(float))

    @cached_property
    def quality(self) -> Floats:
        return (1.0 if self.world.poor_campaigns else 0.5) * self.merit - 2.0 * self.world.clickbait * self.bait

    def match(self, user: Rows, item: Rows, time: Floats | float) -> Floats:
        """From 0 to 1, at a `time` from 0 to 1. With the dial on, three interests wax and wane in turn."""
        dial = self.world.drifting_interests
        match = np.zeros(np.broadcast(user, item).shape)
        for number in range(MOST_INTERESTS):
            wave = 0.7 + 0.3 * np.cos(2 * np.pi * (0.5 * time + self.phase[user] + number / MOST_INTERESTS))
            strength = dial * wave + (1 - dial) * (number == 0)
            match = np.maximum(match, strength * (self.interests[user, number] == self.topic[item]))
        return match

    def exposure(self) -> Floats:
        """The chance that a position in a slate goes to each item: a feed shows more of what is hyped."""
        weights = np.exp(0.8 * self.world.conformity * self.hype)
        return weights / weights.sum()

    def click(self, user: Rows, item: Rows, time: Floats) -> Floats:
        world = self.world
        appeal = 2.5 * (self.favourite_style[user] == self.style[item]) + 0.7 * self.polish[item] - 0.6
        return expit(
            -3.0
            + 4.0 * self.match(user, item, time)
            + 0.3 * self.merit[item]
            + world.conformity * 1.6 * self.conformism[user] * (self.hype[item] - 0.5)
            + world.visual_appeal * appeal
            + world.clickbait * (2.5 * self.bait[item] - 0.5)
        )

    def engaged(self, user: Rows, item: Rows, time: Floats | float) -> Floats:
        """Given a click."""
        return expit(-1.8 + 3.5 * self.match(user, item, time) + self.quality[item])

    def like(self, engaged: NDArray[np.bool_] | bool, campaign: Floats | float) -> Floats:
        """Given a click. A campaign buys likes, whatever the user made of the item."""
        return expit(-3.0 + 4.0 * np.asarray(engaged) + 3.0 * self.world.confounder * campaign)

    def true_like(self, user: Rows, item: Rows) -> Floats:
        """At the end of the log."""
        engaged = self.engaged(user, item, 1.0)
        return engaged * self.like(True, 0.0) + (1 - engaged) * self.like(False, 0.0)
