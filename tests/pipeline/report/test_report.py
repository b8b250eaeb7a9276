import shutil

import polars as pl
import pytest

from benchmarks.common import compare
from pipeline.report.page import FILE_NAME, write_report
from pipeline.simulator import media
from pipeline.simulator.files import write_world
from pipeline.simulator.world import Population, World
from tests.browser import browser
from tests.studies import job_of, write_study

pytestmark = pytest.mark.xdist_group("report")

TITLE = '<script>document.title = "ran"</script><img src="leak.png">'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a log without a randomised part, whose items all have a hostile title and a picture."""
    folder, world = tmp_path_factory.mktemp("report"), World(users=150, items=40, clickbait=1)
    write_world(world, folder)
    media.draw_images(Population.draw(world), folder / "images")
    pl.read_parquet(folder / "items.parquet").with_columns(name=pl.lit(TITLE)).write_parquet(folder / "named.parquet")
    study = write_study(
        folder,
        {"user": "user_id", "item": "item_id", "slate": "slate", "click": "click = 1", "like": '"like" = 1'},
        items={"path": "named.parquet", "id": "item_id", "title": "name"},
        features={
            "look": {"kind": "vector", "column": "image", "role": "exposure"},
            "picture": {"kind": "image", "files": "images/{id}.png", "role": "exposure"},
        },
        methods={"popularity": {}, "ease": {}, "causalrec": {"feature": "look", "epochs": 3}, "cr": {}, "blend": {}},
    )
    stage = write_report(job_of(study), compare(study)[0])
    return stage.folder / FILE_NAME


def test_without_a_randomised_log_it_says_what_cannot_be_judged_and_how_to_get_one(report):
    html = report.read_text(encoding="utf-8")
    assert "Logged data cannot judge causalrec against causalrec-te" in html
    assert "[randomised_log]" in html
    assert "needs a content feature" in html


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
@pytest.mark.parametrize("width", [1280, 380])
def test_in_a_browser_it_draws_offline_and_titles_stay_text(report, width):
    with browser(width) as page:
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(report.as_uri(), wait_until="networkidle")

        assert (requests, complaints) == ([report.as_uri()], [])
        assert page.locator("h2").first.inner_text() == "Verdict"
        charts = page.locator("figure svg").all()
        assert len(charts) == 4
        assert all(chart.bounding_box()["height"] > 100 and chart.locator("path").count() > 3 for chart in charts)
        assert page.locator(".cards li").first.inner_text() == TITLE
        assert page.locator("script").count() == 0
        assert page.locator(".cards img").first.evaluate("image => image.naturalWidth") == 96
        assert page.evaluate("document.documentElement.scrollWidth") <= width
