"""Schedules, crashes, rival runs and a cluster, each in real processes."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import polars as pl
import pytest

from flows.mlflow.registry import open_registry
from tests.browser import assert_reads_well, browser
from tests.flows.processes import METHODS, answers, environment, free_port, kill, recause, running, shop_in, until
from tests.studies import shop_log

pytestmark = pytest.mark.slow

# Prefect's own server starts in the tests that do not ask for `with_prefect`.
STUDY = {
    "methods": METHODS | {"mean-history": {"epochs": 2}, "blend": {}},
    "features": {"stock": {"kind": "tags", "column": "stock"}},
    "tuning": {"trials": 2},
}


def outcome(folder, summary):
    lists = recause(folder, "recommend", "shop", "--all")
    return summary["results"], summary["champion"]["method"], summary["champion"]["version"], lists


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, prefect_url):
    folder = tmp_path_factory.mktemp("unbroken")
    return outcome(
        folder, recause(folder, "run", shop_in(folder, **STUDY), PREFECT_API_URL=prefect_url, PYTHONHASHSEED="1")
    )


@pytest.mark.xdist_group("against an unbroken run")
def test_a_run_killed_in_each_stage_resumes_to_the_results_of_an_unbroken_one(unbroken, with_prefect, tmp_path):
    study, workspace = shop_in(tmp_path, **STUDY), tmp_path / "workspace"
    kinds = [
        "ingest",
        "tables",
        "split",
        "graph",
        "features",
        "trial",
        "train",
        "validation",
        "blend",
        "test",
        "per_user",
        "refit",
        "model",
        "report",
    ]
    for sign in [
        # Not only `.partial`, since a short stage could come and go between two looks.
        *(f"stages/{kind}/*" for kind in kinds),
        "mlartifacts/**/report.html",
        "mlartifacts/**/MLmodel",
    ]:
        with running(tmp_path, "recause", "run", study) as run:
            until(lambda sign=sign: any(workspace.glob(sign)), run, pause=0.001)
            kill(run)
    assert outcome(tmp_path, recause(tmp_path, "run", study, PYTHONHASHSEED="2")) == unbroken
    runs = open_registry("shop", workspace).client.search_runs(["1"], "attributes.run_name LIKE 'shop %'")
    assert [run.info.status for run in runs] == ["FINISHED"] + ["FAILED"] * (len(kinds) + 2)


@pytest.mark.xdist_group("against an unbroken run")
def test_two_dask_workers_give_the_results_of_one_process(unbroken, with_prefect, tmp_path):
    summary = recause(tmp_path, "run", shop_in(tmp_path, **STUDY), "--dask", "local")
    assert outcome(tmp_path, summary) == unbroken


def test_two_runs_at_once_damage_nothing(tmp_path):
    study = shop_in(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: recause(tmp_path, "run", study), range(2))
    assert first["results"] == second["results"]
    assert {first["champion"]["promoted"], second["champion"]["promoted"]} == {True, False}
    assert len(open_registry("shop", tmp_path / "workspace").versions()) == 1


def test_a_cron_tick_and_a_trigger_each_end_in_a_registered_version(tmp_path):
    study, workspace = shop_in(tmp_path), tmp_path / "workspace"
    (tmp_path / "flows.py").write_text("raise RuntimeError('this is the user\\'s own module')")
    with running(tmp_path, "recause", "schedule", study, "--cron", "* * * * *", "--port", free_port()) as schedule:
        ticked = until(lambda: next(workspace.glob("runs/shop/run-*/summary.json"), None), schedule)
        assert json.loads(ticked.read_text())["champion"]["version"] == 1
        schedule.terminate()
        assert schedule.wait(120) == 0

    shop_log(seed=2).head(40).write_csv(tmp_path / "day2.csv")
    (address := workspace / "schedules" / "shop.json").unlink()
    with running(tmp_path, "recause", "schedule", study, "--port", free_port()) as schedule:
        api = json.loads(until(lambda: address.exists() and address.read_text(), schedule))["api"]
        deployment = f"{api}/deployments/name/recause/shop"
        until(lambda: not httpx.get(deployment, trust_env=False).json()["schedules"], schedule)
        run = recause(tmp_path, "trigger", "shop", "--methods", "ease", "--set", "evaluation.k=[7]", "--wait")
        logs = httpx.post(f"{api}/logs/filter", json={"logs": {"flow_run_id": {"any_": [run["id"]]}}}, trust_env=False)
        assert "ease has balanced/ndcg@20" in logs.text
        failed = [sys.executable, "-m", "recause", "trigger", "shop", "--methods", "dcie", "--wait"]
        assert subprocess.run(failed, cwd=tmp_path, env=environment(), capture_output=True, check=False).returncode == 1
        printed = max(tmp_path.glob("recause-*.log"))
        until(lambda: re.search(r"ended as Failed: .*Unknown method 'dcie'", printed.read_text()), schedule, 30)
    assert printed.read_text().count(f"The run {run['name']} ended as Completed: ease is version 2") == 1
    assert run["state"] == "Completed"
    summaries = [json.loads(path.read_text()) for path in workspace.glob("runs/shop/run-*/summary.json")]
    (triggered,) = (each for each in summaries if any(row["metric"] == "ndcg@7" for row in each["results"]))
    assert run["summary"] == triggered
    assert triggered["champion"]["version"] == int(open_registry("shop", workspace).champion().version) == 2


def test_a_refresh_runs_on_its_own_cron_and_when_it_is_triggered(tmp_path):
    study, workspace = shop_in(tmp_path), tmp_path / "workspace"
    recause(tmp_path, "run", study)
    shop_log(seed=2).head(40).write_csv(tmp_path / "day2.csv")
    with running(
        tmp_path, "recause", "schedule", study, "--refresh-cron", "* * * * *", "--port", free_port()
    ) as schedule:
        printed = next(tmp_path.glob("recause-*.log"))
        until(
            lambda: "is version 2 of 'shop'; now the champion (a refresh of version 1)" in printed.read_text(), schedule
        )
        summary = recause(tmp_path, "trigger", "shop", "--refresh", "--wait")["summary"]
    assert (summary["trained_version"], summary["champion"]["version"]) == (1, 2)
    assert len(list(workspace.glob("runs/shop/run-*"))) == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_the_addresses_that_ui_prints_open_on_the_runs_the_registry_and_the_graph(tmp_path):
    recause(tmp_path, "run", shop_in(tmp_path))
    ports = free_port(), free_port()
    with running(tmp_path, "recause", "ui", "--mlflow-port", ports[0], "--port", ports[1]) as ui, browser() as page:
        printed = next(tmp_path.glob("recause-*.log"))
        until(lambda: "Ctrl-C" in printed.read_text(), ui)
        assert f"point at http://127.0.0.1:5000, and not here. Put http://127.0.0.1:{ports[0]} " in printed.read_text()
        runs, registry, prefect = re.findall(r": (http://\S+)", printed.read_text())
        for address, text in ((runs, "shop 20"), (registry, "champion"), (prefect, "shop 20")):
            page.goto(address)
            page.get_by_text(text).first.wait_for(timeout=60_000)

        api = f"http://127.0.0.1:{ports[1]}/api"
        (run,) = httpx.post(f"{api}/flow_runs/filter", trust_env=False).json()
        nodes = dict(httpx.get(f"{api}/flow_runs/{run['id']}/graph-v2", trust_env=False).json()["nodes"]).values()
        assert [node["label"] for node in nodes if not node["parents"]] == ["ingest"]
        assert [node["label"] for node in nodes if not node["children"]] == ["register"]
        assert {node["state_type"] for node in nodes} == {"COMPLETED"}
        ui.terminate()
        assert ui.wait(120) == 0
    assert not any(answers(f"http://127.0.0.1:{port}/") for port in ports)


def test_the_demo_of_one_bias_finds_it_alone_and_its_method_beats_its_control(tmp_path):
    summary = recause(tmp_path, "demo", "--bias", "clickbait")
    assert summary["name"] == "demo-clickbait"
    assert [bias["bias"] for bias in summary["biases"] if bias["status"] == "present"] == ["clickbait"]
    (control,) = [row for row in summary["comparisons"] if row["kind"] == "control"]
    assert (control["method"], control["against"], control["outcome"]) == ("cr", "mmgcn-frozen", "better")


@pytest.mark.xdist_group("demo")
def test_the_demo_runs_every_causal_method_and_its_champion_beats_mf_and_ease_on_the_truth(demo):
    folder, summary = demo
    # A CPU leaves `sasrec` out of a log like this one, and the race stops `two-tower`, which is nobody's control.
    unfinished = {row["method"]: row["status"] for row in summary["methods"] if row["status"] != "ok"}
    assert unfinished.items() <= {"sasrec": "skipped", "two-tower": "skipped"}.items()
    truth = dict(pl.DataFrame(summary["results"]).filter(metric="true_like@20").select("method", "value").rows())
    assert {"dice", "causalrec", "cr", "hcr", "cwmi", "funnel"} <= truth.keys()
    assert not [row["method"] for row in summary["methods"] if "collapsed" in (row["reason"] or "")]
    assert summary["objective"] == "randomised/ndcg@5"
    assert truth[summary["champion"]["method"]] > max(truth["mf"], truth["ease"])
    assert not [warning for warning in summary["warnings"] if "[evaluation]" in warning]
    assert recause(folder, "recommend", "demo", "--user", "u1", "--where", "section <> ''", "--explain")[0]["parts"]
    if shutil.which("chromium"):
        with browser() as page:
            page.goto(Path(summary["report"]).as_uri())
            assert_reads_well(page)
