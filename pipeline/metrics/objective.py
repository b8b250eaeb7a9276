"""The objective: the view and metric on which every choice is made."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from data_contracts import Col, Views
from pipeline.config.errors import InputError, suggest

AT_K = ("recall", "precision", "hit", "ndcg", "mrr")
CATALOGUE_RECALL = "catalogue_recall"
VALUE = "value"
REWARDS = {"clicks": Col.CLICK, "likes": Col.LIKE}
_METRICS = (*AT_K, VALUE, "auc", CATALOGUE_RECALL)
_NEEDS: dict[str, str] = {
    Views.NATURAL: "held-out clicks of users who clicked in training, under a hold-out other than `intervened`",
    Views.BALANCED: "held-out clicks of users who clicked in training",
    Views.LIKED: "`like` under [log], and held-out likes",
    Views.POST_CLICK: "`like` or `engaged` under [log], and users who have held-out clicks both with and without it",
    Views.SLATE: "`slate` under [log], and held-out slates with both a click and a non-click",
    Views.NEXT: "the `time`, `backtest`, `given` or `last` hold-out, and held-out clicks that follow a user's first",
    Views.BASKET: "`session` under [log], and held-out sessions with several items",
    Views.RANDOMISED: "a [randomised_log] with relevant items for users who clicked in training",
    Views.OFF_POLICY: "`propensity` under [log] or a [served] log, and held-out impressions with and without a click",
}


@dataclass(frozen=True)
class Objective:
    view: str
    metric: str

    def __str__(self) -> str:
        return f"{self.view}/{self.metric}"

    @property
    def k(self) -> int | None:
        return int(self.metric.partition("@")[2] or 0) or None


def parse_objective(text: str, views: Collection[str], counts: str = "", *, has_values: bool = False) -> Objective:
    """The objective that a study names. `views` are those that both held-out parts have.

    `counts` says how much data there is, in case that is too little.
    """
    view, _, metric = text.strip().lower().partition("/")
    name = metric.partition("@")[0]
    problem = ""
    if view == Views.TRUTH:
        problem = "`truth` is for checking a choice, and can never make one."
    elif view not in _NEEDS:
        problem = f'It must be a view and a metric, such as "balanced/ndcg@20". {suggest(view, _NEEDS)}'
    elif view == Views.OFF_POLICY and metric not in REWARDS:
        problem = "That view's metrics are `clicks` and `likes`."
    elif view != Views.OFF_POLICY and name not in _METRICS:
        problem = f"There is no metric '{name}'. {suggest(name, _METRICS)}"
    elif name == "auc" and (metric != name or view not in Views.WITH_CANDIDATES):
        problem = "`auc` takes no k, and exists only in the `post_click`, `slate` and `randomised` views."
    elif name == CATALOGUE_RECALL and view != Views.RANDOMISED:
        problem = f"`{name}` exists only in the `randomised` view."
    elif name == VALUE and (view == Views.RANDOMISED or not has_values):
        problem = "It needs `value` under [log], and a view of that log's own clicks."
    elif name not in ("auc", *REWARDS) and not re.fullmatch(r"\w+@([1-9]\d{0,2}|1000)", metric):
        problem = f"It needs a k from 1 to 1000, as in {name}@20."
    elif view not in views:
        others = ", ".join(other for other in _NEEDS if other in views)
        advice = f"This data gives: {others}." if others else f"{counts} Bring more rows, or change [split].".lstrip()
        problem = f"It needs {_NEEDS[view]}, in both validation and test. {advice}"
    if problem:
        raise InputError(f'The objective "{text}" cannot be used. {problem}')
    return Objective(view, metric)
