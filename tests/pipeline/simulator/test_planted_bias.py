"""Small seeded versions of `benchmarks.planted_bias`."""

import numpy as np
import polars as pl
import pytest

from benchmarks.planted_bias import BEST, DIALS, figures, world_with
from pipeline.simulator import logs
from pipeline.simulator.world import Population, World

# Each method with its correction removed, and the least by which it must beat that and its control. CWMI's lead
# is within the noise of a randomised log, so it goes without one.
UNCORRECTED = {
    "conformity": ([], 0.04),
    "visual_appeal": (["causalrec-te"], 0.03),
    "clickbait": (["cr-te"], 0.05),
    "confounder": (["hcr-t"], 0.005),
    "drifting_interests": ([], 0.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIALS)
def test_with_its_bias_on_a_method_beats_its_control_and_its_uncorrected_self(name, tmp_path):
    (others, lead), dial = UNCORRECTED[name], DIALS[name]
    truth = figures(world_with(name, 1), dial._replace(others=others), tmp_path, logged=not lead)
    assert truth[BEST] > lead + max(truth[rival] for rival in (dial.control, *others))


@pytest.mark.slow
@pytest.mark.parametrize("name", DIALS)
def test_with_its_bias_off_a_method_does_no_harm(name, tmp_path):
    # One seed's randomised log is too small to stop a fit reliably, so the larger `post_click` view does that here.
    truth = figures(world_with(name, 0), DIALS[name]._replace(others=[]), tmp_path, logged=True)
    # The benchmark holds the mean of three seeds to 95%, and this allows for the spread of one.
    assert truth[BEST] > 0.92 * truth[DIALS[name].control]


def test_poor_campaigns_go_to_items_that_are_liked_less():
    def gap(world):
        population = Population.draw(world)
        likes = population.true_like(*np.indices((world.users, world.items))).mean(0)
        return likes[population.campaign == 0].mean() - likes[population.campaign == 1].mean()

    assert abs(gap(World(confounder=1))) < 0.02
    assert gap(World(confounder=1, poor_campaigns=True)) > 0.1


@pytest.mark.parametrize(
    ("dial", "cause", "effect"),
    [
        ("conformity", "hype", "click"),
        ("visual_appeal", "polish", "click"),
        ("clickbait", "bait", "click"),
        ("confounder", "campaign", "like"),
    ],
)
def test_a_dial_ties_the_log_to_its_cause(dial, cause, effect):
    def correlation(setting):
        population = Population.draw(World(**{dial: setting}))
        rates = logs.feed_log(population).group_by(pl.col("item_id").str.slice(1).cast(int)).agg(pl.mean(effect))
        return np.corrcoef(getattr(population, cause)[rates["item_id"]], rates[effect])[0, 1]

    assert abs(correlation(0)) < 0.2
    assert correlation(1) > 0.5


def test_hype_looks_and_campaigns_leave_the_truth_alone():
    plain, biased = (
        logs.truth(Population.draw(World(users=20, conformity=on, visual_appeal=on, confounder=on))) for on in (0, 1)
    )
    assert plain.equals(biased)
