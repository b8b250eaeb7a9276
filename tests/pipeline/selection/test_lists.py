from dataclasses import replace

import pytest
import torch

from pipeline.scoring.rules.linear import ItemScores
from pipeline.selection.lists import fault_in_lists
from tests.pipeline.scoring.test_recommender import MODEL


def test_a_user_who_has_seen_most_items_has_a_sound_short_list():
    assert fault_in_lists(MODEL, set("abcde")) is None


@pytest.mark.parametrize(
    ("changes", "servable", "fault"),
    [
        ({"scorer": ItemScores(torch.zeros(5))}, "abcde", "the same score, in 2 of the 2 lists"),
        ({"available": torch.tensor([True, True, False, False, False])}, "abcde", "has 1 items, where 3 could be"),
        ({}, "abce", "such as 'd'"),
        ({"scorer": ItemScores(torch.tensor([1, 2, torch.inf, 4, 5]))}, "abcde", "not finite"),
    ],
)
def test_a_fault_in_the_lists_is_found(changes, servable, fault):
    assert fault in fault_in_lists(replace(MODEL, **changes), set(servable))
