"""The demo's champion against `baseline`, through the real server, beside the simulator's true changes."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import recause
from benchmarks.measuring import print_table
from pipeline.config.wording import per_cent
from pipeline.simulator.files import DEMO, write_world
from pipeline.simulator.world import Population
from tests.flows import processes
from tests.flows.shops import serving

VISITS, K = 3, 10


def through_the_server(folder: Path, methods: Sequence[str] | None = None) -> tuple[dict, dict[str, float]]:
    """What `experiment status` says after each user's visits, and the true change in each measure."""
    study, population, rng = write_world(DEMO, folder), Population.draw(DEMO), np.random.default_rng(0)
    champion = recause.run(study, workspace=folder / "workspace", methods=methods)["champion"]["version"]
    arms = "--challenger", str(champion), "--control", "baseline"
    design, users, shown = processes.recause(folder, "experiment", "start", "demo", *arms), np.arange(DEMO.users), []
    with serving(folder, "--log", "served", name="demo") as (server, client):
        for user in np.tile(users, VISITS):
            rows = client.post("/recommend", json={"user_id": f"u{user}", "k": K}).raise_for_status().json()["items"]
            shown += [(user, int(row["item_id"][1:]), len(shown) + 10**6, time.time()) for row in rows]
        server.terminate()
        server.wait()
    rows = pl.DataFrame(shown, ["user_id", "item_id", "slate", "time"], orient="row")
    user, item = rows["user_id"].to_numpy(), rows["item_id"].to_numpy()
    click = rng.random(len(rows)) < population.click(user, item, 1.0)
    engaged = click & (rng.random(len(rows)) < population.engaged(user, item, 1.0))
    like = click & (rng.random(len(rows)) < population.like(engaged, population.campaign[item]))
    ids = pl.format("u{}", "user_id").alias("user_id"), pl.format("i{}", "item_id").alias("item_id")
    rows.with_columns(*ids, click=1 * click, engaged=1 * engaged, like=1 * like).write_csv(folder / "log2.csv")
    keys = "--set", "served.path=served", "--set", "log.path=log*.csv"
    result = processes.recause(folder, "experiment", "status", study.name, *keys)

    def expected(arm: str) -> np.ndarray:
        model = recause.load_model("demo", workspace=folder / "workspace", version=design[arm]["version"])
        listed = pl.DataFrame(model.recommend([f"u{user}" for user in users], K))
        user, item = (listed[key].str.slice(1).cast(int).to_numpy() for key in ("user_id", "item_id"))
        click, engaged = population.click(user, item, 1.0), population.engaged(user, item, 1.0)
        if_engaged, if_not = (population.like(each, population.campaign[item]) for each in (True, False))
        return np.array([click.sum(), (click * (engaged * if_engaged + (1 - engaged) * if_not)).sum()])

    return result, dict(zip(("clicks", "likes"), expected("challenger") / expected("control") - 1, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+")
    with TemporaryDirectory() as folder:
        result, truth = through_the_server(Path(folder), parser.parse_args().methods)
    print(*result["sentences"], sep="\n")
    figures = {key: [truth[key], *map(result["changes"][key].get, ("change", "low", "high"))] for key in truth}
    rows = ([key, *(per_cent(each, "+") for each in values)] for key, values in figures.items())
    print_table(["Per user", "True change", "Estimate", "Low", "High"], rows)


if __name__ == "__main__":
    main()
