"""The methods that weigh a click by its age."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pipeline.methods.registry import BUILT_IN
from pipeline.scoring.lists.ranking import rank
from pipeline.scoring.model.query import Query
from pipeline.training.context import MAIN, FitContext
from tests.planted import checkerboard, clicks, empty_snapshot, fitted, settings_of

HOUR = 3_600_000_000
NOW = 10**5 * HOUR
DATA, _ = checkerboard()


def clicks_with_ages(ages_by_item):
    """Return training data in which each click is by a user of its own, this many hours ago."""
    pairs = []
    times = []
    for item, ages in enumerate(ages_by_item):
        for age in ages:
            user = len(pairs)
            pairs.append((user, item))
            times.append(NOW - age * HOUR)
    data = clicks(pairs, len(pairs), len(ages_by_item))
    return replace(data, time=torch.tensor(times))


def test_trending_halves_a_click_with_each_half_life():
    data = clicks_with_ages([[0], [2, 2, 2], [4, 4], []])
    scorer = fitted("trending", data, half_life="2h").readings[MAIN]
    assert scorer.items.expm1().tolist() == pytest.approx([1, 1.5, 0.5, 0], abs=3e-3)


def test_trending_keeps_the_order_of_clicks_far_older_than_one_stray_new_one():
    data = clicks_with_ages([[5001], [0], [], [5000, 5000], [5000]])
    scorer = fitted("trending", data, half_life="1h").readings[MAIN]
    query = Query.from_snapshot(empty_snapshot(5), torch.tensor([0]))
    assert rank(scorer, query, 5).items.tolist() == [[1, 3, 4, 0, 2]]


def test_ease_weighs_its_training_clicks():
    ages = DATA.time.max() - DATA.time
    weights = 2 ** (-ages / (3 * HOUR))
    x = torch.zeros(DATA.users, DATA.items)
    x[DATA.user, DATA.item] = weights / weights.square().mean().sqrt()
    p = torch.linalg.inv(x.T @ x + 5 * torch.eye(DATA.items))
    expected = (-p / p.diagonal()).fill_diagonal_(0)

    scorer = fitted("ease", DATA, ridge=5, half_life="3h").readings[MAIN]

    assert_close(scorer.weights, expected)


@pytest.mark.parametrize(("by_time", "half_life"), [(False, "none"), (True, "30m")])
def test_ease_shortens_its_half_life_while_that_helps_and_only_under_a_split_by_time(by_time, half_life):
    # Each shorter half-life is measured after the best so far.
    figures = [0.1, 0.1, 0.2, 0.2, 0.3, 0.3, 0.25]
    context = FitContext(validator=lambda _scorer: figures.pop(0), by_time=by_time)

    fit = BUILT_IN["ease"].fit(DATA, settings_of("ease", ridge=5), context)

    assert fit.chosen["half_life"] == half_life
