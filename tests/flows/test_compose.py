"""The commands of the Dockerfile and the Compose file, run as processes. Only addresses and folders are changed."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.flows.processes import answers, environment, free_port, kill, recause, shop_in, until
from tests.stores import PASSWORD
from tests.test_packaging import PYPROJECT

ROOT = Path(__file__).parents[2]
COMPOSE = (ROOT / "compose.yaml").read_text(encoding="utf-8")
DOCKERFILE = (ROOT / "Dockerfile").read_text(encoding="utf-8")


def test_the_image_gets_all_that_the_wheel_needs_and_runs_as_an_ordinary_user():
    copied = {name for line in re.findall(r"(?m)^COPY (.+) ", DOCKERFILE) for name in line.split()}
    needed = {*PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], PYPROJECT["project"]["readme"]}
    assert needed < copied == set(re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text(encoding="utf-8")))
    assert re.findall(r"(?m)^USER (.+)", DOCKERFILE) == ["1000"]


def test_prefect_copies_its_ui_to_a_folder_of_that_user():
    owned = re.search(r"(?m)chown recause (.+)$", DOCKERFILE)[1].split()
    settings = yaml.safe_load(COMPOSE)["services"]["prefect"]["environment"]
    assert Path(settings["PREFECT_UI_STATIC_DIRECTORY"]).parent.as_posix() in owned


@contextmanager
def started(command, folder, settings):
    """With nothing of this environment but its PATH."""
    variables = {"PATH": environment()["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT)} | settings
    with (folder / "output.log").open("ab") as output:
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill(process)


@pytest.mark.slow
def test_the_teams_set_up_trains_refreshes_beside_the_run_and_serves(postgres_server, monkeypatch, tmp_path):
    ports = {port: free_port() for port in ("5000", "4200", "8000")}
    mlflow, prefect = (postgres_server.new_database(monkeypatch).url.partition("@")[2] for _ in range(2))
    changes = {"postgres:5432/mlflow": mlflow, "postgres:5432/prefect": prefect, "//recause:": "//shop:"}
    changes |= {"${DATABASE_PASSWORD}": PASSWORD, "//mlflow:": "//127.0.0.1:", "//prefect:": "//127.0.0.1:"}
    changes |= dict.fromkeys(re.findall(r"\$\{PREFECT_PASSWORD.*?\}", COMPOSE), "open-sesame")
    changes |= {
        "0.0.0.0": "127.0.0.1",
        **ports,
        **{f" /{name}": f" {tmp_path}/{name}" for name in ("study", "served", "mlartifacts", "data")},
    }

    def here(text):
        return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)

    services = yaml.safe_load(here(COMPOSE))["services"]
    health, command = (json.loads(each) for each in re.findall(r"CMD (\[.+)", here(DOCKERFILE)))
    of_image = dict(each.split("=") for each in re.findall(r"(?m)^ENV (.+)", DOCKERFILE)[0].split())
    shop_in(tmp_path / "study", methods={"ease": {}})
    with ExitStack() as stack:

        def start(name, **given):
            (folder := tmp_path / name).mkdir()
            words = shlex.split(services[name]["command"]) if "command" in services[name] else command
            return stack.enter_context(started(words, folder, of_image | services[name]["environment"] | given))

        addresses = services["schedule"]["environment"]
        api = addresses["PREFECT_API_URL"]
        mlflow_server, prefect_server = start("mlflow"), start("prefect")
        until(lambda: answers(f"{addresses['MLFLOW_TRACKING_URI']}/health"), mlflow_server)
        until(lambda: answers(f"{api}/health"), prefect_server)

        assert list((tmp_path / "data").glob("prefect-ui/*/index.html"))

        from_a_page = {"Origin": "http://elsewhere.invalid"}
        refused = httpx.post(f"{api}/flow_runs/filter", headers=from_a_page, trust_env=False)
        assert refused.status_code == 401
        assert "access-control-allow-origin" not in refused.headers

        admin = stack.enter_context(httpx.Client(base_url=api, auth=("admin", "open-sesame"), trust_env=False))
        schedule = start("schedule")
        until(lambda: admin.get("/deployments/name/recause-refresh/shop").is_success, schedule)
        assert recause(tmp_path, "trigger", "shop", "--wait", **addresses)["summary"]["champion"]["promoted"]

        server = start("server", STUDY="shop", RECAUSE_TOKEN="sesame")
        endless = "--methods", "mf", "--set", "methods.mf.epochs=1000000", "--set", "methods.mf.patience=1000000"
        runs = [recause(tmp_path, "trigger", "shop", *endless, **addresses)["id"] for _ in range(2)]
        (tmp_path / "study" / "day2.csv").write_text("user,item,time,rating\nu1,002,1700000030,5\n")
        assert recause(tmp_path, "trigger", "shop", "--refresh", "--wait", **addresses)["summary"]["champion"][
            "promoted"
        ]
        states = (admin.get(f"/flow_runs/{run}").json() for run in runs)
        assert sorted(each["state_type"] for each in states) == ["RUNNING", "SCHEDULED"]

        until(lambda: subprocess.run(health, env=environment(), capture_output=True).returncode == 0, server)
        ask = {"url": f"http://127.0.0.1:{ports['8000']}/recommend", "json": {"user_id": "u1"}, "trust_env": False}
        until(lambda: httpx.post(**ask, headers={"Authorization": "Bearer sesame"}).json()["version"] == 2, server, 60)
        until(lambda: list((tmp_path / "served").glob("*.parquet")), server, 60)
