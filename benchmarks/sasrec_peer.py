"""`sasrec` beside RecTools' SASRec on Amazon Beauty. RecTools needs NumPy 1, and so an environment of its own."""

import argparse
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import compare
from benchmarks.measuring import print_table
from benchmarks.sequence_data import beauty


def rows(arguments: argparse.Namespace) -> Iterator[list[object]]:
    shutil.rmtree(arguments.folder, ignore_errors=True)
    outcome, stages = compare(beauty(arguments.beauty, arguments.folder), ["sasrec"])
    tested, seconds = outcome.test["sasrec"], stages["train:sasrec"]
    figures = (each.objective(outcome.dataset) for each in (outcome.leaderboard.validation["sasrec"], tested))
    yield ["`sasrec`", len(tested.model.components[0].fits[0].record.curves["loss"]), round(seconds), *figures]
    script = Path(__file__).with_name("rectools_sasrec.py")
    command = [arguments.python, "-P", script, arguments.beauty, str(arguments.length), str(arguments.times * seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
        for epoch, (spent, *theirs) in enumerate(map(json.loads, peer.stdout), 1):
            yield ["RecTools", epoch, round(spent), *theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("beauty", type=Path, help="Beauty.txt")
    parser.add_argument("python", help="a Python that has rectools[torch]")
    parser.add_argument("--length", type=int, default=50, help="RecTools pads to this, so a shorter one is faster")
    parser.add_argument("--times", type=float, default=10, help="RecTools may train for this many times our time")
    parser.add_argument("--folder", type=Path, default=Path("workspace/sasrec-peer"), help="is emptied first")
    print_table(["Model", "Epochs", "Seconds", "Validation hit@10", "Test hit@10"], rows(parser.parse_args()))


if __name__ == "__main__":
    main()
