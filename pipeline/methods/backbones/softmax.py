"""What `two-tower` and `sasrec` share: their item vectors, and a softmax over items with popularity as an offset.

    v_i     = normalise(item i's id embedding + a projection of its features)
    logit_i = (the user's vector)·v_i + log(1 + p_i), where p_i users clicked item i

The offset log(1 + p_i) absorbs popularity, so the vectors need not learn it. A scorer adds it back with any weight b.

In a large catalogue the softmax is over a sample. Items are drawn in proportion to 1 + p_i, so the usual correction for
sampling cancels the offset.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor

from pipeline.methods.backbones.unit_length import to_unit_length
from pipeline.scoring.model.products import is_faster_in_bfloat16, times_transposed
from pipeline.scoring.rules.linear import Dot
from pipeline.training import Model, TrainingData, TrainingSettings, lookup

S = TypeVar("S", bound=TrainingSettings)
B = TypeVar("B")

# In a catalogue of over this many times `negatives` items, the softmax is over a sample.
WORTH_SAMPLING = 4


def is_softmax_sampled(item_count: int, negatives: int) -> bool:
    """Whether a catalogue of this size gets a softmax over `negatives` drawn items, in place of one over them all."""
    return item_count > WORTH_SAMPLING * negatives


class SoftmaxModel(Model[S, B], ABC):
    """A model whose examples are runs of a user's clicks, and whose loss is a softmax over items.

    Attributes:
        click_counts: The number of clicks in each example. A subclass sets it.
        is_clicked: 1.0 for each item that has a training click, and 0.0 for a new one.
        log_popularity: The offset log(1 + p_i) of each item.
        features: Each item's features side by side. Without any, it has no columns.
    """

    click_counts: Tensor

    def __init__(self, data: TrainingData, settings: S, feature_names: Sequence[str]) -> None:
        super().__init__(data, settings)
        self.is_clicked = (data.popularity > 0).float()
        self.log_popularity = data.popularity.float().log1p()
        sampling_weights = (1 + data.popularity) * self.is_clicked
        self._cumulative_weights = sampling_weights.double().cumsum(0)

        no_columns = data.item.new_zeros(data.items, 0)
        features = [data.features[name].vectors for name in feature_names]
        self.features = torch.cat([no_columns, *features], dim=1).float()

    @abstractmethod
    def batch(self, examples: Tensor, generator: Generator, clicks: int | None = None) -> B:
        """Return the batch of these examples. Passing their total number of `clicks` avoids waiting for a GPU."""

    def batches(self, generator: Generator) -> Iterator[tuple[int, B]]:
        groups = self.shuffled(generator)
        # Counting every batch's clicks at once spares each step from waiting for its own count.
        totals = torch.stack([self.click_counts[examples].sum() for examples in groups]).tolist()
        for examples, clicks in zip(groups, totals, strict=True):
            yield len(examples), self.batch(examples, generator, clicks)

    def sample_items(self, generator: Generator) -> Tensor | None:
        """Draw `negatives` clicked items for a sampled softmax, or return None if the catalogue is too small."""
        if not is_softmax_sampled(self.data.items, self.settings.negatives):
            return None
        uniform = torch.rand(self.settings.negatives, generator=generator, device=self.data.device, dtype=torch.float64)
        # 1 − uniform is never 0, which would draw the first item even if it had no weight.
        return torch.searchsorted(self._cumulative_weights, (1 - uniform) * self._cumulative_weights[-1])

    def log_sample_scale(self, sample_size: int) -> Tensor:
        """Return the log of the factor that turns a sum over a sample into an estimate of the softmax's whole sum."""
        return (self._cumulative_weights[-1] / sample_size).log().float()

    def catalogue_offsets(self) -> Tensor:
        """Return each item's offset in a softmax over the whole catalogue.

        It is −∞ for an item that nobody clicked. That keeps it out of the softmax, so that the model does not learn
        that being new is bad.
        """
        return self.log_popularity + self.is_clicked.log()

    def id_vectors(self, table: Tensor, items: Tensor | None = None) -> Tensor:
        """Return the id embeddings in `table` of these items, which must all have clicks.

        With None, return the whole table, with zeros for the items without clicks, whose rows are untrained.
        """
        if items is None:
            return table * self.is_clicked[:, None]
        return lookup(table, items)

    def item_vectors(self, id_vectors: Tensor, projection: Tensor, items: Tensor | None = None) -> Tensor:
        """Return v of these items or of the whole catalogue, from their `id_vectors` and the features' `projection`."""
        if not self.features.shape[1]:
            return to_unit_length(id_vectors)
        features = self.features if items is None else self.features[items]
        return to_unit_length(id_vectors + features @ projection)


def with_popularity_weight(scorer: Dot, data: TrainingData, popularity_weight: float) -> Dot:
    """Return the scorer with another weight b. The last column of its item vectors must be b·log(1 + p_i)."""
    popularity = popularity_weight * data.popularity.float().log1p()[:, None]
    return replace(scorer, items=torch.cat([scorer.items[:, :-1], popularity], dim=1))


class LogSumExp(torch.autograd.Function):
    """The log of a softmax's denominator over the whole catalogue, in few passes over the logits.

    Autograd would go over the logits about ten times, which takes longer than the products do. Where bfloat16 is
    faster, the logits are held in it. That moves the gradients by about 2%, which is far less than a batch's own noise.
    """

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, offset: Tensor, cells: tuple[Tensor, Tensor], extra: Tensor) -> Tensor:
        """Return log Σ exp(u·v + offset) over the items, for each user. Only u and v get gradients.

        Args:
            ctx: Autograd's context.
            u: A row for each user.
            v: A row for each item.
            offset: A number for each item.
            cells: The (user indices, item indices) of the logits that get a further term.
            extra: That term for each cell. −∞ leaves the item out of that user's sum.
        """
        full_type = u.dtype
        logit_type = torch.bfloat16 if is_faster_in_bfloat16(u, v) else full_type
        u = u.detach().to(logit_type)
        v = v.detach().to(logit_type)

        logits = times_transposed(u, v)
        logits.add_(offset.to(logit_type))
        logits.index_put_(cells, extra.to(logit_type), accumulate=True)
        largest = logits.amax(1, keepdim=True)
        weights = logits.sub_(largest).exp_()
        totals = weights.sum(1, keepdim=True).to(full_type)
        ctx.save_for_backward(u, v, weights, totals)
        return (largest + totals.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        """Return the gradients of u and v. A logit's gradient is its probability, `weights / totals`."""
        u, v, weights, totals = ctx.saved_tensors
        scale = gradient[:, None] / totals
        u_gradient = (weights @ v) * scale
        scaled_u = (u * scale).to(weights.dtype)
        v_gradient = (weights.T @ scaled_u).to(gradient.dtype)
        return u_gradient, v_gradient, None, None, None
