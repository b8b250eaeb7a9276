"""The views, the metrics and the models in words that need no knowledge of recause."""

import re
from typing import NamedTuple

from data_contracts import Col, Views
from pipeline.config.wording import per_cent
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.comparisons import Comparison
from pipeline.evaluation.results import TestResults
from pipeline.fitting.trained import Component, TrainedModel

FEW_USERS = 30


class ViewWords(NamedTuple):
    """`short` completes "it gains on ...", and `note` says what the view can and cannot show.

    `trust` says why it may decide, and completes "it decides, since ...".
    """

    short: str
    trust: str
    note: str


_VIEWS: dict[str, ViewWords] = {
    Views.NATURAL: ViewWords(
        "clicks overall",
        "the models never saw these clicks, though any bias of the log is in them",
        "Held-out clicks as they were logged. It shows how well a method predicts clicks, bias and all.",
    ),
    Views.BALANCED: ViewWords(
        "less popular items",
        "following the crowd earns little there, though it cannot tell what people enjoyed",
        "Held-out clicks, resampled so that popular items count for less. It is a proxy: it cannot tell an item "
        "that is popular from one that is good, so it can over-correct, and it leaves other biases in.",
    ),
    Views.LIKED: ViewWords(
        "logged likes",
        "likes say more than clicks do, and the models never saw these",
        "Held-out likes. It is nearer to satisfaction than clicks are, but holds only what was shown and clicked.",
    ),
    Views.POST_CLICK: ViewWords(
        "{signal} after a click",
        "bait and hype can win a click, but not what follows it",
        "Among a user's held-out clicks, are those that led to {signal} ranked first? Bait, looks and hype earn "
        "nothing here, if they act only through the click. It cannot see whether an item would be clicked at all.",
    ),
    Views.SLATE: ViewWords(
        "clicks within a slate",
        "items that were shown together had the same chance to be seen",
        "The clicks of held-out slates, ranked among what was shown with them. It removes the effect of what was "
        "shown, but not of position, looks or bait.",
    ),
    Views.RANDOMISED: ViewWords(
        "items shown at random",
        "a random draw is free of the log's biases",
        "Items shown at random, ranked among themselves. It can credit a correction with no assumption, "
        "but it is small, so its intervals are wide.",
    ),
    Views.OFF_POLICY: ViewWords(
        "replayed requests",
        "the log says how likely each item was to be shown, so that can be allowed for",
        "Each logged impression at which a model would have shown the same item counts for 1 over its "
        "propensity. That assumes that a click depends only on the item and its position.",
    ),
    Views.NEXT: ViewWords(
        "the next click",
        "each click is foretold only from those before it, as when serving",
        "Each held-out click, from all that its user did before it, as the server would be asked. Visitors whom the "
        "model has never seen count too, from their second click on.",
    ),
    Views.BASKET: ViewWords(
        "the rest of a basket",
        "the models never saw these baskets",
        "Half of the items of each held-out session, from the other half.",
    ),
    Views.TRUTH: ViewWords(
        "the simulator's truth",
        "",
        "The simulator's own probability of a like, over the whole catalogue. No real log has it, "
        "and it takes no part in any choice.",
    ),
}
_METRICS = {
    "ndcg": "NDCG@{k} is 1 when the relevant items head the first {k} positions, and 0 when none is among them.",
    "recall": "Recall@{k} is the share of the relevant items that are in the first {k} positions.",
    "precision": "Precision@{k} is the share of the first {k} positions that hold a relevant item.",
    "hit": "Hit@{k} is the share of users with a relevant item in the first {k} positions.",
    "mrr": "MRR@{k} is 1 over the position of the first relevant item, or 0 past position {k}.",
    "auc": "AUC is how often a relevant item is ranked above one that is not, so chance is 0.5.",
    "catalogue_recall": "Catalogue recall@{k} is the share of the relevant ones in the top {k} of all items.",
    "value": "Value@{k} is the share of a user's held-out value that goes to the items in the first {k} positions.",
    "true_like": "True like@{k} is the mean probability of a like over the first {k} positions.",
    "clicks": "The figure is the estimated clicks per impression.",
    "likes": "The figure is the estimated likes per impression.",
}
_AS_PURCHASES: dict[str | None, dict[str, str]] = {
    Col.CLICK: {"click": "purchase", "clicks": "purchases", "clicked": "bought", "only click": "only buy"},
    Col.LIKE: {"a like": "a purchase", "likes": "purchases", "liked": "bought", "would like": "would buy"},
}


def said(dataset: Dataset, text: str) -> str:
    """One of our own sentences, speaking of purchases if the log is of purchases. Names in quotes stay as they are."""
    if not (words := _AS_PURCHASES.get(dataset.purchases)):
        return text

    def purchase(found: re.Match[str]) -> str:
        word = words[found[0].lower()]
        return word.capitalize() if found[0][0].isupper() else word

    return re.sub(rf"(?i)(?<![\w`'-])({'|'.join(words)})(?![\w`'-])", purchase, text)


def view_words(dataset: Dataset, view: str) -> ViewWords:
    signal = "likes" if dataset.split.record.post_click == Col.LIKE else "engagement"
    return ViewWords(*(said(dataset, text.format(signal=signal)) for text in _VIEWS[view]))


def component_words(dataset: Dataset, component: Component) -> str:
    """What one fit is. A variant is told as its method, and how it differs from that."""
    method = component.spec.method
    how = [each.about for each in method.readings if each.suffix == component.variant]
    return said(dataset, ", ".join([method.about, *how]))


def model_words(dataset: Dataset, model: TrainedModel) -> str:
    """What a model is, without any name that needs explaining in its turn."""
    first, *others = model.components
    words = component_words(dataset, model.trees or first)
    if model.trees and others:
        words += f", joined by {len(others)} other model{'s' * (len(others) > 1)}"
    elif others:
        words = f"a mix of {len(model.components)} models, led by {words}"
    elif model.is_combined and not model.trees:
        words = f"a mix that kept only one model: {words}"
    if model.role == "ablation" and model.is_combined:
        return f"{words}. No causal method could join it"
    holds_back = model.penalty > 0 and "held back" not in words
    return f"{words}, with popular items held back" if holds_back else words


def repeats_view(results: TestResults) -> str:
    """The view on which repeats and new items are told apart: the objective's, if it ranks the catalogue."""
    view = results.dataset.objective.view
    return Views.NATURAL if view in (*Views.WITH_CANDIDATES, Views.OFF_POLICY) else view


def metric_note(metric: str) -> str:
    name, _, k = metric.partition("@")
    return _METRICS[name].format(k=k)


def change(comparison: Comparison) -> str:
    """The difference in per cent of the rival's value."""
    if comparison.against_value:
        return per_cent(comparison.difference / comparison.against_value, "+")
    return "up from zero" if comparison.difference else "both zero"


def change_with_interval(comparison: Comparison) -> str:
    """As in "+12% (+3.1% to +21%)"."""
    if comparison.low is None or comparison.high is None or not comparison.against_value:
        return change(comparison)
    low, high = (per_cent(end / comparison.against_value, "+") for end in (comparison.low, comparison.high))
    return f"{change(comparison)} ({low} to {high})"


def few(users: int) -> str:
    """A remark on a figure that rests on a handful of users, and otherwise nothing."""
    return "" if users >= FEW_USERS else "only 1 user" if users == 1 else f"only {users} users"
