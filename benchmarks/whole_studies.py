"""`recause run` with the default set, from an empty workspace to a registered model: its time and its memory."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.dice_table import default_study
from benchmarks.live_feed import globo_study
from benchmarks.measuring import print_table

_SLOWEST = 8


def run(study: Path) -> tuple[dict, float, float]:
    """The summary, the seconds, and the peak GB of the command together with the Prefect server that it starts."""
    started, peak, output = time.perf_counter(), 0, study.with_name("summary.json")
    with output.open("wb") as file:
        process = psutil.Popen(
            [sys.executable, "-m", "recause", "run", study.name, "--json"], cwd=study.parent, stdout=file
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "recause run")
    return json.loads(output.read_bytes()), time.perf_counter() - started, peak / 1e9


def report(name: str, study: Path) -> None:
    summary, seconds, peak = run(study)
    view, metric = summary["objective"].split("/")
    values = {row["method"]: row for row in summary["results"] if (row["view"], row["metric"]) == (view, metric)}
    print_table(
        ["Study", "Seconds", "Peak GB", "Champion"], [(name, round(seconds), peak, summary["champion"]["method"])]
    )
    rows = ((method, f"{row['value']:.4f}", row["low"], row["high"], row["users"]) for method, row in values.items())
    print_table(["Method", summary["objective"], "Low", "High", "Users"], rows)
    slowest = sorted(summary["stages"], key=lambda stage: -stage["seconds"])[:_SLOWEST]
    print_table(["Stage", "Seconds"], ((stage["name"], round(stage["seconds"])) for stage in slowest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrix", type=Path, help="coo_record.npz")
    parser.add_argument("--globo", type=Path, help="Globo's folder of clicks_hour_NNN.csv")
    parser.add_argument("--folder", type=Path, default=Path("workspace/whole"), help="is emptied first")
    arguments = parser.parse_args()
    shutil.rmtree(arguments.folder, ignore_errors=True)
    if arguments.matrix:
        report("MovieLens-10M", default_study(arguments.matrix, arguments.folder / "ml10m"))
    if arguments.globo:
        shutil.copytree(arguments.globo, arguments.folder / "globo" / "clicks")
        report("Globo", globo_study(arguments.folder / "globo"))


if __name__ == "__main__":
    main()
