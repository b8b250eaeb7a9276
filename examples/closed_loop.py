"""Serve, explore, log, run again and test, with simulated visitors. Usage: python closed_loop.py NEW_FOLDER

The shop starts with a log of clicks and nothing else, so its first run cannot say what a model would gain. The server
then explores, and logs what it shows. The visitors' clicks go to the shop's own log, and the next run joins the two.
An A/B test of its winner against the first model then measures the gain that it forecast.
"""

import csv
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

import recause

USERS, ITEMS, VISITS = 800, 16, 4000
STUDY = """
name = "shop"

[log]
path = "clicks.csv"
user = "user"
item = "item"
time = "time"

[served]
path = "served"

[split]
shares = [0.7, 0.15, 0.15]

[evaluation]
exclude = "none"              # people buy the same groceries again
"""

chance = random.Random(0)


def look_at(user: int, items: list[int], when: float, log: Path) -> None:
    """Each visitor prefers a quarter of the items, and pays less attention further down the list."""
    with log.open("a", newline="") as file:
        for position, item in enumerate(items, 1):
            if chance.random() < (0.7 if item % 4 == user % 4 else 0.1) / position**0.5:
                csv.writer(file).writerow([user, item, when])


def command(folder: Path, *words: str) -> list[str]:
    return [sys.executable, "-m", "recause", *words, "--workspace", str(folder / "workspace")]


@contextmanager
def serving(folder: Path, *options: str) -> Iterator[httpx.Client]:
    words = command(folder, "serve", "shop", "--port", "0", "--log", str(folder / "served"), *options)
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://[\d.]+:\d+", server.stdout.readline())[0]
            with httpx.Client(base_url=address, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def visit(client: httpx.Client, log: Path) -> None:
    user = chance.randrange(USERS)
    answer = client.post("/recommend", json={"user_id": str(user), "k": 5}).raise_for_status().json()
    look_at(user, [int(row["item_id"]) for row in answer["items"]], time.time(), log)


def main(folder: Path) -> None:
    folder.mkdir()
    study, log, workspace = folder / "study.toml", folder / "clicks.csv", folder / "workspace"
    study.write_text(STUDY)
    log.write_text("user,item,time\n")
    for seconds_ago in range(2 * VISITS, 0, -1):
        look_at(chance.randrange(USERS), chance.sample(range(ITEMS), 3), time.time() - seconds_ago, log)
    before = recause.run(study, workspace=workspace, methods=["popularity"])
    print("Before:", *before["forecast"]["sentences"], flush=True)

    # So few visitors need far more exploration than a real feed does.
    with serving(folder, "--explore", "0.5") as client:
        for _ in range(VISITS):
            visit(client, log)

    # The new clicks favour whatever was served, and `off_policy` does not.
    by_gain = recause.load_study(study, ["evaluation.objective=off_policy/clicks"])
    after = recause.run(by_gain, workspace=workspace, methods=["popularity", "ease"])
    print(f"After, for {after['champion']['method']}:", *after["forecast"]["sentences"])
    print("The report is", after["report"], flush=True)

    arms = "--challenger", str(after["champion"]["version"]), "--control", str(before["champion"]["version"])
    subprocess.run(command(folder, "experiment", "start", "shop", *arms), check=True)
    with serving(folder) as client:
        for _ in range(VISITS // 2):
            visit(client, log)
    subprocess.run(command(folder, "experiment", "status", str(study)), check=True)
    subprocess.run(command(folder, "experiment", "stop", "shop", "--promote"), check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
