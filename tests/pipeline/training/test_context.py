"""Choosing a setting on validation."""

import pytest

from pipeline.training import FitContext

VALUES = (1, 2, 3, 4, 5, 6)


def climb_from_three(context):
    """Return the chosen value, and the others that were tried. Each value stands for its own scorer."""
    tried = []

    def make_scorer(value):
        tried.append(value)
        return value

    chosen, scorer = context.climb(VALUES, (3, 3), make_scorer)
    assert scorer == chosen
    return chosen, tried


@pytest.mark.parametrize(
    ("peak", "tried"),
    [(1, [4, 2, 1]), (2, [4, 2, 1]), (3, [4, 2]), (4, [4, 5]), (6, [4, 5, 6])],
)
def test_a_climb_finds_the_peak_and_goes_one_step_past_it(peak, tried):
    context = FitContext(validator=lambda value: -abs(value - peak))
    assert climb_from_three(context) == (peak, tried)


def test_a_climb_keeps_its_start_in_a_tie_and_in_a_refit():
    assert climb_from_three(FitContext(validator=lambda _: 0.5)) == (3, [4, 2])
    assert climb_from_three(FitContext()) == (3, [])
