"""What a world's items show: a title, a body and an image; or the vectors that a good encoder would find in them.

A title gives the topic and any bait. A body gives the topic, a hint of the quality and a trace of any campaign.
An image gives the style and the polish.
"""

import colorsys
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFilter

from pipeline.simulator.logs import ids
from pipeline.simulator.world import STYLES, TOPICS, Population

_SUBJECTS = {
    "football": ("the cup final", "a young striker", "the league table", "a football transfer"),
    "cooking": ("sourdough bread", "a vegetable curry", "homemade pasta", "baking a cake"),
    "space": ("the Mars rover", "a distant galaxy", "the space telescope", "a rocket launch"),
    "money": ("interest rates", "the stock market", "saving for a pension", "bank loans"),
    "music": ("a jazz album", "the symphony orchestra", "a guitar solo", "the summer concert"),
    "gardening": ("pruning roses", "garden compost", "planting tulip bulbs", "a flower border"),
    "software": ("a database upgrade", "the new compiler", "debugging code", "open-source software"),
    "health": ("blood pressure", "a flu vaccine", "hospital doctors", "a new medicine"),
    "travel": ("a beach holiday", "cheap flights", "an island hotel", "a rail journey abroad"),
    "history": ("the Roman empire", "a medieval castle", "ancient Egypt", "a Viking burial"),
}
_PLAIN_TITLES = ("A guide to {}", "Notes on {}", "Understanding {}", "A look at {}")
_BAIT_TITLES = ("You won't believe this shocking secret of {}!", "Shocking! The unbelievable truth about {}!")
_DEPTHS = (
    "It is thin, padded and says nothing new.",
    "It covers the basics.",
    "It is thorough, clear and well researched.",
)
_SIDE = 96


def item_table(population: Population) -> pl.DataFrame:
    rng = np.random.default_rng([population.world.seed, 3])
    topics = list(_SUBJECTS)
    depths = np.digitize(population.quality + rng.normal(0, 0.4, len(population.quality)), [-0.8, 0.3])
    rows = []
    for item, topic in enumerate(population.topic):
        subject, other = rng.choice(_SUBJECTS[topics[topic]], 2, replace=False)
        baited = population.bait[item] and population.world.clickbait
        sponsored = " Presented with our partners." * bool(population.campaign[item] and population.world.confounder)
        title = rng.choice(_BAIT_TITLES if baited else _PLAIN_TITLES).format(subject)
        body = f"An article on {topics[topic]}, about {subject} and {other}. {_DEPTHS[depths[item]]}{sponsored}"
        rows.append((f"i{item}", title, body, topics[topic]))
    return pl.DataFrame(rows, ["item_id", "title", "body", "section"], orient="row")


def draw_images(population: Population, folder: Path) -> None:
    """The style is a colour and a shape. Polish makes the picture vivid and sharp."""
    rng = np.random.default_rng([population.world.seed, 4])
    folder.mkdir(exist_ok=True)
    for item, (style, polish) in enumerate(zip(population.style, population.polish, strict=True)):
        vivid = float(np.clip(0.6 + 0.2 * polish, 0.15, 1))
        back, front = (
            tuple(round(255 * part) for part in colorsys.hsv_to_rgb(style / STYLES, share * vivid, 0.95))
            for share in (0.25, 1)
        )
        image = Image.new("RGB", (_SIDE, _SIDE), back)
        x, y = _SIDE / 2 + rng.uniform(-8, 8, 2)
        ImageDraw.Draw(image).regular_polygon((x, y, _SIDE / 3), (3, 4, 5, 6, 8, 40)[style], fill=front)
        image.filter(ImageFilter.GaussianBlur(3 * (1 - vivid))).save(folder / f"i{item}.png")


def vector_table(population: Population) -> pl.DataFrame:
    world = population.world
    rng = np.random.default_rng([world.seed, 5])
    topic, style = np.eye(TOPICS)[population.topic], np.eye(STYLES)[population.style]
    exact = {
        "image": [style, 0.3 * population.polish],
        "title": [topic, world.clickbait * population.bait],
        "body": [topic, 0.3 * population.quality, 0.7 * world.confounder * population.campaign],
    }
    noisy = {name: rng.normal(np.column_stack(parts), 0.1).astype(np.float32) for name, parts in exact.items()}
    return pl.DataFrame({"item_id": ids("i", np.arange(world.items)), "section": population.topic, **noisy})
