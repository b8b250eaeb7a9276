"""Ranking metrics, one value per query."""

import torch
from torch import Tensor


def at_k(name: str, k: int, hits: Tensor, relevant: Tensor) -> Tensor:
    """`hits` (Q, any) marks the relevant items of each list, best first, and `relevant` (Q) counts all there are.

    For `value`, they are those items' values and the sum of all.
    """
    hits = hits[:, :k].double()
    position = torch.arange(1, hits.shape[1] + 1, device=hits.device, dtype=torch.float64)
    match name:
        case "recall" | "value":
            return hits.sum(1) / relevant
        case "precision":
            return hits.sum(1) / k
        case "hit":
            return hits.amax(1)
        case "mrr":
            return (hits / position).amax(1)
        case "ndcg":
            discount = 1 / (position + 1).log2()
            return (hits * discount).sum(1) / discount.cumsum(0)[relevant.clamp(max=len(position)) - 1]
    raise ValueError(f"unknown metric '{name}'")


def auc(scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """The share of (positive, negative) pairs in the right order, a tie counting half. NaN without such a pair.

    `positive` may give each a weight.
    """
    ordered = scores.masked_fill(~negative, torch.inf).sort().values
    beaten = torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)
    return (beaten * positive).sum(1).double() / (2 * (positive > 0).sum(1) * negative.sum(1))


def gini(counts: Tensor) -> float:
    """0 when every item is recommended equally often, and near 1 when one item takes all."""
    ordered = counts.double().sort().values
    position = torch.arange(1, len(counts) + 1, device=counts.device)
    return float(((2 * position - len(counts) - 1) * ordered).sum() / (len(counts) * ordered.sum().clamp(min=1)))
