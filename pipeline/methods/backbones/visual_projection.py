"""The visual projection v_i = E·x_i: a linear map of an item's fixed image vector, with a constant 1 appended."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pipeline.methods.declarations.visual import ImageSettings, image_feature
from pipeline.training import TrainingData


class VisualProjection(nn.Module):
    def __init__(self, data: TrainingData, settings: ImageSettings) -> None:
        super().__init__()
        self.x = pad(data.features[image_feature(data.profile, settings)[0]].vectors, (0, 1), value=1.0)
        self.E = nn.Parameter(torch.randn(self.x.shape[1], settings.dim) * 0.01)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.E
