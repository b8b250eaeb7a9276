"""The backtest: no later row reaches a list, and what it measures is what a refresh serves."""

import pickle
from unittest.mock import patch

import polars as pl
import pytest

from pipeline.config.errors import InputError
from pipeline.fitting.fallback import choose_fallback
from pipeline.ingest import item_file
from pipeline.ingest.tables import build_tables, ids_of
from pipeline.report.rendering.page import FILE_NAME as REPORT
from pipeline.report.stage import write_report
from pipeline.scoring.lists.ranking import rank
from pipeline.scoring.model.query import Query
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.selection.refit import make_recommender
from pipeline.selection.refresh import refresh_model
from pipeline.splits.splitting import split_events
from tests.studies import (
    DAY,
    FEED_START,
    compare,
    feed_items,
    feed_log,
    open_study,
    prepared,
    study_run_of,
    todays_data,
    write_study,
)

pytestmark = pytest.mark.xdist_group("backtest")

SMALL = {"dim": 8, "epochs": 3}
METHODS = {"popularity": {}, "trending": {}, "ease": {}, "mf-penalised": SMALL, "cwmi": SMALL, "blend": {}}
CLICKS = {"time": "time", "click": "click = 1"}
ROWS = feed_log()
ITEMS = feed_items()
# With four periods, days 8 and 9 are validation, and days 10 and 11 test.
TEST_STARTS = [FEED_START + 10 * DAY, FEED_START + 11 * DAY]


def write_feed_study(folder, rows, items=ITEMS, **log_keys):
    study_file = write_study(
        folder,
        CLICKS | {"slate": "page", "window": "7d"} | log_keys,
        items={"path": "items.csv", "id": "id", "published": "published", "max_age": "3d"},
        features={"topic": {"kind": "tags", "column": "topic"}},
        split={"holdout": "backtest", "periods": 4},
        evaluation={"objective": "natural/recall@5", "k": [2, 5]},
        methods=METHODS,
    )
    rows.write_csv(folder / "log.csv")
    items.write_csv(folder / "items.csv")
    return study_file


def run_study(study_file):
    outcome, _ = compare(study_file)
    return outcome


@pytest.fixture(scope="module")
def study_file(tmp_path_factory):
    return write_feed_study(tmp_path_factory.mktemp("feed"), ROWS)


@pytest.fixture(scope="module")
def outcome(study_file):
    return run_study(study_file)


def lists_in_period(outcome, period_number):
    """Return, by id, each model's top ten for every user known at the start of a test period, and the hidden items."""
    period = outcome.dataset.periods["test"][period_number]
    view = period.load_views("cpu")["natural"]
    user_ids, item_ids = ids_of(period.rows.tables)
    query = Query.from_snapshot(view.snapshot, view.owner[: len(user_ids)])
    lists = {}
    for name, evaluation in outcome.test.items():
        scorer = evaluation.model.scorer(outcome.dataset.graph, "cpu").refreshed_for(view.snapshot)
        top_items = rank(scorer, query, 10).items.numpy()
        for user_id, items in zip(user_ids, top_items, strict=True):
            lists[name, user_id] = item_ids.gather(items).to_list()
    return lists, item_ids.filter(view.hidden.numpy()).to_list()


def rows_changed_from(start):
    """The new ids sort first, and the changed rows would move users and items across the minimum counts."""
    earlier = ROWS.filter(pl.col("time") < start)
    later = ROWS.filter(pl.col("time") >= start)
    scrambled = later.with_columns(pl.col("user").reverse(), click=1 - pl.col("click"))
    of_newcomers = later.head(200).with_columns(user="A" + pl.col("user"), item=pl.lit("A new"), click=1)
    on_an_old_item = later.head(200).with_columns(item=pl.lit("a0"), click=1)
    return pl.concat([earlier, scrambled, of_newcomers, on_an_old_item], how="vertical_relaxed")


