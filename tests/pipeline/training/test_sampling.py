"""The negative samplers."""

from dataclasses import replace

import pytest
import torch

from pipeline.config.errors import FitError
from pipeline.training import MAIN
from pipeline.training.sampling import NegativeSampler
from tests.planted import clicks, fitted, model_of


def staircase():
    """Data in which item i has i + 1 clicks, from the last users. User 0 clicks item 9 alone."""
    pairs = [(0, 9)]
    for item in range(20):
        clicks_of_others = item if item == 9 else item + 1
        for place in range(clicks_of_others):
            pairs.append((20 - place, item))
    return clicks(pairs, 21, 20)


STAIRCASE = staircase()


def seeded():
    return torch.Generator().manual_seed(0)


def draw_by_pnsm(**changes):
    """Draw a thousand negatives for user 0's click on item 9."""
    settings = {"margin": 3, "pool": 2, "negatives": 1000, "down": "half"} | changes
    model = model_of("dice", STAIRCASE, **settings)
    batch = model.batch(torch.tensor([0]), seeded())
    return batch.items[0, 1:]


def test_uniform_negatives_are_each_unclicked_item_equally_often():
    data = clicks([(0, 0), (0, 3), (0, 4), (1, 1), (1, 3)], 2, 6)
    drawn = NegativeSampler(data).uniform(torch.tensor([0, 1]), 12_000, seeded())
    shares = [(row.bincount(minlength=6) / 12_000).tolist() for row in drawn]
    assert shares[0] == pytest.approx([0, 1 / 3, 1 / 3, 0, 0, 1 / 3], abs=0.015)
    assert shares[1] == pytest.approx([1 / 4, 0, 1 / 4, 0, 1 / 4, 1 / 4], abs=0.015)

    # Nobody has clicked the items 2 and 5.
    sparing_new = NegativeSampler(data, skip_unclicked_items=True).uniform(torch.tensor([0]), 50, seeded())
    assert sparing_new.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {0, 1, 2, 3, *range(13, 20)}),
        ({"down": "margin"}, {0, 1, 2, 3, 4, 5, *range(13, 20)}),
        ({"pool": 5}, set(range(13, 20))),
        ({"margin": 9}, {0, 1, 2, 3}),
        ({"pool": 8}, set(range(20)) - {9}),
    ],
)
def test_pnsm_draws_from_the_sides_that_are_large_enough(changes, expected):
    assert set(draw_by_pnsm(**changes).tolist()) == expected


def test_pnsm_draws_from_each_side_half_the_time():
    is_more_popular = draw_by_pnsm() > 9
    assert float(is_more_popular.float().mean()) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", ["mf", "dice"])
@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(0, 0), (0, 1), (0, 2), (1, 1)], id="one clicks all"),
        pytest.param([(0, 0), (1, 1), (2, 2)], id="equally popular"),
    ],
)
def test_sampling_ends(name, pairs):
    fit = fitted(name, clicks(pairs, 3, 3), epochs=2)
    assert fit.readings[MAIN].is_finite()


def test_a_log_without_any_negative_is_a_named_failure():
    with pytest.raises(FitError, match="every user has clicked every item"):
        fitted("mf", clicks([(0, 0), (0, 1)], 1, 2))


def test_a_large_log_whose_items_are_searched_for_draws_what_a_small_one_does():
    """Users without clicks make the log too large to list each user's unclicked items, and change nothing else."""
    pairs = zip(STAIRCASE.user.tolist(), STAIRCASE.item.tolist(), strict=True)
    large = clicks(list(pairs), users=1_000_000, items=20)
    users = torch.arange(20)
    expected = NegativeSampler(STAIRCASE).uniform(users, 100, seeded())
    assert torch.equal(NegativeSampler(large).uniform(users, 100, seeded()), expected)


def test_the_funnel_learns_from_a_log_in_which_one_user_clicked_every_item():
    data = clicks([(0, 0), (0, 1), (0, 2), (1, 1), (2, 0)], 3, 3)
    liked = replace(data, like=data.item == 1, profile=replace(data.profile, likes=2))
    assert fitted("funnel", liked, epochs=2).readings[MAIN].is_finite()
