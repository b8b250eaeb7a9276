"""How long the commands take from a cold workspace, as a user runs them."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.measuring import print_table

EXAMPLE = Path(__file__).parents[1] / "examples" / "movielens.toml"


def seconds(*arguments: object) -> float:
    with TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "recause", *arguments], cwd=folder, check=True, stdout=sys.stderr)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("movielens", type=Path, help="the ml-latest-small folder")
    study = [EXAMPLE, "--set", f"log.path={parser.parse_args().movielens.resolve()}"]
    commands = {
        "`recause --help`": (5, ["--help"]),
        "`recause check`": (5, ["check", *study]),
        "`recause run`, the default set without features": (1, ["run", *study, "--set", "features={}"]),
        "`recause demo`": (1, ["demo"]),
    }
    rows = [(name, f"{median(seconds(*words) for _ in range(runs)):.1f}") for name, (runs, words) in commands.items()]
    print_table(["Command", "Seconds"], rows)


if __name__ == "__main__":
    main()
