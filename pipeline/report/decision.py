"""The advice: ship the champion, test it online first, or hold. It never moves the alias."""

from collections.abc import Iterator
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
from pipeline.report.glossary import change, few, view_words
from pipeline.selection.outcome import Outcome

Advice = Literal["ship", "test", "hold"]

HEADINGS: dict[Advice, str] = {"ship": "Ship it", "test": "Test it online first", "hold": "Hold"}
TRADE_VERBS = {
    "better": "gains on",
    "worse": "gives up ground on",
    "no clear difference": "shows no clear difference on",
}
# A loss that the test part is too small to confirm is still a risk, if it may be this large.
_RISKY_LOSS = 0.1
_CHEAP = ("trending", "ctr", "covisit")
_BASELINE = "a standard method with no causal part"
_FLOORS = {CHANCE: "chance", POPULARITY: "popularity (the same most-clicked list for everyone)"}


class Decision(TypedDict):
    advice: Advice
    reason: str


class Help(NamedTuple):
    """Whether a causal method helped: the `answer` in a word or two, and the `detail` that it rests on."""

    method: str
    bias: str
    answer: str
    detail: str


def unbeaten_floors(outcome: Outcome) -> str:
    """What the champion fails to beat clearly, of chance and popularity, as the end of a sentence."""
    return " or ".join(_FLOORS[each.against] for each in outcome.comparisons.floors if each.outcome != "better")


def advise(outcome: Outcome) -> Decision:
    """`truth` plays no part, since no real log has it."""
    name, objective = f"The best model, {outcome.winner.name},", outcome.dataset.objective.view
    trades = [each for each in outcome.comparisons.trades if each.view != Views.TRUTH]

    def on(some: list[Comparison]) -> str:
        return listed(view_words(outcome.dataset, each.view).short for each in some)

    aim = on(list({each.view: each for each in outcome.comparisons.floors}.values()))
    users = outcome.comparisons.floors[0].users
    if outcome.choice.hold:
        return Decision(advice="hold", reason=f"{name} failed a safety check: {outcome.choice.hold}.")
    if floors := unbeaten_floors(outcome):
        evidence = f", with {few(users)} to judge by" if few(users) else ""
        return Decision(advice="hold", reason=f"{name} does not clearly beat {floors} on {aim}{evidence}.")

    gains = any(each.view == objective and each.outcome == "better" for each in trades)
    lead = f"{name} clearly beats {'every standard method' if gains else 'chance and the most-clicked list'} on {aim}"
    losses = [each for each in trades if each.outcome == "worse"]
    risks = [each for each in trades if each.difference < -_RISKY_LOSS * each.against_value]
    if losses or risks:
        doubt = f"gives up ground on {on(losses)}" if losses else f"may give up ground on {on(risks)}"
        return Decision(advice="test", reason=f"{lead}, but {doubt}.")
    changes = {reward: change_in(outcome.test[outcome.winner.name], reward) for reward in REWARDS}
    if fewer := [reward for reward, each in changes.items() if each and each["high"] < 0]:
        return Decision(advice="test", reason=f"{lead}, but would get fewer {listed(fewer)} than the logged lists did.")
    if few(users):
        return Decision(advice="test", reason=f"{lead}, but that rests on {few(users)}.")
    if missing := listed(_cheap_and_not_run(outcome)):
        return Decision(advice="test", reason=f"{lead}, but was not compared with {missing}, which may do as well.")
    if any(each.kind == HIDDEN_REPEATS for each in outcome.dataset.findings):
        doubt = "lists no repeats, and this log has many. Set `exclude` under [evaluation] to say whether it should"
        return Decision(advice="test", reason=f"{lead}, but {doubt}.")
    if gains or outcome.winner.is_plain:
        return Decision(advice="ship", reason=f"{lead}, and clearly loses on nothing that was measured.")
    return Decision(advice="test", reason=f"{lead}, but is not clearly better than the best standard method.")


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


def trade_sentence(outcome: Outcome) -> str:
    """The champion against the best baseline of each view, in per cent."""
    every = outcome.comparisons.trades
    groups = {verb: [each for each in every if each.outcome == key] for key, verb in TRADE_VERBS.items()}

    def entry(each: Comparison) -> str:
        figures = ", ".join(filter(None, [change(each), few(each.users)]))
        return f"{view_words(outcome.dataset, each.view).short} ({figures})"

    clauses = [f"{verb} {listed(map(entry, trades))}" for verb, trades in groups.items() if trades]
    if not clauses:
        return f"No other baseline ({_BASELINE}) was run to compare it with."
    rival = "best other baseline" if outcome.winner.role == "baseline" else "best baseline"
    return f"Against the {rival} ({_BASELINE}) for each measure, it {'; it '.join(clauses)}."


def what_helped(outcome: Outcome) -> Iterator[Help]:
    """Each causal method that the study asked for, against the same model without its causal part."""
    statuses = {row["method"]: row for row in outcome.leaderboard.statuses}
    for label, bias in outcome.leaderboard.biases.items():
        status = statuses[label]
        if status["status"] != "ok":
            answer = "Not run" if status["status"] == "skipped" else "Failed"
            yield Help(label, bias, answer, status["reason"] or "")
            continue
        form = outcome.comparisons.forms.get(label, label)
        own = [each for each in outcome.comparisons.methods if each.method == form]
        controls, variants = ([each for each in own if each.kind == kind] for kind in ("control", "uncorrected"))
        answer, detail = _answer(controls or variants)
        if form != label:
            detail = f"as {form}, {detail}"
        if outcome.test[label].model.components[0].kept_first_epoch:
            # An untrained model has no bias either, so it can beat a control without its correction doing anything.
            answer, detail = (answer if answer == "No" else "Unknown"), f"it kept its first epoch; {detail}"
        yield Help(label, bias, answer, detail)


def stack_sentences(outcome: Outcome) -> Iterator[str]:
    """What the causal methods add to each stack and ranker, against the same one learnt without them."""
    for each in (each for each in outcome.comparisons.methods if each.kind == "ablation"):
        model = outcome.test[each.method].model
        used = listed(part.name for part in model.components if part.spec.method.role == "causal")
        what = "boosted trees that other models may join" if model.trees else "a learnt mix of the other models"
        lead = f"{each.method}, {what},"
        if not used:
            yield f"{lead} found no use for any causal method."
            continue
        effect = {"better": "a clear gain", "worse": "a clear loss"}.get(each.outcome, "no clear difference")
        figures = ", ".join(filter(None, [change(each), few(each.users)]))
        yield (
            f"{lead} uses {used}. Against the same mix learnt without causal methods, that makes {effect} on "
            f"{view_words(outcome.dataset, each.view).short} ({figures})."
        )


def _answer(rivals: list[Comparison]) -> tuple[str, str]:
    found = {each.outcome for each in rivals}
    if not rivals:
        return "Unknown", "the model without its causal part was not run"
    if found == {"cannot be judged"}:
        return "Unknown", "this log favours the bias"
    answer = "No" if "worse" in found else "Not clearly"
    if "better" in found:
        answer = "Yes" if len(found) == 1 else "Partly"
    changes = (f"{change(each)} against {each.against}" for each in rivals)
    return answer, ", ".join(filter(None, [*changes, few(rivals[0].users)]))
