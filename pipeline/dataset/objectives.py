"""Which objective a study gets, and the guard that goes with it."""

from typing import NamedTuple

from data_contracts import Col, Views
from pipeline.config.findings import Finding
from pipeline.config.study import Study
from pipeline.metrics.objective import VALUE, Objective, parse_objective
from pipeline.splits.records import SplitRecord

# One user's AUC has a deviation of about 0.35, so the mean of this many has a standard error of about 0.05.
FEWEST_POST_CLICK_USERS = 50
_FEWEST_LABELLED_USERS = 20
_LIST_LENGTHS: dict[str, int] = {Views.RANDOMISED: 5, Views.SLATE: 10}


class GuardRule(NamedTuple):
    """A champion must keep this `share` of the best model's value `on` a second view."""

    on: Objective
    share: float


def usual_objective(split: SplitRecord, view: str) -> Objective:
    """A view with its default metric. A list that holds all the candidates scores well in any order, hence AUC."""
    k = _LIST_LENGTHS.get(view, 20)
    has_auc = view in split.validation.candidates and view in split.test.candidates
    is_short = has_auc and split.validation.candidates[view] <= k
    return Objective(view, "auc" if is_short or view == Views.POST_CLICK else f"ndcg@{k}")


def can_choose(split: SplitRecord, view: str) -> bool:
    """Whether both held-out parts have the view, and it is large enough to choose on by default."""
    is_small = view == Views.POST_CLICK or (view == Views.RANDOMISED and split.explored)
    return view in split.views and (not is_small or split.validation.views[view] >= FEWEST_POST_CLICK_USERS)


def default_objective(split: SplitRecord) -> Objective:
    preferred = (view for view in (Views.RANDOMISED, Views.POST_CLICK, Views.SLATE) if can_choose(split, view))
    of_clicks: str = Views.NATURAL if split.holdout in ("backtest", "last") else Views.BALANCED
    # Where every session is a stranger's, only the views that bring histories have users to speak of.
    if of_clicks not in split.views or split.sessions_are_users:
        of_clicks = next((view for view in Views.WITH_HISTORIES if view in split.views), of_clicks)
    return usual_objective(split, next(preferred, of_clicks))


def labelled_view(split: SplitRecord, objective: Objective) -> str | None:
    """The view whose validation rows a stack learns from: the objective's if it has labels, else the least biased."""
    views = objective.view, Views.RANDOMISED, Views.POST_CLICK, Views.SLATE
    usable = (view for view in views if view in Views.WITH_CANDIDATES)
    return next((view for view in usable if split.validation.views.get(view, 0) >= _FEWEST_LABELLED_USERS), None)


def choose_objective(study: Study, split: SplitRecord, champions: str, counts: str) -> tuple[Objective, list[Finding]]:
    """The study's objective, else that of its champion, else the default for the data; and any finding about that."""
    if study.evaluation.objective:
        return parse_objective(study.evaluation.objective, split.views, counts, has_values=study.has_values), []
    default = parse_objective(str(default_objective(split)), split.views, counts)
    if champions in ("", str(default)):
        return default, []
    if champions.partition("/")[0] not in split.views or (f"/{VALUE}@" in champions and not study.has_values):
        lost = f"The data no longer gives the champion's objective, {champions}, so {default} takes its place."
        return default, [Finding("objective", lost)]
    kept = f"The study keeps its champion's objective, {champions}, though the default for this data is {default}."
    advice = "Set `objective` under [evaluation] to change it, or to keep it without this warning."
    return parse_objective(champions, split.views, has_values=True), [Finding("objective", f"{kept} {advice}")]


def guard_of(study: Study, split: SplitRecord, objective: Objective) -> GuardRule | None:
    """`balanced` can over-correct, and `post_click` is blind to whether an item would be clicked at all."""
    settings, views = study.evaluation, split.validation.views
    if objective.view == Views.BALANCED and Views.NATURAL in views:
        return GuardRule(Objective(Views.NATURAL, objective.metric), settings.min_natural_share)
    if objective.view == Views.POST_CLICK:
        clicks = Views.NATURAL if Views.NATURAL in views else Views.BALANCED
        view = Views.LIKED if split.post_click == Col.LIKE or (split.bought_likes and Views.LIKED in views) else clicks
        return GuardRule(Objective(view, f"ndcg@{max(settings.k)}"), settings.min_liked_share)
    return None


def fitting_objective(study: Study, split: SplitRecord) -> tuple[Objective, GuardRule | None]:
    """What stops, tunes and blends the models where `off_policy` chooses, which is too noisy to be asked so often."""
    objective = parse_objective(str(default_objective(split)), split.views)
    return objective, guard_of(study, split, objective)
