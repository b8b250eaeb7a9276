"""Small seeded versions of `benchmarks.planted_bias`."""

import numpy as np
import polars as pl
import pytest

from benchmarks.common import compare
from benchmarks.planted_bias import FIGURE, LOGGED
from pipeline.simulator import logs
from pipeline.simulator.files import write_world
from pipeline.simulator.world import Population, World


@pytest.mark.parametrize(
    ("dial", "correction", "controls"),
    [
        ("clickbait", "cr", ["mmgcn-frozen", "cr-te"]),
        ("visual_appeal", "vbpr-debiased", ["vbpr"]),
        ("confounder", "hcr", ["hcr-t"]),
    ],
)
def test_with_its_bias_on_a_correction_beats_its_control_on_the_truth(dial, correction, controls, tmp_path):
    study = write_world(World(users=400, slates=24, **{dial: 1}), tmp_path)
    test = compare(study, [correction, *controls], LOGGED)[0].test
    assert test[correction].value(*FIGURE) > max(test[control].value(*FIGURE) for control in controls)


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