@pytest.mark.slow
@pytest.mark.parametrize("period_number", [0, 1])
def test_changing_the_rows_of_a_test_period_or_after_it_changes_no_list_for_that_period(period_number, tmp_path):
    changed_rows = rows_changed_from(TEST_STARTS[period_number])
    new_item = ITEMS.tail(1).with_columns(id=pl.lit("A new"), topic=pl.lit("a new topic"))
    minimums = {"min_user_clicks": 3, "min_item_clicks": 4 * period_number}
    before = run_study(write_feed_study(tmp_path / "before", ROWS, **minimums))
    after = run_study(write_feed_study(tmp_path / "after", changed_rows, pl.concat([ITEMS, new_item]), **minimums))

    assert before.dataset.split.record.boundaries == after.dataset.split.record.boundaries
    assert before.test["trending"].results != after.test["trending"].results
    assert before.choice.winner == after.choice.winner
    assert lists_in_period(before, period_number) == lists_in_period(after, period_number)


@pytest.fixture(scope="module")
def refresh_at(tmp_path_factory):
    """For the start of each test period, a workspace and the data of a log and an item file that end then."""
    refreshes = {}
    for start in TEST_STARTS:
        rows = ROWS.filter(pl.col("time") < start)
        items = ITEMS.filter(pl.col("published").dt.epoch("s") < start)
        study_run = study_run_of(write_feed_study(tmp_path_factory.mktemp("refresh"), rows, items))
        refreshes[start] = study_run.workspace, todays_data(study_run)
    return refreshes


def recall_of(recommendations, clicked):
    listed = {recommendation["item_id"] for recommendation in recommendations}
    return len(listed & clicked) / len(clicked)


def past_items_of(model, user):
    row = model.user_ids.index(user)
    seen = model.snapshot.seen
    return {model.item_ids[item] for item in seen.values[seen.offsets[row] : seen.offsets[row + 1]]}


def recalls_as_served(model, day_rows):
    """Ask the model for each visit of a day. Return rows of a view, a user and the recall@5 of their list."""
    known_users = {user for user, is_modelled in zip(model.user_ids, model.modelled, strict=True) if is_modelled}
    recalls = []
    for (user,), visit in day_rows.group_by("user"):
        is_known = user in known_users
        past = past_items_of(model, user) if is_known else set()
        shown = set(visit["item"]) - past
        clicked = set(visit.filter(click=1)["item"]) - past
        if not clicked:
            continue
        view = "natural" if is_known else "cold"
        recalls.append((view, user, recall_of(model.recommend([user], 5), clicked)))
        if is_known and clicked != shown:
            # The order among candidates that the model does not know is the caller's, and a log does not keep it.
            ranked = model.recommend([user], 5, candidates=visit["item"].to_list())
            recalls.append(("slate", user, recall_of(ranked, clicked)))
    return recalls


@pytest.mark.parametrize("name", METHODS)
def test_the_backtest_measures_the_lists_and_slates_that_a_refresh_serves(name, study_file, outcome, refresh_at):
    fallback = choose_fallback(study_run_of(study_file).workspace, outcome.dataset)
    recalls = []
    for start, (workspace, data) in refresh_at.items():
        trained = make_recommender(outcome.dataset.interactions, outcome.test[name].model, fallback)
        refreshed = Recommender.load(refresh_model(workspace, trained, name, data).folder, FILE_NAME)
        day_rows = ROWS.filter(pl.col("time").is_between(start, start + DAY, "left"))
        recalls += recalls_as_served(refreshed, day_rows)
    served = pl.DataFrame(recalls, ["view", "user_id", "recall"], orient="row").group_by("view", "user_id").mean()

    measured = outcome.test[name].per_user().select(pl.col("view").cast(pl.String), "user_id", "recall@5")
    for view in ("natural", "slate"):
        both = served.filter(view=view).join(measured.filter(view=view), "user_id", "full")
        assert len(both) > 30
        assert both["recall@5"].to_list() == pytest.approx(both["recall"].to_list())
    cold_figures = {row["metric"]: row["value"] for row in outcome.cold}
    assert cold_figures["recall@5"] == pytest.approx(served.filter(view="cold")["recall"].mean())


