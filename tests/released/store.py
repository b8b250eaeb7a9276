"""Make the archive of what a release stored, which `test_released.py` opens with today's code.

Run it in an empty folder, with the release's checkout on PYTHONPATH: `python store.py COMMIT.tar.xz CHECKOUT/docs`.
With PREFECT_API_URL set, the runs share that server. It calls only the documented API, so it also serves for a later
release. An archive is never made again, and the script that made an earlier one is in the commit that added it.
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import polars as pl
import tomli_w

import recause
from tests.flows.processes import answers, free_port, running, until

USERS, ITEMS = 60, 36
# The users and items from these numbers on arrive on the next day. The last item is never shown.
OLD_USERS, OLD_ITEMS = 56, 33
SMALL = {"dim": 8, "epochs": 4}
LOG = {"path": "day*.csv", "user": "user", "item": "item"}
LOG |= {"click": "rating > 0", "engaged": "rating >= 2", "like": "rating >= 3"}


class Rule(NamedTuple):
    """A study whose model must hold these stored classes. If it has `rivals`, that depends on which result wins."""

    classes: str
    methods: dict
    tables: dict = {}  # noqa: RUF012
    rivals: bool = False


RULES = {
    "Blend": Rule(
        "Blend OnSignal HistoryDot HistoryDot",
        {
            "looks": {"method": "content", "features": ["look"]},
            "liked-tags": {"method": "content", "features": ["tags"], "signal": "like"},
            "blend": {},
        },
        {"split": {"shares": [0.6, 0.3, 0.1]}},
        rivals=True,
    ),
    "Reranked": Rule("Reranked", {"mmgcn": SMALL}, rivals=True),
    "ItemScores": Rule("ItemScores", {"tally": {}}),
    "Popularity": Rule("Popularity", {"popularity": {}}, {"log": LOG}),
    "ClickRate": Rule("ClickRate", {"ctr": {"prior": 3}}),
    "Trending": Rule("Trending Trending", {"trending": {"half_life": "1d"}}),
    "Dot": Rule("FoldIn Dot", {"dice": SMALL}),
    "ItemToItem": Rule("ItemToItem", {"ease-rescaled": {"ridge": 10, "rescale": 0.25}}),
    "SparseItemToItem": Rule("SparseItemToItem", {"ease-sparse": {"ridge": 10, "neighbours": 16}}, {"log": LOG}),
    "HistoryDot": Rule("HistoryDot", {"content": {"features": ["look", "tags"]}}, {"evaluation": {"exclude": "liked"}}),
    "TwoTower": Rule("HistoryDot", {"two-tower": SMALL | {"popularity_weight": 0.5}}),
    "VisualEffect": Rule("FoldIn VisualEffect", {"causalrec": SMALL}),
    "ExposureEffect": Rule("FoldIn ExposureEffect", {"cr": SMALL}),
    "FrontDoor": Rule("FoldIn FrontDoor", {"hcr": SMALL}),
    "Interests": Rule("Interests InterestEncoder", {"cwmi": SMALL | {"features": ["look", "tags"]}}),
    "OnSignal": Rule("OnSignal ItemToItem", {"ease": {"ridge": 10, "signal": "like"}}),
    "Penalised": Rule(
        "Blend OnSignal Dot Popularity", {"mf": SMALL | {"signal": "engaged", "popularity_penalty": 0.4}}
    ),
    "NothingExcluded": Rule("ItemToItem", {"ease": {"ridge": 10}}, {"evaluation": {"exclude": "none"}}),
}
CANDIDATES = ["000", "003", "unknown", "010", "022", "031", "033", "035"]
# 67537e2 drops a repeated click from a history, which is no answer to keep. So u4 never clicks the items of theirs.
NEW_TO_U4 = [7, 12, 34]
REQUESTS = [
    {"users": ["u4", "stranger", "u17", "u58"], "k": 6},
    {"users": ["u4"], "k": 5, "exclude": ["007"]},
    {"users": ["u5"], "k": 3, "exclude": ["001", "005"], "explain": True},
    {"users": ["u6", "stranger"], "candidates": CANDIDATES},
    {"users": ["u4"], "k": 5, "history": ["007", "012"]},
    {"users": ["u4"], "k": 3, "history": ["034", "007"], "explain": True},
    {"users": ["u4"], "history": ["012"], "candidates": CANDIDATES},
    {"k": 5, "history": ["002", "unknown", "033", "009"]},
    {"users": ["stranger"], "k": 3, "history": ["009", "002"], "candidates": CANDIDATES, "explain": True},
    {"k": 5, "similar_to": "003"},
    {"users": ["u5"], "k": 5, "similar_to": "033"},
    {"users": ["u17", "stranger"], "k": 4, "where": "stock > 20 AND tags LIKE '%size 1%'"},
]
HTTP_REQUESTS = [
    {"user_id": "u4", "history": ["007"], "k": 5},
    {},
    {"user_id": "u58"},
    {"history": ["002", "033"]},
    {"similar_to": "003"},
    {"user_id": "u6", "candidates": CANDIDATES},
    {"user_id": "u5", "exclude": ["001", "005"]},
    {"user_id": "u17", "where": "stock > 20"},
    {"user_id": "u5", "k": 2, "explain": True},
    {"user_id": None, "history": None, "similar_to": None, "candidates": None, "exclude": None, "where": None},
    {"user_id": 4},
    {"user_id": "u4", "k": 0},
    {"user_id": "u4", "where": "colour = 'red'"},
    {"user": "u4"},
]
NEXT_DAY = {"next-day.csv": "day2.csv", "next-items.csv": "items2.csv"}


def click_chance(user, item):
    """A user has a favourite shelf, which an item's look shows, and a favourite size, which its tags give."""
    return 0.04 + 0.5 * (user % 4 == item % 4) + 0.45 * (user % 3 == item % 3)


