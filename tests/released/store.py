"""Make the archive of what a release stored, which the tests in this folder open with today's code.

Run it in an empty folder, with the release's checkout on PYTHONPATH: `python store.py COMMIT.tar.xz CHECKOUT/docs`.
With PREFECT_API_URL set, the runs share that server. It calls only the documented API and commands. An archive is
never made again, and the script that made an earlier one is in the commit that added it.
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
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import polars as pl
import tomli_w
from mlflow import MlflowClient

import recause
from tests.flows import processes

USERS, ITEMS = 60, 36
# The users and items from these numbers on arrive on the next day. The last item is never shown.
OLD_USERS, OLD_ITEMS = 56, 33
NEXT_DAY = {"next-day.csv": "day2.csv", "next-items.csv": "items2.csv"}
# An A/B test gives a result from 100 users an arm.
VISITORS = 300

SMALL = {"dim": 8, "epochs": 4}
LOG = {
    "path": "day*.csv",
    "user": "user",
    "item": "item",
    "time": "time",
    "click": "rating > 0",
    "engaged": "rating >= 2",
    "like": "rating >= 3",
}
ITEM_FILE = {"path": "items*.csv", "id": "id", "available": "stock > 0", "keep": ["stock", "tags", "brand"]}
FEATURES = {
    "look": {"kind": "vector", "column": "look", "role": "exposure"},
    "tags": {"kind": "tags", "column": "tags", "separator": "|"},
}
EVALUATION = {"objective": "natural/ndcg@10", "k": [10]}
# These tables fill every optional part of a model's record.
EVERY_COLUMN = {
    "log": LOG
    | {"session": "visit", "value": "price", "context": ["device"], "position": "position", "dislike": "rating = 1"},
    "items": ITEM_FILE | {"published": "published"},
    "users": {"path": "users.csv", "id": "id"},
    "split": {"shares": [0.6, 0.3, 0.1]},
}
LIST_CONTROLS = {
    "max_per": {"brand": 2},
    "diversity": 0.3,
    "pin": ["020"],
    "boost": {"where": "stock > 25", "share": 0.4},
}


@dataclass(frozen=True)
class Rule:
    """A study whose model must hold these stored classes. With `rivals`, that depends on which result wins."""

    classes: str
    methods: dict
    tables: dict = field(default_factory=dict)
    rivals: bool = False


NEW_RULES = {
    "Covisit": Rule("Covisit Counting Following", {"covisit": {}}),
    "Repeat": Rule("Repeat", {"repeat": {"like_weight": 2}}, {"evaluation": EVALUATION | {"exclude": "liked"}}),
    "Together": Rule(
        "Together Repeat",
        {"repeat": {}},
        {"log": LOG | {"session": "visit"}, "evaluation": EVALUATION | {"exclude": "none"}},
    ),
    "SelfAttention": Rule("SelfAttention Dot", {"sasrec": SMALL | {"length": 8}}),
    "SumOfClicks": Rule("SumOfClicks Dot", {"two-tower": SMALL | {"popularity_weight": 0.5}}),
    "Funnel": Rule("Funnel", {"funnel": SMALL}),
    "Trees": Rule(
        "Trees Tallies CohortClicks Exposure",
        {"mf": SMALL, "ranker": {"members": 0, "trees": 12, "leaves": 6, "short_list": 20, "period": "12h"}},
        EVERY_COLUMN,
        rivals=True,
    ),
    "AmongTheirLike": Rule("AmongTheirLike Attribute Together", {"ease": {"ridge": 10}}, EVERY_COLUMN),
    "ListControls": Rule("Likeness ItemToItem", {"ease": {"ridge": 10}}, {"lists": LIST_CONTROLS}),
}
# Earlier archives hold these in an earlier format, which takes another way through loading.
EARLIER_RULES = {
    "Reranked": Rule("Reranked", {"mmgcn": SMALL}, rivals=True),
    "ItemScores": Rule("ItemScores", {"tally": {}}),
    "ClickRate": Rule("ClickRate", {"ctr": {"prior": 3}}),
    "Dot": Rule("Blend OnSignal Dot FoldIn Popularity", {"mf": SMALL | {"signal": "like", "popularity_penalty": 0.4}}),
    "SparseItemToItem": Rule("SparseItemToItem", {"ease-sparse": {"ridge": 10, "neighbours": 16}}),
    "VisualEffect": Rule("VisualEffect", {"causalrec": SMALL}),
    "ExposureEffect": Rule("ExposureEffect", {"cr": SMALL}),
    "FrontDoor": Rule("FrontDoor", {"hcr": SMALL}),
    "Interests": Rule("Interests InterestEncoder", {"cwmi": SMALL | {"features": ["look", "tags"]}}),
}
RULES = NEW_RULES | EARLIER_RULES
STATES = ("Forgotten", "Rollback", "Frozen", "Experiment")

NOW = "2023-11-23T09:00:00Z"
CANDIDATES = ["000", "003", "unknown", "010", "022", "031", "033", "035"]
TIMED_HISTORY = [
    {"item_id": "007", "time": "2023-11-23T08:50:00Z", "session": "s", "engaged": False, "like": False},
    {"item_id": "012", "time": "2023-11-23T08:55:00Z", "session": "s", "engaged": True, "like": True, "value": 4.5},
]
REQUESTS = [
    {"users": ["u4", "stranger", "u17", "u58"], "k": 6},
    {"users": ["u5"], "k": 3, "exclude": ["001", "005"], "explain": True},
    {"users": ["u6", "stranger"], "candidates": CANDIDATES},
    {"users": ["u4"], "k": 5, "history": TIMED_HISTORY, "now": NOW},
    {"k": 5, "history": ["002", "unknown", "033", "009"]},
    {"k": 5, "similar_to": "003"},
    {"users": ["u17"], "k": 4, "where": "stock > 20 AND tags LIKE '%size 1%'"},
]
REQUESTS_OF_NEW_RULES = [
    {"users": ["u4"], "k": 3, "history": ["034", "007"], "explain": True},
    {"k": 3, "history": TIMED_HISTORY, "candidates": CANDIDATES, "explain": True},
    {"users": ["u5"], "k": 5, "similar_to": "035"},
    {"users": ["u5"], "k": 4, "repeats": "only"},
    {"users": ["u5"], "k": 4, "repeats": "exclude"},
    {"users": ["u5"], "k": 4, "repeats": "include", "now": "2023-12-01T00:00:00Z"},
    {"users": ["u6"], "k": 6, "max_per": {"brand": 1}, "pin": ["031"]},
    {"users": ["u6"], "k": 6, "diversity": 0.5, "boost": {"where": "stock < 8", "share": 0.5}},
    {"users": ["u6"], "k": 6, "max_per": {}, "pin": [], "diversity": 0, "boost": {}},
]
REQUESTS_WITH_ATTRIBUTES = [
    {"users": ["newcomer"], "k": 5},
    {"k": 5, "context": {"country": "country 1"}},
    {"users": ["u5"], "k": 5, "context": {"device": "device 0"}},
]
HTTP_REQUESTS = [
    {},
    {"user_id": "u4", "k": 5, "history": TIMED_HISTORY, "now": NOW},
    {"user_id": "newcomer", "k": 5},
    {"k": 5, "context": {"country": "country 2"}},
    {"k": 5, "history": ["002", "033"]},
    {"user_id": "u5", "k": 3, "repeats": "only", "explain": True},
    {"user_id": "u6", "k": 5} | LIST_CONTROLS,
    {"user_id": "u4", "context": {"colour": "red"}},
    {"user_id": "u4", "repeats": "twice"},
    {"user_id": "u4", "diversity": 2},
]
# The second asks for every item, so that its list shows the stock.
STATE_REQUESTS = [
    {"users": ["u4", "stranger", "u58"], "k": 6},
    {"users": ["u5"], "k": ITEMS, "repeats": "include"},
]


def click_chance(user, item):
    """A user has a favourite shelf, which an item's look shows, and a favourite size, which its tags give."""
    return 0.04 + 0.5 * (user % 4 == item % 4) + 0.45 * (user % 3 == item % 3)


