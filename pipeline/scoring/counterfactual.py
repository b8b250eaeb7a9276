"""The scoring rules of CausalRec, CR and HCR. Training calls the same formulas."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from .scorer import Scorer, dots, per_item

Fusion = Literal["mul-sigmoid", "mul-tanh", "sum", "sum-sigmoid", "sum-tanh"]


@dataclass(frozen=True, eq=False)
class VisualEffect(Scorer):
    """CausalRec: N·(M1·M2 − λ2·M1*·M2*), where `reference` is each user's M1*·M2* and `strength` is λ2.

    With `match_only`, N is held at its reference, so the score is M1·M2.
    """

    user_match: Tensor
    user_look: Tensor
    item_match: Tensor
    item_look: Tensor
    reference: Tensor
    strength: float
    match_only: bool = False

    per_user = ("user_match", "user_look", "reference")

    def item_vectors(self) -> Tensor:
        return self.item_match

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        parts = self.explain(users, candidates)
        if self.match_only:
            return parts["match"]
        return parts["visual_notice"] * (parts["match"] - self.strength * self.reference[users, None])

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        gamma_u = self.user_match[users]
        m1 = dots(gamma_u, self.item_match, candidates).sigmoid_()
        m2 = dots(gamma_u, self.item_match * self.item_look, candidates).sigmoid_()
        if self.match_only:
            return {"match": m1 * m2}
        return {"match": m1 * m2, "visual_notice": dots(self.user_look[users], self.item_look, candidates).sigmoid_()}


def fuse(fusion: Fusion, y_ui: Tensor, y_ue: Tensor) -> Tensor:
    """CR's F(Y_ui, Y_ue)."""
    operation, _, squash = fusion.partition("-")
    gate = y_ue.sigmoid() if squash == "sigmoid" else y_ue.tanh() if squash == "tanh" else y_ue
    return y_ui * gate if operation == "mul" else y_ui + gate


@dataclass(frozen=True, eq=False)
class ExposureEffect(Scorer):
    """CR: F(Y_ui, Y_ue), less `strength` times the direct effect of the exposure features.

    That effect is the user's own, F(c_u, Y_ue), if there is a `reference` c_u. Or it is the `lure`, which is each
    item's mean Y_ue over the users. With neither, nothing is subtracted.
    """

    whole: Scorer
    exposure: Scorer
    fusion: Fusion
    reference: Tensor | None
    strength: float = 1.0
    lure: Tensor | None = None

    per_user = ("whole", "exposure", "reference")

    def item_vectors(self) -> Tensor | None:
        return self.whole.item_vectors()

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        y_ui, y_ue = self.whole.score(users, candidates), self.exposure.score(users, candidates)
        total = fuse(self.fusion, y_ui, y_ue)
        if self.reference is not None:
            return total - self.strength * fuse(self.fusion, self.reference[users, None], y_ue)
        return total if self.lure is None else total - self.strength * per_item(self.lure, candidates)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        content = self.whole.score(users, candidates)
        if self.reference is not None:
            content -= self.strength * self.reference[users, None]
        parts = {"content": content, "exposure": self.exposure.score(users, candidates)}
        if self.lure is not None:
            parts["lure"] = (-self.strength * per_item(self.lure, candidates)).expand_as(content)
        return parts


def log_mediator(logits: Tensor) -> Tensor:
    """log f_m from the logits of the mediator's clicked states on axis 1. State 0 of the result is "none"."""
    return pad(logits, (0, 0, 1, 0)).log_softmax(1)


@dataclass(frozen=True, eq=False)
class FrontDoor(Scorer):
    """HCR: Σ_m f_m(u,i)·h1(u,m), over the mediator's M clicked states.

    The logits of f are `mediator_users` (U, M, d) · `mediator_items` + `mediator_bias`. Those of h1 are `like_bias`
    (U, M), plus `like_users` · `like_items` in the representation form. `confounded` gives the logits of h2.
    """

    mediator_users: Tensor
    mediator_items: Tensor
    mediator_bias: Tensor
    like_bias: Tensor
    like_users: Tensor | None
    like_items: Tensor | None
    confounded: Scorer | None = None
    reading: Literal["effect", "click", "like_given_click"] = "effect"

    per_user = ("mediator_users", "like_bias", "like_users", "confounded")

    def item_vectors(self) -> Tensor:
        return self.mediator_items

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        log_click, log_effect = self._logs(users, candidates)
        if self.confounded is not None:
            log_effect = log_effect + logsigmoid(self.confounded.score(users, candidates))
        if self.reading == "click":
            return log_click.exp()
        return (log_effect if self.reading == "effect" else log_effect - log_click).exp()

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        log_click, log_effect = self._logs(users, candidates)
        return {"click": log_click.exp(), "like_given_click": (log_effect - log_click).exp()}

    def _logs(self, users: Tensor, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = dots(self.mediator_users[users], self.mediator_items, candidates) + self.mediator_bias[:, None]
        log_f = log_mediator(logits)[:, 1:]
        h1 = self.like_bias[users, :, None]
        if self.like_users is not None and self.like_items is not None:
            h1 = h1 + dots(self.like_users[users], self.like_items, candidates)[:, None]
        return torch.logsumexp(log_f, 1), torch.logsumexp(log_f + logsigmoid(h1), 1)
