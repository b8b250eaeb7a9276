"""The training rows as tensors on the device. All that a method may know comes from here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from pipeline.config.profile import Profile
from pipeline.scoring.ragged import Ragged

NO_SLATE = -1


@dataclass(frozen=True)
class Feature:
    """A vector of length 1 per item, or zeros where `present` is false. Tags also number each item's first tag."""

    vectors: Tensor
    present: Tensor
    first_tag: Tensor | None = None


@dataclass(frozen=True)
class Timeline:
    """Every training event. `moment` is in microseconds if the log is `timed`, and else the place in the file."""

    user: Tensor
    item: Tensor
    slate: Tensor
    moment: Tensor
    click: Tensor
    timed: bool


@dataclass(frozen=True)
class TrainingData:
    """`user`, `item`, `engaged` and `like` have an entry per clicked pair, sorted by user and then item.

    `non_clicks` lists what each user was shown and never clicked, and `seen` what is never ranked for them.
    `published` is in microseconds, and NaN where unknown.
    """

    profile: Profile
    user: Tensor
    item: Tensor
    engaged: Tensor
    like: Tensor
    non_clicks: Ragged
    seen: Ragged
    features: Mapping[str, Feature] = field(default_factory=dict)
    category: Tensor | None = None
    published: Tensor | None = None
    timeline: Timeline | None = None

    @property
    def users(self) -> int:
        return self.profile.users

    @property
    def items(self) -> int:
        return self.profile.items

    @property
    def device(self) -> torch.device:
        return self.user.device

    @cached_property
    def popularity(self) -> Tensor:
        """The number of users who clicked each item."""
        return torch.bincount(self.item, minlength=self.items)

    @cached_property
    def clicked(self) -> Ragged:
        return Ragged.from_pairs(self.user, self.item, self.users)
