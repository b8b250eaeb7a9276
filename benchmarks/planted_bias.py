"""Each correction against its control on `truth`, in a world with its bias off and in one with it on."""

import argparse
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.common import PAPERS_CR, compare, write_study
from benchmarks.measuring import print_table
from pipeline.simulator.files import write_world
from pipeline.simulator.world import World

FIGURE = ("truth", "true_like@20")
PAPERS_FORMS = [PAPERS_CR, 'methods.dice-half={method = "dice", down = "half"}']
BEST = "best form"


class Dial(NamedTuple):
    """The method that removes a bias, its control, and others to show beside them."""

    method: str
    control: str
    others: Sequence[str] = ()


DIALS = {
    "conformity": Dial("dice", "mf", ["dice-interest", "dice-half", "mf-pnsm", "mf-penalised"]),
    "visual_appeal": Dial("causalrec", "vbpr", ["causalrec-nie", "causalrec-te", "vbpr-debiased"]),
    "clickbait": Dial("cr", "mmgcn-frozen", ["cr-te", "cr-paper"]),
    "confounder": Dial("hcr", "mmgcn-ct", ["hcr-s2", "hcr-t"]),
    "drifting_interests": Dial("cwmi", "multi-interest", ["mean-history"]),
}


def world_with(dial: str, setting: int, **keys: int) -> World:
    """Campaigns that go to items at random cost even an oracle next to nothing, so here they go to poor ones."""
    return World(**{dial: setting}, poor_campaigns=dial == "confounder", **{"slates": 24} | keys)


WORLDS = {"none": world_with("conformity", 0), **{dial: world_with(dial, 1) for dial in DIALS}}


def figures(world: World, dial: Dial, folder: Path, *, logged: bool = False) -> dict[str, float]:
    """Each model's true value, with the method's best form on validation under `BEST`."""
    keys = tomllib.loads(write_world(world, folder).read_text(encoding="utf-8"))
    if logged:
        del keys["randomised_log"]
    names = [dial.control, dial.method, *dial.others]
    outcome, _ = compare(write_study(folder, keys), names, PAPERS_FORMS)
    found = {name: outcome.test[name].value(*FIGURE) for name in names}
    return found | {BEST: outcome.test[outcome.comparisons.forms[dial.method]].value(*FIGURE)}


def rows(name: str, folder: Path, seeds: int, *, logged: bool) -> Iterator[list[object]]:
    dial = DIALS[name]
    off, on = (
        [
            figures(world_with(name, setting, seed=seed), dial, folder / f"{name}-{setting}-{seed}", logged=logged)
            for seed in range(seeds)
        ]
        for setting in (0, 1)
    )
    for model in on[0]:
        leads = [each[model] - each[dial.control] for each in on]
        yield [
            name.replace("_", " ").capitalize() if model == dial.control else "",
            "Its best form" if model == BEST else f"`{model}`",
            *(mean(each[model] for each in worlds) for worlds in (off, on)),
            "" if model == dial.control else f"{min(leads):+.3f} to {max(leads):+.3f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("workspace/planted"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dials", nargs="+", choices=DIALS, default=list(DIALS))
    parser.add_argument("--logged", action="store_true", help="leave the randomised log out")
    arguments = parser.parse_args()
    table = (
        row
        for name in arguments.dials
        for row in rows(name, arguments.folder, arguments.seeds, logged=arguments.logged)
    )
    print_table(["Bias", "Method", "Off", "On", "Lead over the control when on, by seed"], table)


if __name__ == "__main__":
    main()
