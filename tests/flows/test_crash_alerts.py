"""A scheduled run that is killed raises one alert, and one that fails by itself raises no second one."""

import httpx
import pytest

from tests.flows.processes import kill, recause, running, shop_in, until

pytestmark = pytest.mark.slow

NAME = "crashing"
ENDLESS = {"mf": {"epochs": 1_000_000, "patience": 1_000_000}}


@pytest.fixture
def api(with_prefect):
    with httpx.Client(base_url=with_prefect, trust_env=False, timeout=60) as client:
        yield client


def test_each_run_that_dies_or_fails_raises_one_alert_across_restarts(webhook, api, tmp_path):
    study = shop_in(tmp_path, name=NAME, methods=ENDLESS, alerts={"notify": "custom-webhook/on-call"})

    def read(run):
        return api.get(f"/flow_runs/{run['id']}").json()

    def events():
        wanted = {"filter": {"resource": {"id": [f"recause.study.{NAME}"]}}}
        return [event["event"] for event in api.post("/events/filter", json=wanted).json()["events"]]

    def start_a_run(schedule):
        run = recause(tmp_path, "trigger", NAME)
        until((tmp_path / "workspace" / "locks" / f"flow-run-{run['id']}.lock").exists, schedule)
        (process,) = (child for child in schedule.children() if child.environ().get("PREFECT__FLOW_RUN_ID"))
        return run, process

    def wait_for_alerts(count, run, schedule):
        until(lambda: len(webhook) >= count and "alerted" in read(run)["tags"], schedule, 120)

    with running(tmp_path, "recause", "schedule", study) as schedule:
        until(lambda: api.get(f"/deployments/name/recause-refresh/{NAME}").is_success, schedule)
        killed, process = start_a_run(schedule)
        process.kill()
        wait_for_alerts(1, killed, schedule)

        # Only the schedule is killed, so its run goes on.
        orphan, process = start_a_run(schedule)
        schedule.kill()
        schedule.wait()

    try:
        with running(tmp_path, "recause", "schedule", study) as schedule:
            # There is no champion to refresh.
            failed = recause(tmp_path, "trigger", NAME, "--refresh")
            printed = max(tmp_path.glob("recause-*.log"))
            until(lambda: f"{failed['name']} ended as Failed" in printed.read_text(), schedule)
            assert read(orphan)["state_type"] == "RUNNING"
            assert len(webhook) == 2

            process.kill()
            wait_for_alerts(3, orphan, schedule)
            until(lambda: len(events()) >= 3, schedule, 60)
    finally:
        kill(process)

    assert f"The run {killed['name']} ended as Crashed" in webhook[0]
    assert "Crashed" not in webhook[1]
    assert f"The run {orphan['name']} ended as Crashed" in webhook[2]
    assert len(webhook) == 3
    assert events() == ["recause.run.failed"] * 3
