"""The visual projection v_i = E·x_i: a linear map of an item's fixed image vector, with a constant 1 appended."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pipeline.config.profile import Profile
from pipeline.methods.method import Need
from pipeline.training import TrainingData, TrainingSettings, Width


class ImageSettings(TrainingSettings):
    """`feature` names what an item looks like. By default: the first image, video or exposure vector."""

    dim: Width = 64
    feature: str | None = None


def image_feature(profile: Profile, settings: ImageSettings) -> list[str]:
    if settings.feature:
        return [settings.feature]
    pictures = profile.named(kind="image") + profile.named(kind="video")
    return (pictures + profile.named(kind="vector", role="exposure"))[:1]


AN_IMAGE = Need("an image feature", image_feature)


class VisualProjection(nn.Module):
    def __init__(self, data: TrainingData, settings: ImageSettings) -> None:
        super().__init__()
        self.x = pad(data.features[image_feature(data.profile, settings)[0]].vectors, (0, 1), value=1.0)
        self.E = nn.Parameter(torch.randn(self.x.shape[1], settings.dim) * 0.01)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.E
