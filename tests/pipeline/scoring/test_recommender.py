import json
from dataclasses import dataclass, replace

import pytest
import torch

from pipeline.scoring.linear import Dot, ItemScores
from pipeline.scoring.ragged import Ragged
from pipeline.scoring.recommender import Recommender

MODEL = Recommender(
    user_ids=("007", "7", "shown only"),
    item_ids=("a", "b", "c", "d", "e"),
    scorer=Dot.of_parts(
        interest=(torch.tensor([[1.0], [-1.0], [0.0]]), torch.arange(5.0)[:, None]),
        item_bias=(None, torch.full((5, 1), 0.5)),
    ),
    clicks=torch.tensor([1, 9, 5, 3, 2]),
    seen=Ragged.from_pairs(torch.tensor([0, 0]), torch.tensor([4, 1]), 3),
    modelled=torch.tensor([True, True, False]),
    available=torch.ones(5, dtype=torch.bool),
)


def listed(rows):
    return "".join(row["item_id"] for row in rows)


def test_three_unseen_items_give_three_finite_rows():
    assert MODEL.recommend(["007"], 10) == [
        {"user_id": "007", "item_id": item, "rank": rank, "score": score, "source": "model"}
        for rank, (item, score) in enumerate([("d", 3.5), ("c", 2.5), ("a", 0.5)], 1)
    ]


def test_strangers_and_users_without_clicks_get_the_fallback_in_the_same_request():
    rows = MODEL.recommend(["stranger", "7", "shown only"], 2)
    assert listed(rows) == "bcabbc"
    assert [row["source"] for row in rows[::2]] == ["fallback", "model", "fallback"]


def test_unavailable_and_excluded_items_are_left_out_for_everyone():
    model = replace(MODEL, available=torch.tensor([True, False, True, True, True]))
    assert listed(model.recommend(["7", "stranger"], 2, exclude=["c", "unknown"])) == "adde"
    assert listed(model.recommend(["7"], 2)) == "ac"


def test_candidates_are_ranked_with_unknown_ones_last():
    rows = MODEL.recommend(["007"], candidates=["new", "a", "e", "d", "a"])
    assert [(row["item_id"], row["source"]) for row in rows] == [("d", "model"), ("a", "model"), ("new", "fallback")]
    assert MODEL.recommend(["007"], candidates=[]) == []


def test_the_parts_of_a_score_add_up_to_it():
    assert MODEL.recommend(["007"], 1, explain=True)[0]["parts"] == {"interest": 3.0, "item_bias": 0.5}


@pytest.mark.parametrize("users", ["007", [7]])
def test_ids_must_be_a_list_of_text(users):
    with pytest.raises(TypeError, match="list of ids as text"):
        MODEL.recommend(users)


def test_a_newer_format_is_refused(tmp_path):
    MODEL.save(tmp_path, "model")
    assert Recommender.load(tmp_path, "model").recommend(["7"]) == MODEL.recommend(["7"])
    stored = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(stored | {"format": 99}))
    with pytest.raises(ValueError, match="newer recause"):
        Recommender.load(tmp_path, "model")


def test_a_scoring_rule_that_could_not_be_served_is_not_saved(tmp_path):
    @dataclass(frozen=True, eq=False)
    class Foreign(ItemScores):
        pass

    with pytest.raises(TypeError, match="built-in scoring rules"):
        Foreign(torch.ones(2)).save(tmp_path, "model")