def write_data() -> None:
    rng = np.random.default_rng(0)
    user, item = np.indices((USERS, ITEMS - 1)).reshape(2, -1)
    clicked = rng.random(len(user)) < click_chance(user, item) * (1 - 0.3 * item / ITEMS)
    shown = (clicked | (rng.random(len(user)) < 0.15)) & ~((user == 4) & np.isin(item, NEW_TO_U4))
    pairs = np.concatenate([np.flatnonzero(shown), rng.choice(np.flatnonzero(shown & clicked), 120)])
    user, item, clicked = user[pairs], item[pairs], clicked[pairs]
    rows = pl.DataFrame(
        {
            "user": [f"u{each}" for each in user],
            "item": [f"{each:03}" for each in item],
            "rating": rng.integers(1, 6, len(pairs)) * clicked,
            "later": (user >= OLD_USERS) | (item >= OLD_ITEMS) | (rng.random(len(pairs)) < 0.08),
            "order": rng.permutation(len(pairs)),
        }
    ).sort("later", "order")
    rows = rows.with_columns(time=datetime(2023, 11, 14) + timedelta(minutes=10) * pl.int_range(pl.len()))
    rows.filter(~pl.col("later")).drop("later", "order").write_csv("day1.csv")
    rows.filter("later").drop("later", "order").write_csv("next-day.csv")
    numbers = range(ITEMS)
    items = {
        "id": [f"{each:03}" for each in numbers],
        "title": [f"Item {each}" for each in numbers],
        "stock": numbers,
        "tags": [f"size {each % 3}|maker {each % 7}|batch {each // 7}" for each in numbers],
        "look": [json.dumps((np.eye(4)[each % 4] + rng.normal(0, 0.2, 4)).round(3).tolist()) for each in numbers],
    }
    pl.DataFrame(items)[:OLD_ITEMS].write_csv("items.csv")
    pl.DataFrame(items)[OLD_ITEMS:].write_csv("next-items.csv")


def start_next_day() -> None:
    """Put the next day's files where the studies find them."""
    for waiting, name in NEXT_DAY.items():
        if Path(waiting).exists():
            shutil.copy(waiting, name)


def write_study(name: str, methods: dict, tables: dict, seed: int = 0) -> Path:
    study = {
        "name": name,
        "seed": seed,
        "log": LOG | {"time": "time"},
        "items": {"path": "items*.csv", "id": "id", "available": "stock > 0", "keep": ["stock", "tags"]},
        "features": {
            "look": {"kind": "vector", "column": "look", "role": "exposure"},
            "tags": {"kind": "tags", "column": "tags", "separator": "|"},
        },
        "methods": methods,
    } | tables
    study["evaluation"] = {"objective": "natural/ndcg@10", "k": [10]} | study.get("evaluation", {})
    Path(f"{name}.toml").write_text(tomli_w.dumps(study), encoding="utf-8")
    return Path(f"{name}.toml")


def plug_ins() -> list:
    return runpy.run_path("plug_ins.py")["PLUG_INS"]


def holds(rule: str, workspace: str) -> bool:
    """Whether the model that was registered last has the rule's classes, each as often as the rule names it."""
    stored = max(Path(workspace, "mlartifacts").rglob("recommender.json"), key=lambda path: path.stat().st_mtime)
    found, wanted = re.findall(r'"kind": "(\w+)"', stored.read_text(encoding="utf-8")), RULES[rule].classes.split()
    return all(found.count(name) >= wanted.count(name) for name in wanted)


def answers_of(name: str) -> list:
    """Under `exclude = "none"`, 67537e2 wrongly leaves a history's items out, so those answers are not kept."""
    model = recause.load_model(name)
    requests = [each for each in REQUESTS if name != "NothingExcluded" or "history" not in each]
    return [[request, model.recommend(**request)] for request in requests]


def register(rule: str) -> dict:
    """Register a model with this scoring rule, under the first seed at which it wins, and return its lists."""
    _, methods, tables, rivals = RULES[rule]
    for seed in count():
        study = write_study(rule, methods, tables, seed)
        if not rivals:
            break
        recause.run(recause.load_study(study, [f"name={rule}-{seed}"]), workspace="trial")
        if holds(rule, "trial"):
            break
    summary = recause.run(study, methods=plug_ins()[:1] if rule == "ItemScores" else None)
    assert holds(rule, "workspace"), rule
    return {"method": summary["champion"]["method"], "answers": answers_of(rule)}


