"""Make the archive of what a release stored, which `test_released.py` opens with today's code.

Run it with that release installed, in an empty folder: `python store.py COMMIT.tar.xz PATH/TO/ITS/docs/python.md`.
It calls only the documented API, so it also serves for a later release.
"""

import json
import re
import subprocess
import sys
import tarfile
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w

import recause

USERS, ITEMS = 40, 32
SMALL = {"dim": 8, "epochs": 4}
# For each scoring rule: the result that ends in it, and the methods of a study that this result can win.
RULES = {
    "ItemScores": ("popularity", {"popularity": {}}),
    "ItemToItem": ("ease-rescaled", {"ease-rescaled": {}}),
    "Dot": ("dice", {"dice": SMALL}),
    "VisualEffect": ("causalrec", {"causalrec": SMALL}),
    "ExposureEffect": ("cr", {"cr": SMALL}),
    "FrontDoor": ("hcr", {"hcr": SMALL}),
    "Interests": ("cwmi", {"cwmi": SMALL}),
    "Reranked": ("mmgcn-rr", {"mmgcn": SMALL}),
    "Blend": ("blend", {"popularity": {}, "ease": {}, "mf": SMALL, "blend": {}}),
}
REQUESTS = [
    {"users": ["u4", "stranger", "u17"], "k": 8},
    {"users": ["u5"], "k": 3, "exclude": ["001", "005"], "explain": True},
    {"users": ["u6", "stranger"], "candidates": ["000", "003", "unknown", "010", "022", "031"]},
]


def write_data() -> None:
    rng = np.random.default_rng(0)
    user, item = np.indices((USERS, ITEMS)).reshape(2, -1)
    clicked = rng.random(len(user)) < np.where(user % 4 == item % 4, 0.9, 0.1) * (1 - 0.5 * item / ITEMS)
    rows = pl.DataFrame({"user": [f"u{each}" for each in user], "item": [f"{each:03}" for each in item]})
    rows = rows.filter(clicked).with_columns(
        time=1_700_000_000 + 600 * rng.permutation(clicked.sum()), rating=rng.integers(1, 6, clicked.sum())
    )
    rows.sort("time").head(-30).write_csv("day1.csv")
    rows.sort("time").tail(30).write_csv("next-day.csv")
    numbers = range(ITEMS)
    items = {
        "id": [f"{each:03}" for each in numbers],
        "stock": numbers,
        "tags": [f"shelf {each % 4}|size {each % 3}" for each in numbers],
        "look": [json.dumps((np.eye(4)[each % 4] + rng.normal(0, 0.2, 4)).round(3).tolist()) for each in numbers],
    }
    pl.DataFrame(items).write_csv("items.csv")


def write_study(name: str, methods: dict, seed: int) -> Path:
    study = {
        "name": name,
        "seed": seed,
        "log": {"path": "day*.csv", "user": "user", "item": "item", "time": "time", "like": "rating >= 4"},
        "items": {"path": "items.csv", "id": "id", "available": "stock > 0"},
        "features": {
            "look": {"kind": "vector", "column": "look", "role": "exposure"},
            "tags": {"kind": "tags", "column": "tags", "separator": "|"},
        },
        "methods": methods,
    }
    Path(f"{name}.toml").write_text(tomli_w.dumps(study), encoding="utf-8")
    return Path(f"{name}.toml")


def register(rule: str, winner: str, methods: dict) -> dict:
    """Register a model with this scoring rule, under the first seed at which it wins, and return its lists."""
    has_rivals = list(methods) != [winner]
    for seed in count():
        study = write_study(rule, methods, seed)
        if not has_rivals or recause.run(study, workspace=f"trial/{rule}-{seed}")["champion"]["method"] == winner:
            break
    assert recause.run(study)["champion"]["method"] == winner
    model = recause.load_model(rule)
    assert type(model.scorer).__name__ == rule
    return {"method": winner, "answers": [[request, model.recommend(**request)] for request in REQUESTS]}


def main(archive: str, python_page: str) -> None:
    write_data()
    expected = {}
    for rule, (winner, methods) in RULES.items():
        if rule == "Blend":
            # Only the last study keeps its stage folders, which holds the archive's size down.
            subprocess.run([sys.executable, "-m", "recause", "clean", "--keep", "0"], check=True)
        expected[rule] = register(rule, winner, methods)
    Path("expected.json").write_text(json.dumps(expected), encoding="utf-8")

    docs = Path(python_page).parent
    program, plugin = re.findall(r"^```python\n(.*?)^```", Path(python_page).read_text(), re.DOTALL | re.MULTILINE)[:2]
    Path("program.py").write_text(program, encoding="utf-8")
    Path("my_package.py").write_text(plugin, encoding="utf-8")
    Path("manual").mkdir()
    studies = [path.read_text() for path in sorted(docs.parent.glob("examples/*.toml"))]
    for page in sorted(docs.glob("*.md")):
        studies += re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for number, text in enumerate(studies):
        Path(f"manual/{number}.toml").write_text(text, encoding="utf-8")

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        left_out = {"trial", "__pycache__", "prefect", "cache"} & set(Path(member.name).parts)
        return None if left_out else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz") as file:
        file.add(".", filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
