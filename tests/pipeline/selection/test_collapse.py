"""A collapsed fit is marked, is no finding, and wins only if nothing else ran."""

from dataclasses import replace

import pytest
import torch

from benchmarks.shared.worlds import world_with
from pipeline.methods.registry import BUILT_IN
from pipeline.report.sections.answers import CANNOT_BE_JUDGED, answer_for_each_method
from pipeline.report.sections.findings import COLLAPSED, find_model_faults
from pipeline.selection.collapse import find_collapsed
from pipeline.simulator.files import write_world
from pipeline.training import FitContext
from tests.planted import checkerboard, model_of, settings_of
from tests.studies import outcome_of, shop_log, study_run_in, study_run_of

pytestmark = pytest.mark.xdist_group("collapse")

METHODS = {
    "ease": {},
    "mf": {"epochs": 20},
    "untrained": {"method": "dice", "epochs": 1, "learning_rate": 1e-12},
    "one-list": {"method": "mf", "epochs": 20, "popularity_penalty": 1000.0},
    "blend": {},
}


@pytest.fixture(scope="module")
def study_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop_log(users=300, items=200).write_csv(folder / "log.csv")
    return study_run_in(folder, {"like": "rating >= 4"}, methods=METHODS)


@pytest.fixture(scope="module")
def outcome(study_run):
    return outcome_of(study_run)


def test_only_the_collapsed_fits_are_marked_and_they_keep_their_status(outcome):
    statuses = {status["method"]: status for status in outcome.leaderboard.statuses}
    assert {status["status"] for status in statuses.values()} == {"ok"}
    assert [name for name, status in statuses.items() if "collapsed" in (status["reason"] or "")] == [
        "untrained",
        "one-list",
    ]
    assert "near chance" in statuses["untrained"]["reason"]
    assert COLLAPSED in [finding.kind for finding in find_model_faults(outcome)]


def test_a_collapsed_method_gets_no_verdict_and_joins_no_blend(outcome):
    (answers,) = answer_for_each_method(outcome, [])
    assert answers.best_model.word == CANNOT_BE_JUDGED
    assert answers.controls is None
    assert "%" not in " ".join(answers.best_model.evidence)
    assert {pair.outcome for pair in outcome.comparisons.methods if pair.method == "untrained"} == {"cannot be judged"}
    assert not outcome.test["blend"].model.uses("untrained")


def test_a_collapsed_fit_wins_only_if_nothing_else_ran(study_run):
    assert outcome_of(study_run, ["untrained"]).winner.name.startswith("untrained")
    assert outcome_of(study_run, ["untrained", "popularity"]).winner.name == "popularity"


def test_a_personal_fit_that_lists_what_is_popular_has_collapsed_and_popularity_has_not(tmp_path):
    shop_log(users=300, items=200).write_csv(tmp_path / "log.csv")
    methods = {"popularity": {}, "crowd": {"method": "mf", "epochs": 20, "row_penalty": 100.0}}
    outcome = outcome_of(study_run_in(tmp_path, methods=methods))
    assert outcome.leaderboard.collapsed == {"crowd": "it gives nearly everyone the same list"}


def with_logged_accuracy_of(evaluation, other):
    """Return the evaluation with another's figures, except for those on random rows and the breadth of its lists."""
    results = []
    for row in evaluation.stage.record.results:
        is_kept = row["view"] == "randomised" or row["metric"].startswith("gini")
        results.append(row if is_kept else other.find(row["view"], row["metric"]))
    record = evaluation.stage.record.model_copy(update={"results": results})
    return replace(evaluation, stage=replace(evaluation.stage, record=record))


def test_a_correction_that_does_well_only_on_random_rows_has_collapsed_only_if_its_fit_learnt_nothing(tmp_path):
    study = write_world(world_with("clickbait", 1), tmp_path)
    study_run = study_run_of(study, ["methods.cr={strength=1.0, epochs=15}"])
    outcome = outcome_of(study_run, ["random", "ease", "cr"])
    models = outcome.leaderboard.validation
    corrected = with_logged_accuracy_of(models["cr"], models["random"])

    def collapsed_beside(uncorrected):
        return set(find_collapsed(study_run.workspace, outcome.dataset, [models["ease"], corrected, uncorrected]))

    assert collapsed_beside(models["cr-te"]) == set()
    assert collapsed_beside(with_logged_accuracy_of(models["cr-te"], models["random"])) == {"cr", "cr-te"}


@pytest.mark.parametrize("name", ["mmgcn", "cr", "hcr"])
def test_a_graph_network_that_gives_one_list_is_still_warming_up_but_not_for_ever(name, monkeypatch):
    data, _ = checkerboard()
    model = model_of(name, data, patience=2)
    assert not model.is_warming_up(1)

    vectors = model.graph.embed()
    alike = vectors._replace(users=torch.ones_like(vectors.users))
    monkeypatch.setattr(model.graph, "embed", lambda: alike)
    assert model.is_warming_up(6)
    assert not model.is_warming_up(7)


def test_early_stopping_keeps_no_epoch_of_the_warm_up(monkeypatch):
    data, _ = checkerboard()
    monkeypatch.setattr(type(model_of("mmgcn", data)), "is_warming_up", lambda _, epochs_done: epochs_done <= 4)
    figures = iter([0.3, 0.9, 0.3, 0.3, 0.4, 0.5, 0.4, 0.4, 1.0])
    context = FitContext(validator=lambda _: next(figures))
    assert BUILT_IN["mmgcn"].fit(data, settings_of("mmgcn", patience=2), context).chosen["epochs"] == 6
