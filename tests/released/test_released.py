"""What users stored and wrote with commit f7dca95 still works. `store.py` made the archive."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import polars as pl
import pytest

import recause
from data_contracts import schemas, store
from pipeline.fitting.recipe import Recipe
from pipeline.methods.registry import Methods
from tests.released.store import RULES

pytestmark = pytest.mark.xdist_group("released")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("f7dca95.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def expected(unpacked, tmp_path, monkeypatch):
    """The release's own answers, with a copy of its files as the working folder."""
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def roughly(row):
    """Another processor rounds the scores differently."""
    return row | {key: pytest.approx(row[key], abs=1e-4) for key in ("score", "parts") if key in row}


def with_keys_of(rows, expected_rows):
    """Later releases may add keys to a row."""
    return [{key: row[key] for key in old} for row, old in zip(rows, expected_rows, strict=True)]


@pytest.mark.parametrize("rule", RULES)
def test_a_registered_model_gives_the_same_lists(rule, expected):
    model = recause.load_model(rule)
    for request, rows in expected[rule]["answers"]:
        assert with_keys_of(model.recommend(**request), rows) == list(map(roughly, rows))


def test_its_models_say_that_a_history_or_a_refresh_needs_a_new_run(expected):
    for rule in RULES:
        with pytest.raises(recause.InputError, match="needs a new run before it can use a history"):
            recause.load_model(rule).recommend(["u4"], history=["003"])
        assert len(recause.load_model(rule).recommend(k=3, similar_to="003")) == 3
    with pytest.raises(recause.InputError, match="needs a new run before it can be refreshed"):
        recause.refresh("Dot.toml")


def test_mlflow_loads_every_registered_model_from_the_moved_workspace(expected, tmp_path, monkeypatch):
    recause.load_model("Dot")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/workspace/mlflow.db")
    for rule in RULES:
        request, rows = expected[rule]["answers"][0]
        model = mlflow.pyfunc.load_model(f"models:/{rule}@champion")
        answer = model.predict(pd.DataFrame({"user_id": request["users"]}), params={"k": request["k"]})
        assert answer.to_dict("records") == list(map(roughly, rows))


def test_the_study_files_of_its_manual_load(expected):
    for folder, log in (("KuaiRand-Pure", "log_standard.csv"), ("ml-latest-small", "ratings.csv")):
        Path("manual/data", folder).mkdir(parents=True)
        Path("manual/data", folder, log).touch()
    names = [recause.load_study(path).name for path in sorted(Path("manual").glob("*.toml"))]
    assert names == ["kuairand", "movielens", "shop", "shop", "shop", "shop"]


def test_its_tables_of_views_open(expected):
    for schema, pattern in ((schemas.VIEW_ROWS, "split/*/test.parquet"), (schemas.PER_USER, "*/*/per_user.parquet")):
        path = next(Path("workspace/stages").glob(pattern))
        assert store.read(schema, path).rows() == pl.read_parquet(path).rows()


@pytest.mark.usefixtures("with_prefect")
@pytest.mark.parametrize("rule", ["Blend", "ItemToItem", "Reranked", "Interests"])
def test_the_next_run_carries_on_from_its_champion(rule, expected):
    Path("next-day.csv").rename("day2.csv")
    # Validation has a dozen clicks here, so its figure swings from one day to the next.
    summary = recause.run(recause.load_study(f"{rule}.toml", ["promotion.max_drop=1"]), methods=["popularity"])
    assert [(row["method"], row["status"]) for row in summary["methods"]] == [
        ("popularity", "ok"),
        (expected[rule]["method"], "ok"),
    ]
    assert (summary["champion"]["version"], summary["champion"]["promoted"]) == (2, True)
    request, rows = expected[rule]["answers"][0]
    assert with_keys_of(recause.load_model(rule, version=1).recommend(**request), rows) == list(map(roughly, rows))


@pytest.mark.usefixtures("with_prefect")
def test_its_stage_folders_open_and_its_own_study_still_holds_its_recipe(expected):
    summary = recause.run("Blend.toml")
    assert [row["method"] for row in summary["methods"]][:4] == list(RULES["Blend"][1])
    assert (summary["champion"]["reason"], summary["data"]["users"]) == (
        "the champion's recipe is still the best on validation",
        40,
    )


@pytest.mark.usefixtures("with_prefect")
@pytest.mark.slow
def test_the_program_and_the_plug_in_of_its_python_page_run_unchanged(expected, tmp_path):
    (package := Path("my_package-1.0.dist-info")).mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[recause.methods]\nplain = my_package:PLAIN\n")
    shutil.copy("Dot.toml", "study.toml")
    then = "assert [row['source'] for row in rows] == ['model'] * 5\n"
    then += "summary = recause.run('ItemScores.toml', methods=['plain'], workspace='new')\n"
    then += "assert summary['champion']['method'] == 'plain'\n"
    then += "model = recause.load_model('ItemScores', workspace='new')\n"
    then += "assert len(model.recommend(['u4'], 5)) == 5\n"
    then += "assert model.recommend(history=['004'])[0]['source'] == 'model'\n"
    program = Path("program.py").read_text(encoding="utf-8") + then
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_stored_recipe_still_means_its_old_model():
    def ingredient(method, **settings):
        return {"label": method, "method": method, "settings": settings, "reading": "", "weight": 1.0}

    ingredients = [ingredient("cr", gate_penalty=0.2), ingredient("cwmi"), ingredient("dice", down="half")]
    stored = json.dumps({"format": 1, "name": "blend", "ingredients": ingredients, "blend_penalty": 0.0})
    cr, cwmi, dice = (each.settings for each in Recipe.model_validate_json(stored).with_defaults(Methods()).ingredients)
    assert (cr["direct_effect"], cr["strength"], cr["gate_penalty"]) == ("personal", 1, 0.2)
    assert (cwmi["ids"], cwmi["item_bias"], dice["down"], dice["signal"]) == (False, False, "half", "click")


def test_a_plug_in_keeps_a_name_that_has_since_been_built_in(tmp_path):
    (package := tmp_path / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[recause.methods]\ncontent = mine:MINE\n")
    (tmp_path / "mine.py").write_text("import recause\nMINE = recause.Method('content', recause.MethodSettings, print)")
    program = "from pipeline.methods.registry import Methods; assert Methods().find('content').fit is print"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
