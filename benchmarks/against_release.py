"""This checkout's speed beside an earlier commit's. Each measure runs there and then here, from an empty workspace."""

import argparse
import compileall
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.dice_table import default_study
from benchmarks.live_feed import globo_study
from benchmarks.measuring import print_table
from benchmarks.serving import milliseconds
from tests.flows.processes import answers, free_port, running, until

HERE = Path(__file__).parents[1]
_REQUESTS = 600

Figures = dict[str, float]


def timed(code: Path, folder: Path, *words: object) -> tuple[float, str]:
    """The seconds and the output of `python -m`, with the packages of this checkout."""
    folder.mkdir(parents=True, exist_ok=True)
    started, command = time.perf_counter(), [sys.executable, "-m", *map(str, words)]
    # As after an installation, numba has compiled nothing, whatever was measured before.
    with TemporaryDirectory() as compiled:
        env = os.environ | {"PYTHONPATH": str(code), "NUMBA_CACHE_DIR": compiled}
        done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE)
    if done.returncode:
        print(done.stdout.decode()[-3000:], file=sys.stderr)
    done.check_returncode()
    return time.perf_counter() - started, done.stdout.decode()


def whole_run(code: Path, folder: Path, *words: object, metric: str = "") -> Figures:
    seconds, output = timed(code, folder, "recause", *words, "--json")
    summary = json.loads(output)
    (folder / "summary.json").write_text(output, encoding="utf-8")
    wanted = summary["champion"]["method"], metric or summary["objective"]
    (value,) = (
        row["value"] for row in summary["results"] if (row["method"], f"{row['view']}/{row['metric']}") == wanted
    )
    return {"seconds": seconds, wanted[1]: value}


def requests(code: Path, folder: Path, name: str) -> Figures:
    """Each has a user and a history of five items."""
    tables, rng, port = json.loads((folder / "summary.json").read_bytes())["tables"], random.Random(0), free_port()
    users, items = (pl.read_parquet(tables[f"{kind}s"])[f"{kind}_id"].to_list() for kind in ("user", "item"))
    asked = [{"user_id": rng.choice(users), "history": rng.sample(items, 5)} for _ in range(_REQUESTS)]
    with running(folder, "recause", "serve", name, "--port", port, PYTHONPATH=str(code)) as server:
        until(lambda: answers(f"http://127.0.0.1:{port}/health"), server)
        alone, started = milliseconds(port, "/recommend", asked, 1), time.perf_counter()
        milliseconds(port, "/recommend", asked, 8)
        rate = _REQUESTS / (time.perf_counter() - started)
    return {"median ms of a request": float(np.median(alone)), "requests a second from 8 clients": rate}


def demo(code: Path, folder: Path) -> Figures:
    return whole_run(code, folder, "demo", metric="truth/true_like@20")


def check(data: Path, code: Path, folder: Path) -> Figures:
    words = "recause", "check", code / "examples" / "movielens.toml", "--set", f"log.path={data}"
    return {"seconds": median(timed(code, folder / str(number), *words)[0] for number in range(5))}


def movielens(matrix: Path, code: Path, folder: Path) -> Figures:
    return whole_run(code, folder, "run", default_study(matrix, folder)) | requests(code, folder, "ml10m")


def two_minutes(matrix: Path, folder: Path) -> Figures:
    """The earlier release has no such flag."""
    return whole_run(folder.with_name("now"), folder, "run", default_study(matrix, folder), "--minutes", 2)


def globo(clicks: Path, code: Path, folder: Path) -> Figures:
    shutil.copytree(clicks, folder / "clicks")
    return whole_run(code, folder, "run", globo_study(folder)) | requests(code, folder, "globo")


def tests(code: Path, _: Path) -> Figures:
    return {"seconds": timed(code, code, "pytest", "--numprocesses", 2, "--dist", "loadgroup", "-m", "not slow")[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--demo", action="store_true")
    parser.add_argument("--tests", action="store_true")
    parser.add_argument("--check", type=Path, help="the ml-latest-small folder")
    parser.add_argument("--matrix", type=Path, help="coo_record.npz")
    parser.add_argument("--globo", type=Path, help="Globo's folder of clicks_hour_NNN.csv")
    parser.add_argument("--folder", type=Path, default=Path("workspace/against"), help="is emptied first")
    given = parser.parse_args()
    folder = given.folder.resolve()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # An installed package has its bytecode.
    for side, commit in (("before", given.commit), ("now", "HEAD")):
        subprocess.run(["git", "archive", "--output", folder / f"{side}.tar", commit], cwd=HERE, check=True)
        shutil.unpack_archive(folder / f"{side}.tar", folder / side)
        compileall.compile_dir(folder / side, quiet=1)
    measures: dict[str, Callable[[Path, Path], Figures] | None] = {
        "demo": given.demo and demo,
        "check": given.check and partial(check, given.check.resolve()),
        "MovieLens-10M": given.matrix and partial(movielens, given.matrix.resolve()),
        "Globo": given.globo and partial(globo, given.globo.resolve()),
        "tests": given.tests and tests,
    }

    def rows() -> Iterator[list[object]]:
        for name, measure in ((name, each) for name, each in measures.items() if each):
            before, now = (measure(folder / side, folder / f"{name}-{side}") for side in ("before", "now"))
            yield from ([f"{name}, {key}", before[key], now[key], now[key] / before[key]] for key in before)

    print_table(["Measure", given.commit, "Now", "Ratio"], rows())
    if given.matrix:
        print_table(["With --minutes 2", "Now"], two_minutes(given.matrix.resolve(), folder / "minutes").items())


if __name__ == "__main__":
    main()
