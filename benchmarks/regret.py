"""Does the champion hold up on test? It is set beside the single method that validation preferred.

Each log gets the study that `recause init` writes for it, and the default set.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

from benchmarks.common import compare
from benchmarks.measuring import print_table
from pipeline.evaluation.comparisons import outcome_of
from pipeline.ingest.guess import draft_study
from pipeline.metrics.statistics import paired_difference
from pipeline.selection.guard import Guard
from pipeline.selection.outcome import Outcome


def best_single(outcome: Outcome) -> str:
    singles = [
        each for each in outcome.leaderboard.validation.values() if each.model.eligible and not each.model.is_combined
    ]
    passing = filter(Guard.among(outcome.dataset, singles).passes, singles)
    return max(passing, key=lambda each: each.objective(outcome.dataset)).model.name


def rows(logs: Sequence[str], folder: Path, seeds: Sequence[int]) -> Iterator[list[object]]:
    ratios = []
    for log in logs:
        name, _, pattern = log.partition("=")
        (folder / name).mkdir(parents=True, exist_ok=True)
        (study := folder / name / "study.toml").write_text(draft_study(pattern), encoding="utf-8")
        for seed in seeds:
            outcome, _ = compare(study, overrides=[f"seed={seed}"])
            objective, single = outcome.dataset.objective, best_single(outcome)
            ours, theirs = (
                outcome.test[each].sample(objective.view, objective.metric) for each in (outcome.winner.name, single)
            )
            gap = paired_difference(ours, theirs)
            ratios.append(ours.users.mean() / theirs.users.mean())
            judged = "the same model" if single == outcome.winner.name else outcome_of(gap.mean, gap.p)
            figures = float(ours.users.mean()), float(theirs.users.mean())
            yield [name, seed, f"`{objective}`", f"`{outcome.winner.formula()}`", f"`{single}`", *figures, judged]
    yield ["All", "", "", "", "", f"{mean(ratios):.3f} times the single's", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", metavar="NAME=LOG", help="a name, and a file or a glob")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("workspace/regret"))
    arguments = parser.parse_args()
    header = [
        "Log",
        "Seed",
        "Objective",
        "Champion",
        "Best single",
        "The champion on test",
        "The single",
        "The champion is",
    ]
    print_table(header, rows(arguments.logs, arguments.folder, arguments.seeds))


if __name__ == "__main__":
    main()
