"""Small seeded versions of `benchmarks.planted_bias`."""

import numpy as np
import polars as pl
import pytest

from benchmarks.common import compare
from benchmarks.planted_bias import BEST, DIALS, figures, world_with
from pipeline.simulator import logs
from pipeline.simulator.files import DEMO, write_world
from pipeline.simulator.world import Population, World

# Each method with its correction removed, the least by which its mean must beat that and its control, and the seeds
# of that mean. HCR and CWMI lead by less than one seed's spread.
UNCORRECTED = {
    "conformity": ([], 0.04, 1),
    "visual_appeal": (["causalrec-te"], 0.03, 1),
    "clickbait": (["cr-te"], 0.05, 1),
    "confounder": (["hcr-t"], 0.02, 3),
    "drifting_interests": ([], 0.01, 3),
}


def mean_figures(name, setting, others, seeds, folder, *, logged):
    dial = DIALS[name]._replace(others=others)
    worlds = (world_with(name, setting, seed=seed) for seed in range(seeds))
    return (
        pl.DataFrame(figures(each, dial, folder / str(each.seed), logged=logged) for each in worlds)
        .mean()
        .to_dicts()[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", DIALS)
def test_with_its_bias_on_a_method_beats_its_control_and_its_uncorrected_self(name, tmp_path):
    others, lead, seeds = UNCORRECTED[name]
    # A small lead is within the noise of a randomised log, so there the larger `post_click` view stops the fits.
    truth = mean_figures(name, 1, others, seeds, tmp_path, logged=seeds > 1)
    assert truth[BEST] > lead + max(truth[rival] for rival in (DIALS[name].control, *others))


@pytest.mark.slow
@pytest.mark.parametrize("name", DIALS)
def test_with_its_bias_off_a_method_does_no_harm(name, tmp_path):
    truth = mean_figures(name, 0, [], 2, tmp_path, logged=True)
    assert truth[BEST] > 0.95 * truth[DIALS[name].control]


@pytest.mark.slow
def test_causalrec_keeps_a_trained_model_where_chance_would_score_higher(tmp_path):
    outcome, _ = compare(write_world(DEMO, tmp_path), ["random", "popularity", "causalrec"])
    natural = {name: each.value("natural", "ndcg@20") for name, each in outcome.test.items()}
    assert natural["causalrec-te"] > 3 * natural["random"]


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
