"""The race: which fits are stopped, and which are finished whatever they score."""

import logging
from unittest.mock import patch

import polars as pl
import pytest
import torch

from pipeline.fitting.plan import MethodChoice, plan_for_dataset
from pipeline.fitting.recipe import Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.methods import funnel
from pipeline.methods.registry import BUILT_IN
from pipeline.running.effort import choose_raced, stopped_methods_to_finish
from pipeline.running.hurdles import set_hurdles
from pipeline.selection.method_runs import train_method
from pipeline.simulator.files import write_world
from pipeline.simulator.world import World
from pipeline.training.stopping import FitStopped, Hurdle, Race, StoppingRule
from tests.studies import incumbent_of, order_log, outcome_of, ready_to_train, study_run_in, study_run_of

pytestmark = pytest.mark.xdist_group("race")
BY_GRADIENT = {"mf", "mf-penalised", "two-tower", "mf-pnsm", "dice"}


def spec_of(name, **keys):
    return MethodSpec.from_keys(name, BUILT_IN[name], keys)


def hurdle(name, *, is_for_the_lead=False):
    return Hurdle(name, lambda _device: float, 0.1, "ease", 1.1, is_for_the_lead)


def goes_on(hurdles, figures_by_epochs):
    try:
        Race(hurdles, "cpu", lambda scorer: scorer).check_epochs(figures_by_epochs, max(figures_by_epochs))
    except FitStopped:
        return False
    return True


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({1: 0.1}, True),
        ({1: 0.3, 2: 0.3}, False),
        ({1: 0.2, 2: 0.3}, True),
        ({1: 0.5, 2: 0.3}, True),
        ({8: 0.7, 16: 0.72}, False),
        ({8: 0.6, 16: 0.72}, True),
    ],
)
def test_a_fit_goes_on_if_it_is_on_course_for_a_share_of_the_leaders_gain(figures, expected):
    assert goes_on([hurdle("a")], {epochs: {"a": figure} for epochs, figure in figures.items()}) is expected


def test_any_hurdle_will_do_and_one_for_the_lead_is_higher():
    figures = {epochs: {"a": 0.1, "b": 0.5} for epochs in (1, 2)}
    assert goes_on([hurdle("a"), hurdle("b")], figures)
    assert not goes_on([hurdle("a"), hurdle("b", is_for_the_lead=True)], figures)


@pytest.mark.parametrize(
    ("stopped", "owed"),
    [
        (BY_GRADIENT, []),
        ({"mf", "mf-penalised", "mf-pnsm", "two-tower"}, ["mf", "mf-penalised", "mf-pnsm"]),
        ({"mf", "dice"}, ["mf", "dice"]),
    ],
)
def test_a_causal_method_and_its_controls_are_all_stopped_or_all_finished(stopped, owed):
    specs = [spec_of(name) for name in ("mf", "mf-penalised", "two-tower", "mf-pnsm", "dice")]
    assert [spec.label for spec in stopped_methods_to_finish(specs, stopped)] == owed


