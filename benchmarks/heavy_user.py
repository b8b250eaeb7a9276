"""The memory of `recause serve` while it answers one user who has very many clicks."""

import argparse
import shutil
from pathlib import Path

import httpx
import numpy as np
import polars as pl

from benchmarks.common import write_study
from benchmarks.measuring import print_table
from tests.flows.processes import recause
from tests.flows.shops import serving

USERS, ITEMS, CLICKS = 1000, 400, 20_000
START, SECONDS = 1_700_000_000, 30 * 86_400
HEAVY_USER = "heavy"
MOST_GROWTH = 0.1


def clicks_of(users: np.ndarray, tastes: np.ndarray, rng: np.random.Generator) -> pl.DataFrame:
    """A click for each entry of `users`, at a random time, on the quarter of the catalogue that its taste names."""
    items = 4 * rng.integers(ITEMS // 4, size=len(users)) + tastes
    times = START + rng.integers(SECONDS, size=len(users))
    return pl.DataFrame({"user": users, "item": items, "time": times}).sort("time")


def register_model(folder: Path, method: str, heavy_clicks: int) -> None:
    """Train the method on ordinary users, and bring the heavy one in by a refresh."""
    rng = np.random.default_rng(0)
    keys = {
        "name": "shop",
        "log": {"path": "clicks-*.csv", "user": "user", "item": "item", "time": "time"},
        "evaluation": {"objective": "natural/ndcg@10"},
    }
    study = write_study(folder, keys)
    users = rng.integers(USERS, size=CLICKS)
    clicks_of(users.astype(str), users % 4, rng).write_csv(folder / "clicks-ordinary.csv")
    recause(folder, "run", study.name, "--methods", method)

    heavy = clicks_of(np.full(heavy_clicks, HEAVY_USER), np.zeros(heavy_clicks, int), rng)
    heavy.write_csv(folder / "clicks-heavy.csv")
    # The health check holds back a log that one user dominates.
    recause(folder, "refresh", study.name, status=3)
    recause(folder, "promote", "shop", "--version", "2")


def ask(client: httpx.Client, user: str) -> None:
    items = client.post("/recommend", json={"user_id": user}).raise_for_status().json()["items"]
    if items[0]["source"] != "model":
        raise RuntimeError(f"The model that is served does not know the user '{user}'.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="covisit")
    parser.add_argument("--clicks", type=int, default=100_000, help="of the heavy user")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--folder", type=Path, default=Path("workspace/heavy-user"), help="is emptied first")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    shutil.rmtree(folder, ignore_errors=True)
    register_model(folder, arguments.method, arguments.clicks)

    with serving(folder) as (server, client):
        ask(client, "0")
        start = peak = end = server.memory_info().rss
        for _ in range(arguments.requests):
            ask(client, HEAVY_USER)
            end = server.memory_info().rss
            peak = max(peak, end)

    growth = peak / start - 1
    megabytes = [round(size / 1e6) for size in (start, end, peak)]
    header = ["Requests", "MB at the start", "At the end", "At the most", "Growth"]
    print_table(header, [[arguments.requests, *megabytes, f"{growth:.1%}"]])
    if growth > MOST_GROWTH:
        raise SystemExit(f"The server's memory grew by more than {MOST_GROWTH:.0%}.")


if __name__ == "__main__":
    main()
