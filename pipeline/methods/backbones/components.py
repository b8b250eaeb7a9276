"""Item features, cut down to the few directions in which they vary most."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.training import TrainingData


def principal_components(data: TrainingData, names: Sequence[str], count: int) -> Tensor:
    """Up to `count` columns for each item, centred and with a mean square length of 1. A missing feature is average."""
    centred = [data.user.new_zeros(data.items, 0, dtype=torch.float32)]
    for feature in (data.features[name] for name in names):
        present = feature.present[:, None]
        centred.append((feature.vectors - feature.vectors.sum(0) / present.sum().clamp(min=1)) * present)
    x = torch.cat(centred, 1)
    if len(x) < x.shape[1]:
        # With fewer items than columns, the items' own Gram matrix gives the same components far sooner.
        variances, vectors = torch.linalg.eigh(x.double() @ x.double().T)
        x = (vectors * variances.clamp(min=0).sqrt())[:, -count:].float()
    else:
        x = x @ torch.linalg.eigh((x.T @ x).double()).eigenvectors[:, -count:].float()
    return x / x.square().sum(1).mean().sqrt().clamp(min=1e-6)