def test_its_record_and_report_give_the_periods(study_file, outcome):
    record = outcome.dataset.split.record
    assert [time.day for time in record.boundaries] == [17, 18, 19, 20, 21]
    assert record.cuts == [record.boundaries[0], record.boundaries[2]]

    study, workspace = open_study(study_file)
    report = write_report(study, workspace, outcome).folder / REPORT
    assert "4 periods up to" in report.read_text(encoding="utf-8")


def test_the_item_file_is_read_once_for_all_the_periods(tmp_path):
    study, workspace = open_study(write_feed_study(tmp_path, ROWS))
    tables = build_tables(study, workspace)
    with patch.object(item_file, "item_tables", wraps=item_file.item_tables) as read_files:
        split = split_events(study, workspace, tables)
    assert read_files.call_count == 1
    catalogues = [period.tables.record.sizes.item for periods in split.periods.values() for period in periods]
    assert catalogues == sorted(set(catalogues)), "each period has the items that were published by its start"


def test_keys_that_a_backtest_does_not_read_do_not_split_it_again(study_file, outcome):
    study, workspace = open_study(study_file)
    study = study.but(
        split=study.split.but(shares=(0.5, 0.25, 0.25)), evaluation=study.evaluation.but(mask_validation=False)
    )
    split = split_events(study, workspace, build_tables(study, workspace))
    assert split.stage.folder == outcome.dataset.split.stage.folder


def test_on_a_feed_trending_beats_popularity_joins_the_blend_and_is_the_fallback(tmp_path):
    methods = {"popularity": {}, "trending": {}, "ease": {}, "blend": {}}
    # Half a day at a time, so that most clicks are on items that the model has seen clicked.
    study_file = write_study(
        tmp_path, CLICKS, split={"period": "12h"}, evaluation={"objective": "natural/recall@5"}, methods=methods
    )
    feed_log(users=300).write_csv(tmp_path / "log.csv")
    outcome = run_study(study_file)

    recall = {name: evaluation.objective(outcome.dataset) for name, evaluation in outcome.test.items()}
    assert recall["blend"] > recall["trending"] > 3 * recall["popularity"]
    assert "trending" in outcome.test["blend"].model.formula()
    fallback = choose_fallback(study_run_of(study_file).workspace, outcome.dataset)
    assert fallback.half_life in ("1d", "8h", "3h", "1h")


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    """A folder whose workspace several tests of the same log share, so that it is read once."""
    return tmp_path_factory.mktemp("check")


@pytest.mark.parametrize(
    ("split", "phrase_by_kind"),
    [
        ({}, {}),
        ({"holdout": "time"}, {"new items": "no training clicks"}),
        ({"period": "1d"}, {"new items": "before their period"}),
        ({"period": "3h"}, {}),
    ],
)
def test_check_warns_of_a_split_that_hides_or_misses_fresh_items(split, phrase_by_kind, shared_folder):
    findings = prepared(shared_folder, ROWS, CLICKS, split=split).findings
    assert [finding.kind for finding in findings] == list(phrase_by_kind)
    for finding in findings:
        assert phrase_by_kind[finding.kind] in finding.sentence


def test_periods_that_leave_nothing_to_train_on_are_refused(shared_folder):
    with pytest.raises(InputError, match=r'8 periods of "7d" .* no clicks to train on'):
        prepared(shared_folder, ROWS, CLICKS, split={"period": "7d"})


def test_a_periods_views_are_read_once_and_are_not_sent_to_other_processes(outcome):
    period = outcome.dataset.periods["test"][0]
    period.release_views()
    size_without_views = len(pickle.dumps(period))

    view = period.load_views("cpu", ["natural"])["natural"]
    assert period.load_views("cpu")["natural"] is view
    assert len(pickle.dumps(period)) == size_without_views

    period.release_views()
    assert period.load_views("cpu")["natural"] is not view
