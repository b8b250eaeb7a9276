import pytest
import torch

from pipeline.config.errors import FitError
from pipeline.training.context import MAIN
from pipeline.training.sampling import Negatives
from tests.planted import clicks, fitted, model_of

# Item i has i + 1 clicks, from the last users. User 0 clicks item 9 alone.
STAIRS = clicks([(0, 9), *((20 - n, i) for i in range(20) for n in range(i + (i != 9)))], 21, 20)


def random():
    return torch.Generator().manual_seed(0)


def test_uniform_negatives_are_each_unclicked_item_equally_often():
    data = clicks([(0, 0), (0, 3), (0, 4), (1, 1), (1, 3)], 2, 6)
    drawn = Negatives(data).uniform(torch.tensor([0, 1]), 12_000, random())
    shares = [(row.bincount(minlength=6) / 12_000).tolist() for row in drawn]
    assert shares[0] == pytest.approx([0, 1 / 3, 1 / 3, 0, 0, 1 / 3], abs=0.015)
    assert shares[1] == pytest.approx([1 / 4, 0, 1 / 4, 0, 1 / 4, 1 / 4], abs=0.015)
    assert Negatives(data, spare_new=True).uniform(torch.tensor([0]), 50, random()).unique().tolist() == [1]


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
    model = model_of("dice", STAIRS, **{"margin": 3, "pool": 2, "negatives": 1000} | {"down": "half"} | changes)
    drawn = model.batch(torch.tensor([0]), random()).items[0, 1:]
    assert set(drawn.tolist()) == expected
    if not changes:
        assert float((drawn > 9).float().mean()) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", ["mf", "dice"])
@pytest.mark.parametrize(
    "pairs", [[(0, 0), (0, 1), (0, 2), (1, 1)], [(0, 0), (1, 1), (2, 2)]], ids=["one clicks all", "equally popular"]
)
def test_sampling_ends(name, pairs):
    assert fitted(name, clicks(pairs, 3, 3), epochs=2).readings[MAIN].is_finite()


def test_a_log_without_any_negative_is_a_named_failure():
    with pytest.raises(FitError, match="every user has clicked every item"):
        fitted("mf", clicks([(0, 0), (0, 1)], 1, 2))