def write_log() -> None:
    """Write the first days to `day1.csv`, and the day after them to `next-day.csv`."""
    rng = np.random.default_rng(0)
    user, item = np.indices((USERS, ITEMS - 1)).reshape(2, -1)
    clicked = rng.random(len(user)) < click_chance(user, item) * (1 - 0.3 * item / ITEMS)
    shown = clicked | (rng.random(len(user)) < 0.15)
    repeats = rng.choice(np.flatnonzero(clicked), 120)
    pairs = np.concatenate([np.flatnonzero(shown), repeats])
    user, item, clicked = user[pairs], item[pairs], clicked[pairs]
    rows = pl.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "item": [f"{number:03}" for number in item],
            "rating": np.where(clicked, rng.integers(1, 6, len(pairs)), 0),
            "price": 1.5 + item % 7,
            "device": [f"device {number % 3}" for number in user],
            "position": rng.integers(1, 4, len(pairs)),
            "later": (user >= OLD_USERS) | (item >= OLD_ITEMS) | (rng.random(len(pairs)) < 0.08),
            "order": rng.permutation(len(pairs)),
        }
    )
    rows = rows.sort("later", "order")
    rows = rows.with_columns(time=datetime(2023, 11, 14) + timedelta(minutes=10) * pl.int_range(pl.len()))
    rows = rows.with_columns(visit=pl.format("{}-{}", "user", pl.col("time").dt.day()))
    rows.filter(~pl.col("later")).drop("later", "order").write_csv("day1.csv")
    rows.filter("later").drop("later", "order").write_csv("next-day.csv")


