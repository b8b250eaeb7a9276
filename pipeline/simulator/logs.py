"""The tables that a world leaves behind."""

import numpy as np
import polars as pl

from pipeline.simulator.world import Population, Rows

_START = 1_700_000_000
_DAY = 86_400


def ids(prefix: str, rows: Rows) -> pl.Series:
    return prefix + pl.Series(rows.ravel()).cast(pl.String)


def feed_log(population: Population) -> pl.DataFrame:
    """Every item shown in every slate, in the order of time."""
    world = population.world
    rng = np.random.default_rng([world.seed, 1])
    slate = np.repeat(np.arange(world.users * world.slates), world.slate_size)
    user, time = slate // world.slates, rng.random(world.users * world.slates)[slate]
    item = rng.choice(world.items, len(slate), p=population.exposure())
    click = rng.random(len(slate)) < population.click(user, item, time)
    engaged = click & (rng.random(len(slate)) < population.engaged(user, item, time))
    like = click & (rng.random(len(slate)) < population.like(engaged, population.campaign[item]))
    flags = {"click": click.astype(np.int8), "engaged": engaged.astype(np.int8), "like": like.astype(np.int8)}
    log = pl.DataFrame(
        {
            "user_id": user,
            "item_id": item,
            "slate": slate,
            "time": _START + (time * world.days * _DAY).astype(int),
            **flags,
        }
    )
    log = log.filter(pl.Series(slate * world.items + item).is_first_distinct()).sort(
        "time", "slate", maintain_order=True
    )
    return log.with_columns(user_id=ids("u", log["user_id"].to_numpy()), item_id=ids("i", log["item_id"].to_numpy()))


def randomised_log(population: Population) -> pl.DataFrame:
    """A panel: each user opens a few items picked at random, outside the feed and its campaigns."""
    world = population.world
    rng = np.random.default_rng([world.seed, 2])
    user = np.repeat(np.arange(world.users), world.randomised_items)
    item = rng.integers(world.items, size=len(user))
    like = rng.random(len(user)) < population.true_like(user, item)
    panel = pl.DataFrame({"user_id": ids("u", user), "item_id": ids("i", item), "like": like.astype(np.int8)})
    return panel.unique(["user_id", "item_id"], keep="first", maintain_order=True)


def truth(population: Population) -> pl.DataFrame:
    user, item = np.indices((population.world.users, population.world.items))
    return pl.DataFrame(
        {"user_id": ids("u", user), "item_id": ids("i", item), "probability": population.true_like(user, item).ravel()}
    )
