"""Each correction against its control on `truth`, in a world with its bias off and in one with it on."""

import argparse
from pathlib import Path
from statistics import mean

from benchmarks.common import PAPERS_CR, compare
from benchmarks.measuring import print_table
from pipeline.simulator.files import write_world
from pipeline.simulator.world import World

FIGURE = ("truth", "true_like@20")
# Logged clicks choose the epoch, as they would for a team without a randomised log.
LOGGED = ['evaluation.objective="natural/ndcg@20"']
WEIGHT_ABLATIONS = [
    'methods.cwmi-counterfactual={method = "cwmi", time_weight = false}',
    'methods.cwmi-time={method = "cwmi", counterfactual_weight = false}',
]
DIALS = {
    "conformity": ["mf", "mf-penalised", "mf-pnsm", "dice", "dice-interest"],
    "visual_appeal": ["mf", "vbpr", "vbpr-debiased", "causalrec-te", "causalrec"],
    "clickbait": ["mmgcn-frozen", "cr-paper", "cr-te", "cr"],
    "confounder": ["mmgcn", "hcr-t", "hcr"],
    "drifting_interests": ["mean-history", "multi-interest", "cwmi-counterfactual", "cwmi-time", "cwmi"],
}


def figures(folder: Path, dial: str, setting: int, seed: int) -> list[float]:
    world = World(seed=seed, slates=24, **{dial: setting})
    study = write_world(world, folder / f"{dial if setting else 'plain'}-{seed}")
    # Conformity is judged as DICE's paper has it: stopped on the balanced view.
    objective = ['evaluation.objective="balanced/ndcg@20"'] if dial == "conformity" else LOGGED
    outcome, _ = compare(study, DIALS[dial], [*objective, *WEIGHT_ABLATIONS, PAPERS_CR])
    return [outcome.test[name].value(*FIGURE) for name in DIALS[dial]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("workspace/planted"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dials", nargs="+", choices=DIALS, default=list(DIALS))
    arguments = parser.parse_args()

    def rows():
        for dial in arguments.dials:
            off, on = (
                zip(*(figures(arguments.folder, dial, setting, seed) for seed in range(arguments.seeds)), strict=True)
                for setting in (0, 1)
            )
            for name, without, with_bias in zip(DIALS[dial], off, on, strict=True):
                yield dial, f"`{name}`", mean(without), mean(with_bias), f"{min(with_bias):.3f} to {max(with_bias):.3f}"

    print_table(["Dial", "Method", "Off", "On", "On, over the seeds"], rows())


if __name__ == "__main__":
    main()