def write_items() -> None:
    rng = np.random.default_rng(1)
    items = []
    for number in range(ITEMS):
        look = np.eye(4)[number % 4] + rng.normal(0, 0.2, 4)
        items.append(
            {
                "id": f"{number:03}",
                "title": f"Item {number}",
                "stock": number,
                "brand": f"brand {number % 6}",
                "tags": f"size {number % 3}|maker {number % 7}|batch {number // 7}",
                "look": json.dumps(look.round(3).tolist()),
                "published": datetime(2023, 11, 1) + timedelta(hours=8 * number),
            }
        )
    pl.DataFrame(items[:OLD_ITEMS]).write_csv("items.csv")
    pl.DataFrame(items[OLD_ITEMS:]).write_csv("next-items.csv")


def write_users() -> None:
    """A user's country gives their favourite shelf. The `newcomer` is in no log."""
    users = [{"id": f"u{number}", "country": f"country {number % 4}", "age": 20 + number} for number in range(USERS)]
    users.append({"id": "newcomer", "country": "country 3", "age": 30})
    pl.DataFrame(users).write_csv("users.csv")


def start_next_day(folder: str = ".") -> None:
    """Put the next day's files where the studies of this folder find them."""
    for waiting, name in NEXT_DAY.items():
        if Path(waiting).exists():
            shutil.copy(waiting, Path(folder, name))


def sell_out(folder: str, item: str) -> None:
    path = Path(folder, "items.csv")
    items = pl.read_csv(path, schema_overrides={"id": pl.String})
    items.with_columns(stock=pl.when(id=item).then(0).otherwise("stock")).write_csv(path)


def write_study(name: str, methods: dict, tables: dict, seed: int = 0) -> Path:
    study = {
        "name": name,
        "seed": seed,
        "log": LOG,
        "items": ITEM_FILE,
        "features": FEATURES,
        "evaluation": EVALUATION,
        "methods": methods,
    }
    path = Path(f"{name}.toml")
    path.write_text(tomli_w.dumps(study | tables), encoding="utf-8")
    return path


def write_study_with_own_files(name: str, methods: dict, tables: dict) -> Path:
    """Write a study that reads the folder of its name, so that its files can change without touching the others'."""
    Path(name).mkdir()
    shutil.copy("day1.csv", name)
    shutil.copy("items.csv", name)
    files = {"log": LOG | {"path": f"{name}/day*.csv"}, "items": ITEM_FILE | {"path": f"{name}/items*.csv"}}
    return write_study(name, methods, files | tables)


def plug_ins() -> list:
    return runpy.run_path("plug_ins.py")["PLUG_INS"]


def command(*arguments: str) -> dict:
    """Run a `recause` command in the working folder, and return its JSON."""
    return processes.recause(Path.cwd(), *arguments)


