"""Distance correlation with its gradient, for the compiled step. In torch it is a hundred small calls a step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.training.compiled_maths import add, dot
from pipeline.training.native import Floats, arrays, compiled


class DistanceCorrelation(torch.autograd.Function):
    """`dice.discrepancy` of the kind "dcor", over rows that are all distinct."""

    @staticmethod
    def forward(context: Any, x: Tensor, y: Tensor) -> Tensor:
        value, *gradients = _dcor(*arrays(x.contiguous(), y.contiguous()))
        context.save_for_backward(*map(torch.from_numpy, gradients))
        return x.new_tensor(value)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, ...]:
        return tuple(slopes[0] * gradient for gradient in context.saved_tensors)


@compiled
def _distances(x: Floats) -> tuple[Floats, Floats]:
    """Between the rows, and the same with the means of their rows and columns taken out."""
    count = len(x)
    distances, squares = np.zeros((count, count), np.float32), np.empty(count, np.float32)
    means, centred = np.zeros(count, np.float32), np.empty_like(distances)
    for i in range(count):
        squares[i] = dot(x, i, x, i)
        for j in range(i):
            square = squares[i] + squares[j] - np.float32(2) * dot(x, i, x, j)
            distances[i, j] = distances[j, i] = np.sqrt(max(square, np.float32(1e-12)))
    middle = np.float32(0)
    for i in range(count):
        for j in range(count):
            means[i] += distances[i, j]
        means[i] /= count
        middle += means[i] / np.float32(count)
    for i in range(count):
        for j in range(count):
            centred[i, j] = distances[i, j] - means[i] - means[j] + middle
    return distances, centred


@compiled
def _gradient(x: Floats, distances: Floats, own: Floats, other: Floats, by_own: float, by_other: float) -> Floats:
    """Of Σ (by_other·other − by_own·own) ∘ distances, with the two centred matrices held still."""
    gradient, pulls = np.zeros_like(x), np.empty(len(x), np.float32)
    a, b = np.float32(2 * by_own), np.float32(2 * by_other)
    for i in range(len(x)):
        total = np.float32(0)
        for j in range(len(x)):
            # Rows that coincide have no direction in which to part.
            pulls[j] = (b * other[i, j] - a * own[i, j]) / distances[i, j] if distances[i, j] > 2e-6 else np.float32(0)
            total += pulls[j]
        for j in range(len(x)):
            add(gradient, i, -pulls[j], x, j)
        add(gradient, i, total, x, i)
    return gradient


@compiled
def _dcor(x: Floats, y: Floats) -> tuple[float, Floats, Floats]:
    """With A and B the centred distances, it is (ΣAB)^½ / (ΣAA · ΣBB)^¼."""
    (of_x, a), (of_y, b) = _distances(x), _distances(y)
    aa = ab = bb = 0.0
    for i in range(len(x)):
        aa, ab, bb = aa + dot(a, i, a, i), ab + dot(a, i, b, i), bb + dot(b, i, b, i)
    if len(x) < 3 or ab <= 0:
        return 0.0, np.zeros_like(x), np.zeros_like(y)
    value = ab**0.5 / (aa * bb) ** 0.25
    half = value / 2
    return value, _gradient(x, of_x, a, b, half / aa, half / ab), _gradient(y, of_y, b, a, half / bb, half / ab)
