"""The ranker: what its trees may learn from, that one code makes its features, and that it serves whole lists."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
import torch
from markupsafe import escape

from pipeline.config.errors import InputError
from pipeline.config.profile import Profile
from pipeline.config.study_file import load_study
from pipeline.dataset import assembly
from pipeline.dataset.packing import pack
from pipeline.dataset.replay import TrainingReplay
from pipeline.dataset.tensors import to_tensor
from pipeline.fitting.plan import MethodChoice, plan_methods
from pipeline.fitting.trained import fit_again
from pipeline.ingest.tables import ids_of
from pipeline.metrics.validator import Validator
from pipeline.scoring.model.exposure import Exposure
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.scoring.request.fields import Request
from pipeline.scoring.rules.ranker.feature_groups import DUE
from pipeline.scoring.rules.ranker.features import RankerFeatures
from pipeline.selection.refit import make_recommender, refit_winner
from tests.cycles import no_tensor_left_in_a_cycle
from tests.studies import (
    DAY,
    FEED_START,
    compare,
    dataset_of,
    feed_items,
    feed_log,
    incumbent_of,
    outcome_of,
    page_of,
    report_of,
    shop_log,
    study_run_of,
    visit_log,
    write_study,
)

on_the_feed = pytest.mark.xdist_group("ranker's feed")

MICROSECONDS = 10**6
RECENT_ARTICLES = [f"a{number}" for number in range(40, 88)]


def study_of(folder, rows, log=None, methods=("trending", "ranker"), **tables):
    study = write_study(folder, {"time": "time"} | (log or {}), methods={name: {} for name in methods}, **tables)
    rows.write_csv(folder / "log.csv")
    return study


def with_all_columns(feed):
    """Return a feed with all that the features can read: likes, non-clicks, positions, sessions, values and context."""
    feed = feed.with_columns(position=pl.int_range(pl.len()).over("page"))
    return feed.with_columns(
        time=pl.col("time") + pl.col("position"),
        device=pl.col("page") % 2,
        price=pl.col("position") + 1,
    )


def run_of_feed(folder, rows):
    log = {
        "click": "click = 1",
        "like": "rating >= 4",
        "position": "position",
        "session": "page",
        "value": "price",
        "context": "device",
    }
    study = study_of(
        folder,
        rows,
        log,
        methods=("trending", "ease", "ranker"),
        users={"path": "users.csv", "id": "user"},
        items={"path": "items.csv", "id": "id", "published": "published", "keep": ["topic", "words"]},
        split={"period": "1d", "periods": 2},
        evaluation={"objective": "next/ndcg@10", "exclude": "liked"},
    )
    user_number = pl.col("user").str.slice(1).cast(int)
    rows.select("user", group=user_number % 4).unique().write_csv(folder / "users.csv")
    feed_items().write_csv(folder / "items.csv")
    return study_run_of(study)


@pytest.fixture(scope="module")
def feed_rows():
    return with_all_columns(feed_log(users=150))


@pytest.fixture(scope="module")
def study_run(tmp_path_factory, feed_rows):
    return run_of_feed(tmp_path_factory.mktemp("feed"), feed_rows)


@pytest.fixture(scope="module")
def outcome(study_run):
    return outcome_of(study_run)


def recommender_of(outcome, name="ranker"):
    return make_recommender(outcome.dataset.interactions, outcome.test[name].model)


def strongest_feature(ranker):
    importances = ranker.trees.fits[0].record.diagnostics
    return next(iter(importances))


def features_of_query(trees, ranker_features, query, item_ids):
    """Return the trees' features of the recent articles, as (queries, articles, features)."""
    articles = torch.tensor([item_ids.index(article) for article in RECENT_ARTICLES])
    pairs = ranker_features.features(query, articles.expand(len(query), -1))
    assert set(pairs.columns) == set(trees.feature_names)
    return pairs.matrix(trees.feature_names, pairs.candidates >= 0).unflatten(0, (len(query), -1))