@contextmanager
def serving(name: str, *options: str) -> Iterator[httpx.Client]:
    port = processes.free_port()
    with (
        processes.running(Path.cwd(), "recause", "serve", name, "--port", port, *options) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        processes.until(lambda: processes.answers(f"{client.base_url}/health"), server)
        yield client


def aliases_of(name: str) -> dict[str, int]:
    store = f"sqlite:///{Path.cwd()}/workspace/mlflow.db"
    aliases = MlflowClient(store, store).get_registered_model(name).aliases
    return {alias: int(version) for alias, version in aliases.items()}


def with_marks(request: dict) -> dict:
    """Return the request with each bare id of its history stated as an engaged and liked click."""
    if "history" not in request:
        return request
    history = []
    for entry in request["history"]:
        if isinstance(entry, str):
            history.append({"item_id": entry, "engaged": True, "like": True})
        else:
            history.append(entry)
    return request | {"history": history}


def requests_for(rule: str) -> list[dict]:
    """A ranker is always told the time, and under `exclude = "liked"` a history always states its likes."""
    requests = list(REQUESTS)
    if rule in NEW_RULES:
        requests += REQUESTS_OF_NEW_RULES
    if "users" in RULES[rule].tables:
        requests += REQUESTS_WITH_ATTRIBUTES
    if rule == "Trees":
        return [{"now": NOW} | request for request in requests]
    if rule == "Repeat":
        return [with_marks(request) for request in requests]
    return requests


def answers_of(name: str, requests: list[dict]) -> list:
    model = recause.load_model(name)
    return [[request, model.recommend(**request)] for request in requests]


def missing_classes(rule: str, workspace: str) -> list[str]:
    """Return the rule's classes that the model which was registered last does not hold."""
    models = Path(workspace, "mlartifacts").rglob("recommender.json")
    newest = max(models, key=lambda path: path.stat().st_mtime)
    stored = re.findall(r'"kind": "(\w+)"', newest.read_text(encoding="utf-8"))
    return [name for name in RULES[rule].classes.split() if name not in stored]


def winning_seed(rule: str) -> int:
    """Return the first seed at which this scoring rule beats its rivals."""
    for seed in range(20):
        study = write_study(rule, RULES[rule].methods, RULES[rule].tables, seed)
        recause.run(recause.load_study(study, [f"name={rule}-{seed}"]), workspace="trial")
        if not missing_classes(rule, "trial"):
            return seed
    raise RuntimeError(f"{rule} wins at none of the seeds.")


def register(rule: str) -> dict:
    """Register a model with this scoring rule, and return its method and its lists."""
    seed = winning_seed(rule) if RULES[rule].rivals else 0
    study = write_study(rule, RULES[rule].methods, RULES[rule].tables, seed)
    summary = recause.run(study, methods=plug_ins()[:1] if rule == "ItemScores" else None)
    assert missing_classes(rule, "workspace") == [], rule
    return {"method": summary["champion"]["method"], "answers": answers_of(rule, requests_for(rule))}


def refresh(name: str) -> None:
    champion = recause.refresh(f"{name}.toml")["champion"]
    assert champion["promoted"], champion


def http_answers(name: str) -> list:
    answers = []
    with serving(name) as client:
        for request in HTTP_REQUESTS:
            reply = client.post("/recommend", json=request)
            answers.append([request, reply.status_code, reply.json()])
    return answers


def wait_for_served_log(folder: str, rows: int) -> None:
    def rows_written() -> int:
        return sum(len(pl.read_parquet(path)) for path in Path(folder).glob("[!.]*.parquet"))

    processes.until(lambda: rows_written() >= rows)


def log_row(user: str, item: str, rating: int) -> dict:
    """Return a row of the team's log that is dated now."""
    return {"user": user, "item": item, "rating": rating, "time": datetime.now(UTC).replace(tzinfo=None)}


def write_served_log() -> None:
    """Visitors get explored lists from the real server, which writes `served/`. Their clicks go to `visits.csv`."""
    rng = np.random.default_rng(0)
    options = [
        {},
        {"history": ["002"]},
        {"history": TIMED_HISTORY, "now": NOW},
        {"where": "stock > 5", "exclude": ["003"]},
        {"candidates": CANDIDATES},
        {"repeats": "include"},
        {"max_per": {"brand": 2}},
    ]
    visits = []
    shown = 0
    with serving("Covisit", "--explore", "0.3", "--log", "served") as client:
        for turn, user in np.ndindex(5, USERS):
            request = {"user_id": f"u{user}", "k": 4} | options[(turn + user) % len(options)]
            for row in client.post("/recommend", json=request).raise_for_status().json()["items"]:
                shown += 1
                item = row["item_id"]
                if item != "unknown" and rng.random() < 0.6 * click_chance(user, int(item)):
                    visits.append(log_row(f"u{user}", item, int(rng.integers(1, 6))))
        wait_for_served_log("served", shown)
    pl.DataFrame(visits).write_csv("visits.csv")


def run_on_served_log() -> dict:
    """Run a study that reads the served log, and return what it read and measured, and the lists of its champion."""
    tables = {"log": LOG | {"path": ["day*.csv", "visits.csv"]}, "served": {"path": "served"}}
    summary = recause.run(write_study("Served", {"ease": {"ridge": 10}}, tables))
    outcome = {key: summary[key] for key in ("data", "validation", "results")}
    return outcome | {"method": summary["champion"]["method"], "answers": answers_of("Served", REQUESTS)}


def make_forgotten() -> None:
    """Version 1 is trained and version 2 refreshed. Then u4 is forgotten, though the log still has their rows."""
    recause.run(write_study_with_own_files("Forgotten", {"mf": SMALL}, {}))
    start_next_day("Forgotten")
    refresh("Forgotten")
    command("forget", "Forgotten", "--user", "u4")


def make_rollback() -> None:
    """The champion is pinned to version 1, and has the clicks of version 3 and the stock of version 4.

    Version 2 is a better recipe, which the rollback bars. Version 3 is its refresh, in which item 010 has sold out.
    Version 4 is a refresh that was held, since its log was cut short, and in which item 011 has sold out too.
    """
    study = write_study_with_own_files("Rollback", {"popularity": {}, "ease": {"ridge": 10}}, {})
    recause.run(study, methods=["popularity"])
    assert recause.run(study)["champion"]["method"] == "ease"
    start_next_day("Rollback")
    sell_out("Rollback", "010")
    refresh("Rollback")
    pl.read_csv("day1.csv", infer_schema=False).tail(200).write_csv("Rollback/day1.csv")
    sell_out("Rollback", "011")
    assert not recause.refresh(study)["champion"]["promoted"]
    shutil.copy("day1.csv", "Rollback")
    command("promote", "Rollback", "--version", "1")


def make_frozen() -> None:
    """The champion is frozen at version 2, a sound refresh. That bars version 3, in which 010 was wrongly sold out."""
    recause.run(write_study_with_own_files("Frozen", {"ease": {"ridge": 10}}, {}))
    start_next_day("Frozen")
    refresh("Frozen")
    sell_out("Frozen", "010")
    refresh("Frozen")
    command("promote", "Frozen", "--version", "2", "--freeze")


def let_challenger_win(log: str) -> None:
    """Serve each visitor of the running test one list, and write a log in which the challenger's are liked more."""
    rng = np.random.default_rng(0)
    ratings = {"control": [0, 1, 2, 2, 4], "challenger": [0, 1, 3, 4, 5]}
    rows = []
    logged_before = sum(len(pl.read_parquet(path)) for path in Path("Experiment/served").glob("*.parquet"))
    with serving("Experiment", "--log", "Experiment/served") as client:
        for number in range(VISITORS):
            reply = client.post("/recommend", json={"user_id": f"u{number}", "k": 2}).raise_for_status().json()
            for row in reply["items"]:
                rows.append(log_row(f"u{number}", row["item_id"], int(rng.choice(ratings[reply["arm"]]))))
        wait_for_served_log("Experiment/served", logged_before + len(rows))
    pl.DataFrame(rows).write_csv(log)
    status = command("experiment", "status", "Experiment.toml")
    assert status["outcome"] == "won", status


def make_experiment() -> None:
    """`popularity` has won a test against `ease`, and is the champion. `ease` is now tested against the baseline.

    That is `content`. The running test has been read, when its challenger had won, and its arms have been refreshed.
    """
    methods = {"popularity": {}, "ease": {"ridge": 10}, "content": {"features": ["look", "tags"]}}
    study = write_study_with_own_files("Experiment", methods, {})
    recause.run(study, methods=["popularity"])
    assert recause.run(study, methods=["ease"])["champion"]["method"] == "ease"

    tables = {
        "served": {"path": "Experiment/served"},
        # The visitors' rows are dated now, and must not push the earlier users out of validation and test.
        "split": {"cuts": ["2023-11-18T00:00:00", "2023-11-19T00:00:00"]},
        # The test must not grow too old while the archive is kept.
        "promotion": {"max_days": 36_500},
    }
    study.write_text(study.read_text(encoding="utf-8") + "\n" + tomli_w.dumps(tables), encoding="utf-8")
    Path("Experiment/served").mkdir()
    command("experiment", "start", "Experiment", "--challenger", "1")
    let_challenger_win("Experiment/day3.csv")
    command("experiment", "stop", "Experiment", "--promote")
    # The baseline comes from the last run.
    champion = recause.run(study, methods=["content"])["champion"]
    assert (champion["method"], champion["promoted"]) == ("popularity", True), champion
    command("experiment", "start", "Experiment", "--challenger", "2", "--control", "baseline", "--share", "0.45")
    let_challenger_win("Experiment/day4.csv")
    start_next_day("Experiment")
    refresh("Experiment")


def state_of(name: str) -> dict:
    """Return what the aliases, `load_model` and a server say of a study."""
    state = {"aliases": aliases_of(name), "answers": answers_of(name, STATE_REQUESTS), "http": []}
    with TemporaryDirectory() as log, serving(name, "--log", log) as client:
        state["health"] = client.get("/health").json()
        for number in range(8):
            request = {"user_id": f"u{number}", "k": 4}
            reply = client.post("/recommend", json=request)
            state["http"].append([request, reply.status_code, reply.json()])
    return state


def code_blocks(language: str, page: Path) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def copy_manual(docs: Path) -> None:
    """Copy the programs of the Python page, and every study file of the manual and the examples."""
    programs = code_blocks("python", docs / "python.md")
    for name, text in zip(("program.py", "program_with_frame.py", "my_package.py"), programs, strict=True):
        Path(name).write_text(text, encoding="utf-8")
    studies = [path.read_text(encoding="utf-8") for path in sorted(docs.parent.glob("examples/*.toml"))]
    for page in sorted(docs.glob("*.md")):
        studies += code_blocks("toml", page)
    Path("manual").mkdir()
    for number, text in enumerate(studies):
        Path(f"manual/{number}.toml").write_text(text, encoding="utf-8")


def pack(archive: str) -> None:
    def anonymise(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = Path(member.name)
        if {"trial", "__pycache__", "prefect", "cache"} & set(path.parts):
            return None
        if str(path) in NEXT_DAY.values() or path.match("recause-*.log"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz", preset=9) as file:
        file.add(".", filter=anonymise)


def write_json(name: str, value: object) -> None:
    """Six decimals are more than the tests compare, and halve the file."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 6))
    Path(name).write_text(json.dumps(rounded), encoding="utf-8")


def store_registry_states() -> None:
    make_experiment()
    make_rollback()
    make_frozen()
    make_forgotten()
    states = {name: state_of(name) for name in STATES}
    states["Experiment"]["status"] = command("experiment", "status", "Experiment.toml")
    write_json("states.json", states)


def store_rules() -> None:
    expected = {rule: register(rule) for rule in RULES}
    start_next_day()
    for rule in RULES:
        refresh(rule)
        expected[rule]["refreshed"] = answers_of(rule, requests_for(rule))
    write_json("expected.json", expected)
    write_json("http.json", http_answers("AmongTheirLike"))


def main(archive: str, docs: str) -> None:
    write_log()
    write_items()
    write_users()
    copy_manual(Path(docs))
    shutil.copy(Path(__file__).with_name("plug_ins.py"), ".")
    store_registry_states()
    store_rules()
    # Only the last run keeps its stage folders, which holds the archive's size down.
    subprocess.run([sys.executable, "-m", "recause", "clean", "--keep", "0"], check=True)
    write_served_log()
    write_json("Served.json", run_on_served_log())
    pack(archive)


if __name__ == "__main__":
    main(*sys.argv[1:])
