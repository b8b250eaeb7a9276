"""The views and metrics in words that need no knowledge of recause."""

from typing import NamedTuple

from data_contracts import Col, Views
from pipeline.config.wording import per_cent
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.comparisons import Comparison
from pipeline.evaluation.results import TestResults

FEW_USERS = 30


class ViewWords(NamedTuple):
    """`short` completes "it gains on ...", and `note` says what the view can and cannot show."""

    short: str
    note: str


_VIEWS: dict[str, ViewWords] = {
    Views.NATURAL: ViewWords(
        "clicks overall",
        "Held-out clicks as they were logged. It shows how well a method predicts clicks, bias and all.",
    ),
    Views.BALANCED: ViewWords(
        "clicks on less popular items",
        "Held-out clicks, resampled so that popular items count for less. It is a proxy: it cannot tell an item "
        "that is popular from one that is good, so it can over-correct, and it leaves other biases in.",
    ),
    Views.LIKED: ViewWords(
        "logged likes",
        "Held-out likes. It is nearer to satisfaction than clicks are, but holds only what was shown and clicked.",
    ),
    Views.POST_CLICK: ViewWords(
        "{signal} after a click",
        "Among a user's held-out clicks, are those that led to {signal} ranked first? Bait, looks and hype earn "
        "nothing here, if they act only through the click. It cannot see whether an item would be clicked at all.",
    ),
    Views.SLATE: ViewWords(
        "picks among items shown together",
        "The clicks of held-out slates, ranked among what was shown with them. It removes the effect of what was "
        "shown, but not of position, looks or bait.",
    ),
    Views.RANDOMISED: ViewWords(
        "items shown at random",
        "Items shown at random, ranked among themselves. It can credit a correction with no assumption, "
        "but it is small, so its intervals are wide.",
    ),
    Views.OFF_POLICY: ViewWords(
        "estimated results when served",
        "Each logged impression at which a model would have shown the same item counts for 1 over its "
        "propensity. That assumes that a click depends only on the item and its position.",
    ),
    Views.NEXT: ViewWords(
        "the next click",
        "Each held-out click, from all that its user did before it, as the server would be asked. Visitors whom the "
        "model has never seen count too, from their second click on.",
    ),
    Views.BASKET: ViewWords(
        "the rest of a basket",
        "Half of the items of each held-out session, from the other half.",
    ),
    Views.TRUTH: ViewWords(
        "the simulator's true likes",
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
}


def view_words(dataset: Dataset, view: str) -> ViewWords:
    signal = "likes" if dataset.split.record.post_click == Col.LIKE else "engagement"
    return ViewWords(*(text.format(signal=signal) for text in _VIEWS[view]))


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


def few(users: int) -> str:
    """A remark on a figure that rests on a handful of users, and otherwise nothing."""
    return "" if users >= FEW_USERS else "only 1 user" if users == 1 else f"only {users} users"