@pytest.fixture(scope="module")
def feed(tmp_path_factory):
    """A run of a log in which every week has items of its own, which only a method that is counted again can know."""
    folder = tmp_path_factory.mktemp("feed")
    week = (pl.col("time") // (7 * 86_400)).cast(pl.String)
    order_log(users=150).with_columns(item=pl.col("item") + "-" + week).write_csv(folder / "log.csv")
    tables = {"split": {"period": "2d", "periods": 4}, "evaluation": {"objective": "natural/ndcg@10"}}
    return study_run_in(folder, {"time": "time"}, **tables)


def test_the_default_set_stops_what_is_far_behind_and_says_so_as_each_method_ends(feed, caplog):
    with caplog.at_level(logging.INFO, "recause.endings"):
        board = outcome_of(feed).leaderboard
    assert set(board.hopeless) >= {"mf", "mf-pnsm", "dice"}
    assert not set(board.hopeless) & board.validation.keys()
    (reason,) = [status["reason"] for status in board.statuses if status["method"] == "dice"]
    assert "natural/ndcg@10" in reason

    lines = [record.getMessage() for record in caplog.records if record.name == "recause.endings"]
    for label in ("popularity", "dice", "blend"):
        assert len([line for line in lines if f" {label} " in line]) == 1


def test_a_stopped_method_is_finished_if_it_is_named_or_the_champions(feed):
    assert "dice" in outcome_of(feed, ["trending", "dice"]).test
    outcome = outcome_of(feed, incumbent=incumbent_of(Recipe.from_method("mf-pnsm", {}), "natural/ndcg@10"))
    assert {"mf", "mf-pnsm", "dice"} <= outcome.test.keys()


def test_a_fit_that_was_stopped_and_then_finished_is_the_fit_that_was_never_stopped(feed, tmp_path):
    unbeatable = Hurdle("any", lambda _device: lambda _scorer: 0.0, 0.0, "oracle", 1.0)
    scores = []
    for study_run, rules in ((feed, [StoppingRule(hurdles=(unbeatable,))]), (study_run_of_copy(feed, tmp_path), [])):
        dataset = ready_to_train(study_run)
        spec = spec_of("mf", epochs=5)
        for rule in rules:
            assert train_method(study_run.workspace, dataset, spec, rule).hopeless
        (evaluation,) = train_method(study_run.workspace, dataset, spec).evaluations
        scores.append(evaluation.model.components[0].fits[0].record.curves)
    assert scores[0] == scores[1]


def study_run_of_copy(study_run, folder):
    for name in ("study.toml", "log.csv"):
        (folder / name).write_bytes((study_run.workspace.root.parent / name).read_bytes())
    return study_run_of(folder / "study.toml")


@pytest.mark.parametrize(("conformity", "is_raced"), [(0, True), (1, False)])
def test_a_causal_method_is_not_raced_if_the_log_has_its_bias(tmp_path, conformity, is_raced):
    study_run = study_run_of(write_world(World(conformity=conformity), tmp_path))
    dataset = ready_to_train(study_run)
    plan = plan_for_dataset(study_run.study, dataset, MethodChoice())
    raced = choose_raced(study_run.workspace, study_run.study, dataset, plan, required=set())
    assert {"dice" in raced, "mf" in raced, "mf-pnsm" in raced} == {is_raced}
    assert {"funnel" in raced, "funnel-deep-only" in raced} == {False}, "the objective is on a view that is fair to it"
    assert "two-tower" in raced
    assert "cwmi" not in raced, "its study gives it a setting"


@pytest.mark.parametrize(("conformity", "is_raced"), [(0, True), (1, False)])
def test_under_an_objective_on_clicks_the_funnel_is_raced_unless_the_log_has_some_bias(tmp_path, conformity, is_raced):
    study_run = study_run_of(
        write_world(World(conformity=conformity), tmp_path), ["evaluation.objective=natural/ndcg@10"]
    )
    dataset = ready_to_train(study_run)
    plan = plan_for_dataset(study_run.study, dataset, MethodChoice())
    raced = choose_raced(study_run.workspace, study_run.study, dataset, plan, required=set())
    assert {"funnel" in raced, "funnel-deep-only" in raced} == {is_raced}


def test_a_funnel_that_is_far_behind_is_stopped_after_one_trial(tmp_path):
    study_run = study_run_of(write_world(World(users=80, items=40, slates=6), tmp_path))
    unbeatable = Hurdle("any", lambda _device: lambda _scorer: 0.0, 0.0, "oracle", 1.0)
    rule = StoppingRule(hurdles=(unbeatable,))
    with patch.object(funnel, "train_trial_model", wraps=funnel.train_trial_model) as train_trial_model:
        run = train_method(study_run.workspace, ready_to_train(study_run), spec_of("funnel", features=[]), rule)
    assert run.hopeless.startswith("after its first setting")
    assert train_trial_model.call_count == 1


def test_where_repeats_are_listed_there_is_a_race_on_new_items_too(tmp_path):
    order_log(users=150).write_csv(tmp_path / "log.csv")
    evaluation = {"objective": "natural/ndcg@10", "exclude": "none"}
    study_run = study_run_in(tmp_path, {"time": "time"}, split={"period": "7d", "periods": 4}, evaluation=evaluation)
    dataset = ready_to_train(study_run)
    finished = [train_method(study_run.workspace, dataset, spec_of(name)).evaluations[0] for name in ("repeat", "ease")]
    hurdles = set_hurdles(study_run.workspace, dataset, finished)
    assert hurdles.objective.leader == "repeat"
    assert 0 < hurdles.new_items.leaders_figure < hurdles.objective.leaders_figure
    assert hurdles.new_items in hurdles.of(spec_of("dice"))

    view = dataset.periods["validation"][0].load_views("cpu", ["natural"])["natural"]
    (chunk,) = view.without_repeats().chunks()
    had = chunk.query.history.items
    assert not had.contains(chunk.relevant.padded()).any()
    assert not had.contains(chunk.top_items(torch.rand(len(chunk.query), view.snapshot.items), 5)).any()
    assert len(chunk.relevant.values) == len(view.relevant.values) - len(view.repeats.values)