def refresh(rule: str) -> list:
    champion = recause.refresh(f"{rule}.toml")["champion"]
    assert (champion["version"], champion["promoted"]) == (2, True), champion
    return answers_of(rule)


def outcome_of(summary: dict) -> dict:
    """What a run read and measured, and the lists of its champion."""
    kept = {key: summary[key] for key in ("data", "validation", "results")}
    return kept | {"method": summary["champion"]["method"], "answers": answers_of(summary["name"])}


@contextmanager
def serving(*options: str) -> Iterator[httpx.Client]:
    port = free_port()
    with (
        running(Path.cwd(), "recause", "serve", "Blend", "--port", port, *options) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        until(lambda: answers(f"{client.base_url}/health"), server)
        yield client


def http_answers() -> list:
    with serving() as client:
        replies = [client.post("/recommend", json=request) for request in HTTP_REQUESTS]
    return [[request, reply.status_code, reply.json()] for request, reply in zip(HTTP_REQUESTS, replies, strict=True)]


def write_served_log() -> None:
    """Visitors get explored lists from the real server, which writes `served/`. Their clicks go to `visits.csv`."""
    rng, visits, shown = np.random.default_rng(0), [], 0
    log = pl.read_csv("day*.csv", schema_overrides={"item": pl.String})
    with serving("--explore", "0.3", "--log", "served") as client:
        for turn, user in np.ndindex(5, USERS):
            past = set(log.filter(user=f"u{user}")["item"])
            # A visitor never clicks this item, so a history that names it repeats no click.
            fresh = next(item for step in range(ITEMS) if (item := f"{(user + step) % OLD_ITEMS:03}") not in past)
            options = [
                {},
                {"history": [fresh]},
                {"where": "stock > 5"},
                {"candidates": CANDIDATES},
                {"exclude": ["003"]},
            ]
            request = {"user_id": f"u{user}", "k": 4} | options[(turn + user) % len(options)]
            for row in client.post("/recommend", json=request).raise_for_status().json()["items"]:
                shown, item = shown + 1, row["item_id"]
                if item not in (fresh, "unknown") and rng.random() < 0.6 * click_chance(user, int(item)):
                    visits.append((f"u{user}", item, int(rng.integers(1, 6)), datetime.now(UTC).replace(tzinfo=None)))
        for request in ({"history": ["002"]}, {"similar_to": "003"}):
            shown += len(client.post("/recommend", json=request).raise_for_status().json()["items"])
        until(lambda: sum(len(pl.read_parquet(path)) for path in Path("served").glob("[!.]*.parquet")) >= shown)
    visits = [visit for visit in visits if visit[0] != "u4" or int(visit[1]) not in NEW_TO_U4]
    pl.DataFrame(visits, schema=log.columns, orient="row").write_csv("visits.csv")


def copy_manual(docs: Path) -> None:
    def blocks(language: str, page: Path) -> list[str]:
        return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)

    programs = blocks("python", docs / "python.md")
    for name, text in zip(("program.py", "program_with_frame.py", "my_package.py"), programs, strict=True):
        Path(name).write_text(text, encoding="utf-8")
    studies = [path.read_text(encoding="utf-8") for path in sorted(docs.parent.glob("examples/*.toml"))]
    studies += [text for page in sorted(docs.glob("*.md")) for text in blocks("toml", page)]
    Path("manual").mkdir()
    for number, text in enumerate(studies):
        Path(f"manual/{number}.toml").write_text(text, encoding="utf-8")


def pack(archive: str) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        left_out = {"trial", "__pycache__", "prefect", "cache", *NEXT_DAY.values()} & set(Path(member.name).parts)
        is_output = Path(member.name).match("recause-*.log")
        return None if left_out or is_output else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz", preset=9) as file:
        file.add(".", filter=anonymous)


def write_json(name: str, value: object) -> None:
    """Six decimals are more than the tests compare, and halve the file."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 6))
    Path(name).write_text(json.dumps(rounded), encoding="utf-8")


def main(archive: str, docs: str) -> None:
    write_data()
    copy_manual(Path(docs))
    shutil.copy(Path(__file__).with_name("plug_ins.py"), ".")
    expected = {rule: register(rule) for rule in RULES}
    start_next_day()
    for rule in reversed(RULES):
        if rule == "Blend":
            # Only the last refresh and the runs after it keep their stage folders, which holds the archive's size down.
            subprocess.run([sys.executable, "-m", "recause", "clean", "--keep", "0"], check=True)
        expected[rule]["refreshed"] = refresh(rule)
    write_json("expected.json", expected)
    write_json("http.json", http_answers())
    write_served_log()
    tables = {"log": LOG | {"path": ["day*.csv", "visits.csv"], "time": "time"}, "served": {"path": "served"}}
    write_json("Served.json", outcome_of(recause.run(write_study("Served", {"ease": {"ridge": 10}}, tables))))
    write_json("PlugIns.json", outcome_of(recause.run(write_study("PlugIns", {"ease": {}}, {}), methods=plug_ins())))
    pack(archive)


if __name__ == "__main__":
    main(*sys.argv[1:])
