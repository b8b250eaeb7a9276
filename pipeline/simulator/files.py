"""A world written out as the files that a user would bring, with a study file for them."""

from pathlib import Path
from typing import Any

import tomli_w

from pipeline.config.study_file import DEFAULT_METHODS
from pipeline.simulator import logs, media
from pipeline.simulator.world import Population, World

STUDY_FILE = "study.toml"
DEMO = World(conformity=1, visual_appeal=1, clickbait=1, confounder=1, drifting_interests=1)


def write_world(world: World, folder: Path, *, real_media: bool = False) -> Path:
    """Returns the study file. With `real_media` the items get text and images, and otherwise ready vectors."""
    population = Population.draw(world)
    folder.mkdir(parents=True, exist_ok=True)
    logs.feed_log(population).write_csv(folder / "log.csv")
    logs.randomised_log(population).write_csv(folder / "randomised.csv")
    logs.truth(population).write_parquet(folder / "truth.parquet")
    features: dict[str, dict[str, Any]] = {
        name: {"kind": "text" if real_media else "vector", "column": name, "role": role}
        for name, role in (("image", "exposure"), ("title", "exposure"), ("body", "content"))
    }
    if real_media:
        media.item_table(population).write_csv(folder / "items.csv")
        media.draw_images(population, folder / "images")
        # The images are 96 pixels wide. Enlarging them to the encoder's usual 224 would only take five times as long.
        features["image"] = {"kind": "image", "files": "images/{id}.png", "role": "exposure", "pixels": 98}
    else:
        media.vector_table(population).write_parquet(folder / "items.parquet")
    flags = {"click": "click = 1", "engaged": "engaged = 1", "like": '"like" = 1'}
    study = {
        "name": "demo",
        "seed": world.seed,
        "log": {"path": "log.csv", "user": "user_id", "item": "item_id", "time": "time", "slate": "slate", **flags},
        "randomised_log": {"path": "randomised.csv"},
        "truth": {"path": "truth.parquet"},
        "items": {"path": "items.csv" if real_media else "items.parquet", "id": "item_id", "category": "section"},
        "features": features,
        # Most histories here are short, and a step costs what the longest may.
        "methods": {name: {"history": 16} if name in ("multi-interest", "cwmi") else {} for name in DEFAULT_METHODS},
    }
    if real_media:
        # This is the demo's study. Unless it chose, its report would ask the reader to try listing repeats.
        study["evaluation"] = {"exclude": "clicked"}
    (folder / STUDY_FILE).write_text(tomli_w.dumps(study), encoding="utf-8")
    return folder / STUDY_FILE
