"""The advice: ship the champion, test it online first, or hold. It never moves the alias."""

from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from data_contracts import Views
from pipeline.config.wording import listed
from pipeline.dataset.data_findings import HIDDEN_REPEATS
from pipeline.evaluation.comparisons import Comparison
from pipeline.evaluation.untrained import CHANCE, POPULARITY
from pipeline.fitting.spec import MethodSpec
from pipeline.methods.registry import BUILT_IN
from pipeline.metrics.objective import REWARDS
from pipeline.report.forecast import change_in
from pipeline.report.glossary import few, view_words
from pipeline.selection.outcome import Outcome

Advice = Literal["ship", "test", "hold"]

HEADINGS: dict[Advice, str] = {"ship": "Ship it", "test": "Test it online", "hold": "Hold"}
# A loss that the test part is too small to confirm is still a risk, if it may be this large.
_RISKY_LOSS = 0.1
_CHEAP = ("trending", "ctr", "covisit")
_FLOORS = {CHANCE: "chance", POPULARITY: "popularity (the same list for everyone)"}


class Decision(TypedDict):
    advice: Advice
    reason: str


class Reasoning(NamedTuple):
    """`why` completes "It ...". Where another run is the way on, `remedy` says what it does, with these `options`."""

    advice: Advice
    why: str
    remedy: str = ""
    options: tuple[str, ...] = ()

    def about(self, winner: str) -> Decision:
        return Decision(advice=self.advice, reason=f"The best model, {winner}, {self.why}.")


def unbeaten_floors(outcome: Outcome) -> str:
    """What the champion fails to beat clearly, of chance and popularity, as the end of a sentence."""
    return " or ".join(_FLOORS[each.against] for each in outcome.comparisons.floors if each.outcome != "better")


def unsafe(cause: str) -> Reasoning:
    return Reasoning("hold", f"failed a safety check: {cause}", "mend the cause, and run the study again")


def advise(outcome: Outcome) -> Decision:
    return reasoning_of(outcome).about(outcome.winner.name)


def reasoning_of(outcome: Outcome) -> Reasoning:
    if outcome.choice.hold:
        return unsafe(outcome.choice.hold)
    reasoning = _by_the_figures(outcome)
    if outcome.leaderboard.left_out:
        return reasoning._replace(remedy="train the methods that there was no time for", options=())
    return reasoning


def _by_the_figures(outcome: Outcome) -> Reasoning:
    """`truth` plays no part, since no real log has it."""
    objective, users = outcome.dataset.objective.view, outcome.comparisons.floors[0].users
    trades = [each for each in outcome.comparisons.trades if each.view != Views.TRUTH]

    def on(some: list[Comparison]) -> str:
        return listed(view_words(outcome.dataset, each.view).short for each in some)

    aim = on(list({each.view: each for each in outcome.comparisons.floors}.values()))
    if floors := unbeaten_floors(outcome):
        evidence = f", with {few(users)} to judge by" if few(users) else ""
        return Reasoning("hold", f"does not clearly beat {floors} on {aim}{evidence}")

    gains = any(each.view == objective and each.outcome == "better" for each in trades)
    lead = f"clearly beats {'every standard method' if gains else 'chance and the most popular items'} on {aim}"
    losses = [each for each in trades if each.outcome == "worse"]
    risks = [each for each in trades if each.difference < -_RISKY_LOSS * each.against_value]
    if losses or risks:
        doubt = f"gives up ground on {on(losses)}" if losses else f"may give up ground on {on(risks)}"
        return Reasoning("test", f"{lead}, but {doubt}")
    changes = {reward: change_in(outcome.test[outcome.winner.name], reward) for reward in REWARDS}
    if fewer := [reward for reward, each in changes.items() if each and each["high"] < 0]:
        return Reasoning("test", f"{lead}, but would get fewer {listed(fewer)} than the logged lists did")
    if few(users):
        return Reasoning("test", f"{lead}, but that rests on {few(users)}")
    if missing := _cheap_and_not_run(outcome):
        doubt = f"was not compared with {listed(missing)}, which may do as well"
        methods = [row["method"] for row in outcome.leaderboard.statuses if not row["reason"]]
        return Reasoning("test", f"{lead}, but {doubt}", "compare them", ("--methods", ",".join([*methods, *missing])))
    if any(each.kind == HIDDEN_REPEATS for each in outcome.dataset.findings):
        doubt = "lists no repeats, and this log has many. Set `exclude` under [evaluation] to say whether it should"
        return Reasoning("test", f"{lead}, but {doubt}", "try it with repeats", ("--set", "evaluation.exclude=none"))
    if gains or outcome.winner.is_plain:
        return Reasoning("ship", f"{lead}, and clearly loses on nothing that was measured")
    return Reasoning("test", f"{lead}, but is not clearly better than the best standard method")


def _cheap_and_not_run(outcome: Outcome) -> list[str]:
    """The baselines that only count, that this data allows, and that have no figures."""
    dataset, components = (
        outcome.dataset,
        (each for tested in outcome.test.values() for each in tested.model.components),
    )
    run = {each.spec.method.name for each in components}
    # Where no repeat can be listed, `repeat` is `trending`.
    has_repeats = dataset.profile.repeats and dataset.graph.stage.record.exclude != "clicked"
    specs = (MethodSpec.of(name, BUILT_IN[name], {}) for name in (*_CHEAP, *["repeat"] * bool(has_repeats)))
    return [spec.label for spec in specs if spec.label not in run and not spec.unmet_need(dataset.profile)]
