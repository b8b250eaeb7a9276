"""The demo's champion on `truth`, beside chance and the best that any list could do."""

import argparse
import tomllib
from pathlib import Path

from benchmarks.common import compare, write_study
from benchmarks.funnel import oracle
from benchmarks.measuring import print_table
from benchmarks.planted_bias import FIGURE
from pipeline.simulator.files import DEMO, write_world

SHOWN = ("random", "mf", "funnel", "blend", "stack-no-causal", "stack")


def row(seed: int, folder: Path, *, randomised: bool) -> list[object]:
    keys = tomllib.loads(write_world(DEMO.but(seed=seed), folder, real_media=True).read_text(encoding="utf-8"))
    if not randomised:
        del keys["randomised_log"]
    outcome, _ = compare(write_study(folder, keys))
    return [
        "With" if randomised else "Without",
        seed,
        *(outcome.test[name].value(*FIGURE) for name in SHOWN),
        f"{outcome.test[outcome.winner.name].value(*FIGURE):.3f} (`{outcome.winner.name}`)",
        oracle(folder),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("workspace/demo-champion"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    rows = (
        row(seed, arguments.folder / str(seed), randomised=randomised)
        for randomised in (True, False)
        for seed in range(arguments.seeds)
    )
    print_table(["Randomised log", "Seed", *(f"`{name}`" for name in SHOWN), "Champion", "Oracle"], rows)


if __name__ == "__main__":
    main()
