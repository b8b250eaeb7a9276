"""What the log is said to be biased by: in worlds where that is known, and where the log cannot tell."""

import numpy as np
import polars as pl
import pytest

from benchmarks.shared.worlds import WORLDS
from data_contracts import schemas, store
from pipeline.biases.bait import find_bait
from pipeline.biases.needs import find_needs
from pipeline.biases.ratio import EventCounts, estimate_log_ratio
from pipeline.biases.responses import gather_responses
from pipeline.biases.stage import measure_biases
from pipeline.dataset.assembly import prepare_data
from pipeline.simulator.files import DEMO, write_world
from pipeline.simulator.world import Population
from tests.studies import feed_log, open_study, prepared, shop_log, write_study

PLANTED = {
    "none": [],
    "conformity": ["popularity"],
    "visual_appeal": ["visual"],
    "clickbait": ["clickbait"],
    "confounder": ["confounder"],
    "drifting_interests": ["drift"],
}


def biases_of_study(path):
    """Return each bias of the study in this file, by its name."""
    study, workspace = open_study(path)
    biases = measure_biases(study, workspace, prepare_data(study, workspace))
    return {bias["bias"]: bias for bias in biases}


def biases_of_rows(folder, rows, log):
    """Return each bias of a log with these rows, and these further keys under [log]."""
    path = write_study(folder, log)
    rows.write_csv(folder / "log.csv")
    return biases_of_study(path)


@pytest.mark.parametrize("world", PLANTED)
def test_each_world_has_its_own_bias_and_no_other(world, tmp_path):
    biases = biases_of_study(write_world(WORLDS[world], tmp_path))
    assert list(biases) == ["popularity", "visual", "clickbait", "confounder", "drift", "position"]
    assert [name for name, bias in biases.items() if bias["status"] == "present"] == PLANTED[world]
    for name, bias in biases.items():
        if name != "position":
            assert bias["low"] <= bias["value"] <= bias["high"]


@pytest.mark.parametrize(("dial", "present"), [("recommender", []), ("turnover", []), ("position", ["position"])])
def test_what_a_feed_chooses_to_show_is_not_taken_for_another_bias(dial, present, tmp_path):
    biases = biases_of_study(write_world(WORLDS["none"].but(**{dial: 1}), tmp_path))
    assert [name for name, bias in biases.items() if bias["status"] == "present"] == present


@pytest.fixture(scope="module")
def all_five(tmp_path_factory):
    """The demo's world: its workspace, its dataset and its biases."""
    study, workspace = open_study(write_world(DEMO, tmp_path_factory.mktemp("demo")))
    dataset = prepare_data(study, workspace)
    return workspace, dataset, measure_biases(study, workspace, dataset)


@pytest.mark.xdist_group("all five biases")
def test_no_bias_hides_another_and_each_has_its_placebo_beside_it(all_five):
    _, _, biases = all_five
    for bias in biases[:5]:
        assert bias["status"] == "present", bias
        assert not bias["low"] <= bias["placebo"] <= bias["high"]
        assert "shuffled" in bias["sentence"]


@pytest.mark.xdist_group("all five biases")
def test_the_bait_is_named_by_engagement_where_likes_are_bought(all_five):
    stage = find_bait(*all_five)
    named = store.read(schemas.BAIT, stage.table("bait"))
    true_bait = {f"i{item}" for item in np.flatnonzero(Population.draw(DEMO).bait)}
    assert stage.record.signal == "engaged"
    assert set(named["item_id"]) <= true_bait
    assert stage.record.count == len(named) > 0.85 * len(true_bait)

    clicks = pl.read_csv(all_five[0].root.parent / "log.csv").filter(click=1).unique()
    share = clicks["item_id"].is_in(named["item_id"].implode()).mean()
    assert stage.record.share_of_clicks == pytest.approx(share, abs=0.005)


def test_no_bait_is_named_in_a_world_without_any(tmp_path):
    study, workspace = open_study(write_world(WORLDS["conformity"], tmp_path))
    dataset = prepare_data(study, workspace)
    assert find_bait(workspace, dataset, measure_biases(study, workspace, dataset)).record.count == 0


def test_articles_that_come_and_go_are_no_drift(tmp_path):
    clicks = feed_log(days=30, users=600).filter(click=1)
    assert biases_of_rows(tmp_path, clicks, {"time": "time"})["drift"]["status"] != "present"


