"""A news site, backtested by the hour: the default set against `trending`, and a scheduled refresh against a run."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import write_study
from benchmarks.measuring import print_table


def globo_study(folder: Path) -> Path:
    log = {"path": "clicks/*.csv", "user": "user_id", "item": "click_article_id", "time": "click_timestamp"}
    split = {"holdout": "backtest", "period": "1h"}
    return write_study(
        folder, {"name": "globo", "log": log, "split": split, "evaluation": {"objective": "natural/recall@20"}}
    )


def timed(folder: Path, *arguments: str) -> tuple[dict, float]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "recause", *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout), time.perf_counter() - started


def scheduled_refresh(folder: Path, new_file: Path) -> tuple[dict, float]:
    """From the trigger to the registered version, with the service already up as it is between two refreshes."""
    command = [sys.executable, "-m", "recause", "schedule", "study.toml", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=sys.stderr, stderr=subprocess.PIPE, text=True) as service:
        try:
            next(line for line in service.stderr if line.startswith("Serving"))
            time.sleep(10)
            shutil.copy(new_file, folder / "clicks")
            return timed(folder, "trigger", "globo", "--refresh", "--wait")
        finally:
            service.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clicks", type=Path, help="Globo's folder of clicks_hour_NNN.csv")
    parser.add_argument("--folder", type=Path, default=Path("workspace/globo"), help="is emptied first")
    arguments = parser.parse_args()
    folder = arguments.folder
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "clicks").mkdir(parents=True)
    *earlier, newest = sorted(arguments.clicks.glob("clicks_hour_*.csv"))
    for path in earlier:
        shutil.copy(path, folder / "clicks")

    run, run_seconds = timed(folder, "run", globo_study(folder).name)
    recalls = [
        row
        for row in [*run["results"], *run["cold_users"]]
        if row["metric"] == "recall@20" and row["view"] in ("natural", "cold")
    ]
    trending = next(row["value"] for row in recalls if row["method"] == "trending")
    print_table(
        ["Method", "Users", "Recall@20", "95% interval", "Against `trending`"],
        (
            (
                f"`{row['method']}`",
                row["users"],
                row["value"],
                "{low:.3f} to {high:.3f}".format(**row),
                row["value"] / trending,
            )
            for row in recalls
        ),
    )
    print(
        run["verdict"][0], *(f"{row['method']}: {row['reason']}" for row in run["methods"] if row["reason"]), sep="\n"
    )

    refresh, seconds = scheduled_refresh(folder, newest)
    print(refresh["summary"]["champion"])
    print_table(
        ["A run", "A scheduled refresh", "Ratio"], [(f"{run_seconds:.0f} s", f"{seconds:.1f} s", seconds / run_seconds)]
    )


if __name__ == "__main__":
    main()