def features_of_view(trees, view, user_ids, item_ids):
    """Return the features of each of a view's queries, by its user's id and its time in seconds."""
    trained = trees.ranker_features
    ranker_features = RankerFeatures.from_snapshot(view.snapshot, trained.period, trained.memory)
    by_query = {}
    for chunk in view.chunks():
        users = user_ids.gather(chunk.query.users.numpy())
        seconds = (chunk.query.now // MICROSECONDS).tolist()
        matrices = features_of_query(trees, ranker_features, chunk.query, item_ids.to_list())
        for user, now, matrix in zip(users, seconds, matrices, strict=True):
            by_query[user, now] = matrix
    return by_query


def request_at(feed_rows, user, now):
    """Return the request that the user's click at this second would have followed."""
    clicks = feed_rows.filter(click=1, user=user)
    history = clicks.filter(pl.col("time") < now).select(
        "time",
        item_id="item",
        like=pl.col("rating") >= 4,
        engaged=False,
        value="price",
        session=pl.format("{}", "page"),
    )
    context = {"device": clicks.filter(time=now)["device"][0]}
    return Request(history=history.to_dicts(), now=datetime.fromtimestamp(now, UTC), context=context)


@on_the_feed
def test_a_query_has_the_same_features_in_training_in_the_backtest_and_in_the_server(study_run, outcome, feed_rows):
    trees = outcome.test["ranker"].model.trees.scorer(0, "cpu")

    # A replay of the whole log has the very day that the backtest tests on, in the row numbers of the whole log.
    whole = assembly.with_whole_log(study_run.workspace, outcome.dataset)
    replay = TrainingReplay.from_dataset(whole, half_life="1d").load("cpu")
    replayed_view = next(replay.views("1d", 1, 1000))["next"]
    user_ids, item_ids = ids_of(whole.tables)
    in_training = features_of_view(trees, replayed_view, user_ids, item_ids)

    (period,) = outcome.dataset.periods["test"]
    tested_view = period.load_views("cpu")["next"]
    _, item_ids = ids_of(period.rows.tables)
    in_backtest = features_of_view(trees, tested_view, period.load_user_ids(), item_ids)

    model = pack(period.rows.tables, tested_view.snapshot, trees)
    shared_queries = in_training.keys() & in_backtest.keys()
    assert len(shared_queries) > 30
    for user, now in shared_queries:
        query, _ = model.build_query([user], [request_at(feed_rows, user, now)])
        (in_server,) = features_of_query(trees, model.scorer.ranker_features, query, list(model.item_ids))
        torch.testing.assert_close(in_training[user, now], in_backtest[user, now])
        torch.testing.assert_close(in_server, in_backtest[user, now])


@on_the_feed
def test_the_trees_read_no_held_out_row(outcome, tmp_path):
    is_held_out = pl.col("time") >= FEED_START + 10 * DAY
    responses = pl.col("click", "rating")
    shuffled = feed_log(users=150).with_columns(pl.when(is_held_out).then(responses.shuffle(0)).otherwise(responses))
    before = outcome.test["ranker"]
    after = outcome_of(run_of_feed(tmp_path, with_all_columns(shuffled))).test["ranker"]
    assert before.results != after.results
    assert before.model.trees.scorer(0, "cpu").model == after.model.trees.scorer(0, "cpu").model


@on_the_feed
def test_after_a_backtest_the_measured_trees_are_served_with_the_counts_of_the_whole_log(study_run, outcome):
    ranker = outcome.test["ranker"].model
    whole = assembly.with_whole_log(study_run.workspace, outcome.dataset)
    measured = ranker.trees.scorer(0, "cpu")

    served = fit_again(study_run.workspace, whole, ranker, "refit").trees.scorer(0, "cpu")

    assert served.model == measured.model
    counted = measured.recounted(whole.interactions.load("cpu")).ranker_features
    assert counted.item_table.shape[1] > measured.ranker_features.item_table.shape[1]
    assert torch.equal(served.ranker_features.item_table, counted.item_table)


@on_the_feed
def test_it_is_stored_without_pickle_fills_a_filtered_list_and_explains_itself(study_run, outcome):
    ranker = outcome.test["ranker"].model
    stage = refit_winner(study_run.workspace, outcome.dataset, ranker)
    assert {path.suffix for path in stage.folder.iterdir()} == {".json", ".safetensors"}

    model = Recommender.load(stage.folder, FILE_NAME)
    rows = model.recommend(["u4"], 5, explain=True)
    part_names = {name.rpartition(".")[2] for name in rows[0]["parts"]}
    assert {"trending", "the item's age"} & part_names
    assert sum(int(row["item_id"][1:]) >= 80 for row in rows) >= 3
    assert len(model.recommend(["u4"], 10, where="topic = 'topic 1' AND words < 500", repeats="include")) == 10

    page = page_of(report_of(study_run, outcome))
    strongest_cell = f"<td>{escape(strongest_feature(ranker))}"
    for words in ("What the ranker goes by", strongest_cell, "<summary>group", "<summary>device"):
        assert words in page


@on_the_feed
def test_neither_answering_nor_measuring_leaves_a_tensor_in_a_cycle(outcome):
    (period,) = outcome.dataset.periods["test"]

    def answer_and_measure():
        model = recommender_of(outcome)
        assert model.recommend(["u4"], history=["a80"], context={"device": 1}, explain=True)
        assert model.recommend(["u4", "u4", "stranger"], candidates=["a80", "a81"], repeats="include")
        view = period.load_views("cpu")["next"]
        assert Validator(view, "ndcg@10")(model.scorer.refreshed_for(view.snapshot)) > 0

    # The first time imports modules, which leaves cycles of its own.
    answer_and_measure()
    with no_tensor_left_in_a_cycle():
        answer_and_measure()


@on_the_feed
def test_as_the_incumbent_it_is_trained_again_from_its_recipe(study_run, outcome):
    ranker = outcome.test["ranker"].model
    again = outcome_of(study_run, ["trending"], incumbent_of(ranker.recipe, outcome.dataset.objective))
    assert again.leaderboard.incumbent == "ranker"
    assert again.test["ranker"].model.trees.fits == ranker.trees.fits


def test_items_outside_the_short_list_follow_it_and_are_all_listed(tmp_path):
    study = study_of(tmp_path, feed_log().filter(click=1), split={"period": "1d", "periods": 2})
    model = recommender_of(compare(study, overrides=["methods.ranker={short_list = 10, members = 0}"]).outcome)
    rows = model.recommend(["u4"], 1000, repeats="include")
    assert len(rows) == len(model.item_ids)
    assert len({row["score"] for row in rows}) > len(rows) / 2


def grocery_log(users=150, days=70, seed=0):
    """Each customer shops daily, and buys each of twelve staples every sixth day. Those of odd number are dear."""
    rng = np.random.default_rng(seed)
    staples = rng.random((users, 60)).argsort(axis=1)[:, :12]
    phases = rng.integers(6, size=(users, 12, 1))
    is_due = (np.arange(days) + phases) % 6 == 0
    user, staple, day = np.nonzero(is_due)
    item = staples[user, staple]
    time = FEED_START + day * DAY + user
    return pl.DataFrame({"user": user, "item": item, "time": time, "price": 1 + 50 * (item % 2)})


@pytest.mark.slow
def test_it_learns_when_an_item_is_due(tmp_path):
    evaluation = {"objective": "natural/recall@3", "exclude": "none"}
    study = study_of(tmp_path, grocery_log(), methods=("repeat", "ranker"), split={"periods": 2}, evaluation=evaluation)
    outcome = compare(study).outcome
    recalls = {name: tested.objective(outcome.dataset) for name, tested in outcome.test.items()}
    assert outcome.winner.name == "ranker"
    assert strongest_feature(outcome.winner) == DUE
    assert recalls["ranker"] > 0.85 > 0.4 > recalls["repeat"]


@pytest.mark.slow
def test_under_value_it_puts_the_dear_items_first(tmp_path):
    evaluation = {"exclude": "none", "k": [1]}
    study = study_of(tmp_path, grocery_log(), {"value": "price"}, split={"periods": 2}, evaluation=evaluation)

    def value_under(objective):
        outcome = compare(study, overrides=[f"evaluation.objective={objective}"]).outcome
        return outcome.test["ranker"].value("natural", "value@1")

    assert value_under("natural/value@1") > 1.15 * value_under("natural/recall@1")


@pytest.mark.slow
def test_under_an_objective_on_likes_it_learns_from_likes(tmp_path):
    """The first ten items are clicked most, and only the last ten are liked."""
    rng = np.random.default_rng(0)
    item = np.where(rng.random(9000) < 0.8, rng.integers(10, size=9000), rng.integers(10, 40, size=9000))
    user = rng.integers(2000, size=9000)
    rows = pl.DataFrame({"user": user, "item": item, "time": FEED_START + 200 * np.arange(9000)})
    study = study_of(tmp_path, rows, {"like": "item >= 30"}, split={"periods": 2})

    for view, expected_items in (("liked", range(30, 40)), ("natural", range(10))):
        overrides = [f"evaluation.objective={view}/ndcg@5", "methods.ranker.members=0"]
        model = recommender_of(compare(study, overrides=overrides).outcome)
        listed_items = [int(row["item_id"]) for row in model.recommend(model.user_ids[:50], 3)]
        assert np.isin(listed_items, expected_items).mean() > 0.9


def biased_slates(pages=9000, seed=0):
    """Odd items are clicked twice as readily, but even ones are mostly shown first, where users look far more."""
    rng = np.random.default_rng(seed)
    slates = rng.random((pages, 40)).argsort(axis=1)[:, :6]
    even_first = (slates % 2 + rng.normal(size=slates.shape) / 2).argsort(axis=1)
    item = np.take_along_axis(slates, even_first, axis=1).ravel()
    page, position = np.indices(slates.shape).reshape(2, -1)
    click = rng.random(len(item)) < 0.6**position * np.where(item % 2, 0.8, 0.4)
    rows = {"user": page % 900, "item": item, "page": page, "position": position, "click": click.astype(int)}
    return pl.DataFrame(rows | {"time": FEED_START + 200 * page})


@pytest.mark.parametrize("objective", ["slate/auc", "natural/ndcg@10"])
@pytest.mark.slow
def test_it_corrects_for_position(objective, tmp_path):
    def share_of_good_items(log):
        evaluation = {"objective": objective, "exclude": "none"}
        study = study_of(tmp_path, biased_slates(), log, methods=("ctr", "ranker"), evaluation=evaluation)
        model = recommender_of(compare(study).outcome)
        return np.mean([int(row["item_id"]) % 2 for row in model.recommend(model.user_ids[:100], 10)])

    log = {"click": "click = 1", "slate": "page"}
    assert share_of_good_items(log) < 0.2
    assert share_of_good_items(log | {"position": "position"}) > 0.8


@pytest.mark.parametrize("holdout", ["random", "last", "intervened"])
@pytest.mark.slow
def test_it_runs_under_any_hold_out_even_if_nobody_comes_back(holdout, tmp_path):
    rows = visit_log(400).rename({"visit": "user"})
    outcome = compare(study_of(tmp_path, rows, split={"holdout": holdout})).outcome
    assert outcome.test["ranker"].objective(outcome.dataset) > outcome.floors["random"].objective(outcome.dataset)


def test_examination_is_told_apart_from_appeal():
    counts = biased_slates().group_by("item", "position").agg(pl.len(), pl.sum("click"))
    item, position, shown, clicks = [to_tensor(column, "cpu") for column in counts]
    exposure = Exposure.from_counts(item, position, shown, clicks, 40)
    assert exposure.examination[:-1].tolist() == pytest.approx([0.6**place for place in range(6)], rel=0.15)
    weights = exposure.click_weights(torch.tensor([0, -1, 5, 99]))
    assert weights.tolist() == pytest.approx([1, 1, 0.6**-5, 0.6**-5], rel=0.15)


def test_positions_at_which_nothing_was_clicked_all_count_in_full():
    item, position = torch.tensor([0, 1, 1]), torch.tensor([0, 3, -1])
    exposure = Exposure.from_counts(item, position, torch.tensor([5, 4, 2]), torch.tensor([0, 0, 2]), 2)
    assert exposure.impressions.tolist() == [5, 6]
    assert exposure.click_weights(torch.tensor([0, 3, 9, -1])).tolist() == [1, 1, 1, 1]


def skip_reasons(study, profile, only=None):
    plan = plan_methods(study, profile, MethodChoice(only))
    return {status["method"]: status["reason"] for status in plan.statuses}


def test_the_default_set_has_it_where_there_are_enough_timed_clicks(tmp_path):
    study = load_study(write_study(tmp_path))

    def why_skipped(clicks, timed, only=None):
        return skip_reasons(study, Profile(100, 100, clicks, timed=timed), only)["ranker"]

    assert why_skipped(5000, timed=True) is None
    assert why_skipped(100, timed=True, only=["popularity", "ranker"]) is None
    assert why_skipped(4999, timed=True) == "needs 5,000 training clicks"
    assert why_skipped(5000, timed=False) == "needs `time` under [log]"
    with pytest.raises(InputError, match="variant of 'ranker'"):
        skip_reasons(study.but(methods={"ranker-no-causal": {}}), Profile(1, 1, 1))


def test_the_default_set_leaves_the_slowest_baselines_out_of_a_very_large_feed(tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "VERY_LARGE_LOG", 100)

    def why_skipped(rows, holdout):
        study_run = study_run_of(study_of(tmp_path, rows, methods=(), split={"holdout": holdout}))
        return skip_reasons(study_run.study, dataset_of(study_run).profile)["two-tower"]

    assert "no longer clicked" in why_skipped(feed_log(), "time")
    assert why_skipped(feed_log(), "random") is None
    assert why_skipped(shop_log(), "time") is None
