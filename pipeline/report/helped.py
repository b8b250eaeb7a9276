"""Each bias beside the causal method that removes it: how strong it is here, and whether that method helped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.biases.bias import Bias
from pipeline.config.wording import listed
from pipeline.evaluation.comparisons import Comparison
from pipeline.report.glossary import change, change_with_interval, component_words, few, said, view_words
from pipeline.selection.outcome import Outcome

# Each bias that is measured: its heading, and the method that removes it.
_BIASES = {
    "popularity": ("Popularity: people follow the crowd", "dice"),
    "visual": ("Looks: a pretty image draws the eye", "causalrec"),
    "clickbait": ("Clickbait: a title promises too much", "cr"),
    "confounder": ("Hidden causes, such as a campaign", "hcr"),
    "drift": ("Drift: interests change", "cwmi"),
    "position": ("Position: the top of a list is seen more", ""),
}


class Help(NamedTuple):
    """Whether a causal method helped: the `answer` in a word or two, and the `detail` that it rests on.

    `form` is the name under which it was judged, and `notes` explain every name.
    """

    method: str
    form: str
    answer: str
    detail: list[str]
    notes: list[str]


class BiasRow(NamedTuple):
    """A bias that is not measured has no `status` and no `strength`."""

    bias: str
    heading: str
    status: str
    strength: str
    helped: list[Help]


def bias_rows(outcome: Outcome, biases: Sequence[Bias]) -> list[BiasRow]:
    """The measured biases, and then those of any other causal method."""
    dataset, causal, helped = outcome.dataset, outcome.leaderboard.causal, list(what_helped(outcome))
    rows = []
    for each in biases:
        heading, method = _BIASES[each["bias"]]
        own = [row for row in helped if causal[row.method].name == method]
        rows.append(BiasRow(each["bias"], heading, each["status"], said(dataset, each["sentence"]), own))
    for row in helped:
        if not any(row in each.helped for each in rows):
            bias = said(dataset, causal[row.method].bias) or "another bias"
            rows.append(BiasRow("any other", f"{bias[0].upper()}{bias[1:]}", "", "", [row]))
    return rows


def not_run(outcome: Outcome) -> str:
    """One sentence on the causal methods that were skipped, with what each needs."""
    board, reasons = outcome.leaderboard, dict[str, list[str]]()
    for row in board.statuses:
        if row["method"] in board.causal and row["status"] == "skipped" and row["method"] not in board.hopeless:
            reasons.setdefault(row["reason"] or "", []).append(row["method"])
    return "; ".join(f"{listed(names)} {'each ' * (len(names) > 1)}{reason}" for reason, names in reasons.items())


def what_helped(outcome: Outcome) -> Iterator[Help]:
    """Each causal method that was trained, against the same model without its causal part."""
    board = outcome.leaderboard
    for row in (row for row in board.statuses if row["method"] in board.causal):
        label, reason = row["method"], row["reason"] or ""
        about = [f"{label} is {said(outcome.dataset, board.causal[label].about)}."]
        if row["status"] == "failed":
            yield Help(label, label, "Failed", [reason], about)
        elif label in board.hopeless:
            yield Help(label, label, "Unknown", ["it was far behind, like its controls", f"it {reason}"], about)
        elif row["status"] == "ok":
            yield _judged(outcome, label, about)


def _judged(outcome: Outcome, label: str, notes: list[str]) -> Help:
    form = outcome.comparisons.forms.get(label, label)
    rivals, component = _rivals(outcome, form), outcome.test[form].model.components[0]
    answer, detail = _answer(rivals)
    if component.kept_first_epoch:
        # An untrained model has no bias either, so it can beat a control without its correction doing anything.
        answer, detail = (answer if answer == "No" else "Unknown"), ["it kept its first epoch", *detail]
    if form != label:
        how = next(each.about for each in component.spec.method.readings if each.suffix == component.variant)
        plain, figures = _answer(_rivals(outcome, label))
        notes.append(f"{form} is {label} {said(outcome.dataset, how)}, which did better on validation.")
        notes.append(f"For plain {label} the answer is “{plain.lower()}”: {'; '.join(figures)}.")
    for each in rivals:
        notes.append(
            f"{each.against} is {component_words(outcome.dataset, outcome.test[each.against].model.components[0])}."
        )
    if rivals and rivals[0].p is not None and rivals[0].view != outcome.dataset.objective.view:
        notes.append(f"Here the measure is {view_words(outcome.dataset, rivals[0].view).short}.")
    return Help(label, form, answer, detail, notes)


def _rivals(outcome: Outcome, name: str) -> list[Comparison]:
    own = [each for each in outcome.comparisons.methods if each.method == name]
    controls, variants = ([each for each in own if each.kind == kind] for kind in ("control", "uncorrected"))
    return controls or variants


def _answer(rivals: list[Comparison]) -> tuple[str, list[str]]:
    found = {each.outcome for each in rivals}
    if not rivals:
        return "Unknown", ["the model without its causal part was not run"]
    if found == {"cannot be judged"}:
        return "Unknown", ["this log favours the bias, so it takes items shown at random to tell"]
    answer = "No" if "worse" in found else "Not clearly"
    if "better" in found:
        answer = "Yes" if len(found) == 1 else "Partly"
    changes = (f"{change_with_interval(each)} against {each.against}" for each in rivals)
    return answer, list(filter(None, [*changes, few(rivals[0].users)]))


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
