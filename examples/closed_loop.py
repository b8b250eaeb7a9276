"""Serve, explore, log and run again, with simulated visitors. Usage: python closed_loop.py NEW_FOLDER

The shop starts with a log of clicks and nothing else, so its first run cannot say what a model would gain. The server
then explores, and logs what it shows. The visitors' clicks go to the shop's own log, and the next run joins the two.
"""

import csv
import random
import re
import subprocess
import sys
import time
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


def main(folder: Path) -> None:
    folder.mkdir()
    study, log, workspace = folder / "study.toml", folder / "clicks.csv", folder / "workspace"
    study.write_text(STUDY)
    log.write_text("user,item,time\n")
    for seconds_ago in range(2 * VISITS, 0, -1):
        look_at(chance.randrange(USERS), chance.sample(range(ITEMS), 3), time.time() - seconds_ago, log)
    before = recause.run(study, workspace=workspace, methods=["popularity"])
    print("Before:", *before["forecast"]["sentences"])

    # So few visitors need far more exploration than a real feed does.
    options = ["--workspace", workspace, "--port", "0", "--explore", "0.5", "--log", folder / "served"]
    command = [sys.executable, "-m", "recause", "serve", "shop", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://[\d.]+:\d+", server.stdout.readline())[0]
            with httpx.Client(base_url=address, trust_env=False) as client:
                for _ in range(VISITS):
                    user = chance.randrange(USERS)
                    answer = client.post("/recommend", json={"user_id": str(user), "k": 5}).raise_for_status().json()
                    look_at(user, [int(row["item_id"]) for row in answer["items"]], time.time(), log)
        finally:
            server.terminate()

    # The new clicks favour whatever was served, and `off_policy` does not.
    by_gain = recause.load_study(study, ["evaluation.objective=off_policy/clicks"])
    after = recause.run(by_gain, workspace=workspace, methods=["popularity", "ease"])
    print(f"After, for {after['champion']['method']}:", *after["forecast"]["sentences"])
    print("The report is", after["report"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