@pytest.mark.parametrize(
    ("keys", "measurable"),
    [
        ({}, []),
        ({"time": "time"}, ["drift"]),
        ({"click": "click = 1", "like": "rating >= 4"}, ["popularity", "clickbait"]),
        ({"engaged": "rating >= 3", "like": "rating >= 4"}, ["confounder"]),
    ],
)
def test_which_biases_a_log_can_show_is_known_before_anything_is_trained(keys, measurable, tmp_path):
    rows = feed_log() if "click" in keys else feed_log().filter(click=1)
    needs = find_needs(prepared(tmp_path, rows, keys))
    assert [bias for bias, need in needs.items() if need is None] == measurable

    biases = biases_of_study(tmp_path / "study.toml")
    for name, need in needs.items():
        assert need is None or need in biases[name]["sentence"]


def test_a_log_of_clicks_alone_says_what_it_would_take(tmp_path):
    biases = biases_of_rows(tmp_path, shop_log().select("user", "item"), {})
    assert {bias["status"] for bias in biases.values()} == {"unknown"}
    assert {bias["value"] for bias in biases.values()} == {None}
    assert "tenth of the items take" in biases["popularity"]["sentence"]
    assert "shown and not clicked" in biases["popularity"]["sentence"]
    assert "`engaged`" in biases["confounder"]["sentence"]
    assert "`time`" in biases["drift"]["sentence"]
    assert "random" in biases["position"]["sentence"]


@pytest.mark.parametrize(("interests_move", "status"), [(True, "present"), (False, "absent")])
def test_drift_is_a_change_of_interest_and_not_a_repeat_or_a_tie(interests_move, status, tmp_path):
    rng = np.random.default_rng(0)
    user, step = np.indices((2000, 18)).reshape(2, -1)
    topic = user % 8
    if interests_move:
        other_topic = (topic + 1 + user // 8 % 7) % 8
        topic = np.where(step >= 7, other_topic, topic)
    # A topic's ten items are often repeated, and four clicks at a time are tied.
    item = 10 * topic + rng.integers(10, size=len(user))
    rows = pl.DataFrame({"user": user, "item": item, "time": 10**9 + step // 4})
    assert biases_of_rows(tmp_path, rows, {"time": "time"})["drift"]["status"] == status


@pytest.mark.parametrize(
    ("lower_attention", "explored_share", "status"), [(0.5, 0.5, "present"), (1, 0.5, "absent"), (1, 0, "unknown")]
)
def test_position_is_told_from_random_items_and_not_from_better_items_on_top(
    lower_attention, explored_share, status, tmp_path
):
    rng = np.random.default_rng(0)
    request, position = np.indices((20_000, 2)).reshape(2, -1)
    # Of the ten items, those with higher numbers are better.
    usual_item = 9 - 5 * position
    is_explored = rng.random(len(request)) < explored_share
    item = np.where(is_explored, rng.integers(10, size=len(request)), usual_item)
    propensity = explored_share / 10 + np.where(item == usual_item, 1.0 - explored_share, 0.0)
    click = rng.random(len(request)) < (0.1 + 0.05 * item) * lower_attention**position
    rows = pl.DataFrame({"user": request % 4000, "item": item, "position": position, "click": click, "p": propensity})

    bias = biases_of_rows(tmp_path, rows, {"click": "click", "position": "position", "propensity": "p"})["position"]
    assert bias["status"] == status
    if explored_share:
        assert bias["value"] == pytest.approx(1 / lower_attention, rel=0.08)
    else:
        assert bias["value"] is None


def test_the_interval_of_a_ratio_holds_where_rows_vary_by_item():
    rng = np.random.default_rng(0)
    expected = np.full(100, 30.0)

    def draw_items(rate):
        item_effects = rng.gamma(2, 0.5, 100)
        return EventCounts(rng.poisson(expected * rate * item_effects), expected)

    ratios = [estimate_log_ratio(draw_items(rate=2), draw_items(rate=1)) for _ in range(1000)]
    coverage = np.mean([ratio.low < np.log(2) < ratio.high for ratio in ratios])
    assert 0.93 < coverage < 0.97


@pytest.mark.parametrize("has_non_clicks", [False, True])
def test_drift_is_measured_on_a_sample_of_one_size_whether_or_not_non_clicks_are_drawn(has_non_clicks):
    rng = np.random.default_rng(0)
    rows = 500_000
    events = pl.LazyFrame(
        {
            "user": np.arange(rows) // 50,
            "item": rng.integers(200, size=rows),
            "moment": rng.permutation(rows),
            "click": rng.random(rows) < (0.5 if has_non_clicks else 1),
        }
    ).with_columns(time=pl.col("moment"), like=False)
    assert 399_000 < len(gather_responses(events, "like", seed=0).user) <= 400_000
