import shutil

import polars as pl
import pytest

from benchmarks.common import outcome_of
from pipeline.fitting.recipe import Incumbent
from pipeline.report.page import write_final_page, write_report
from pipeline.report.standing import Standing, Version
from pipeline.simulator import media
from pipeline.simulator.files import write_world
from pipeline.simulator.world import Population, World
from tests.browser import browser, layout_faults
from tests.studies import job_of, write_study

pytestmark = [
    pytest.mark.xdist_group("report"),
    pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH"),
]

TITLE = '<script>document.title = "ran"</script><img src="leak.png">'
METHODS = {
    **{"popularity": {}, "ease": {}, "causalrec": {"feature": "look", "epochs": 3}, "cr": {}, "blend": {}},
    "a-wild-method-with-a-label-that-is-as-long-as-a-label-may-be": {"method": "dice", "learning_rate": 1e30},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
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
        methods=METHODS,
        evaluation={"objective": "slate/auc"},
    )
    return job_of(study)


def record_of(outcome):
    value = outcome.leaderboard.validation[outcome.winner.name].objective(outcome.dataset)
    clicks = outcome.dataset.log.record.data.clicks
    return Incumbent(recipe=outcome.winner.recipe, clicks=clicks, objective=str(outcome.dataset.objective), value=value)


def page_of(job, folder, methods=None, previous=None):
    """The report of a run, after one whose champion has the record `previous`."""
    outcome = outcome_of(job, methods, previous)
    new, reason = Version(2 if previous else 1, record_of(outcome)), outcome.choice.hold or outcome.choice.reason
    standing = Standing(new, previous and Version(1, previous), 1 if outcome.choice.hold else new.number, reason)
    return write_final_page(write_report(job, outcome), standing, folder)


@pytest.fixture(scope="module")
def page():
    with browser(390) as page:
        yield page


def test_it_draws_offline_and_titles_stay_text(job, page, tmp_path):
    report, requests, complaints = page_of(job, tmp_path), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.goto(report.as_uri(), wait_until="networkidle")

    assert (requests, complaints) == ([report.as_uri()], [])
    charts = page.locator("figure svg").all()
    assert len(charts) == 4
    assert all(chart.bounding_box()["height"] > 100 and chart.locator("path").count() > 3 for chart in charts)
    assert page.locator(".cards li").first.inner_text() == TITLE
    assert page.locator("script").count() == 0
    assert page.locator(".cards img").first.evaluate("image => image.naturalWidth") == 96
    links = [link.get_attribute("href") for link in page.locator("nav a").all()]
    assert links == [f"#{heading.get_attribute('id')}" for heading in page.locator("h2[id]").all()]
    assert all(board.locator("tr.chance").count() == 1 for board in page.locator("table.board").all())


def test_the_clickbait_table_counts_what_the_log_holds(job, page, tmp_path):
    page.goto(page_of(job, tmp_path).as_uri())
    clicks, rows = pl.read_csv(job.study.folder / "log.csv").filter(click=1), page.locator("#clickbait tr").all()[1:]
    assert rows
    for row in rows:
        item, _, count, users, _, liked = (cell.strip() for cell in row.locator("td").all_inner_texts())
        own = clicks.filter(item_id=item)
        assert (int(count), int(users)) == (len(own), own["user_id"].n_unique())
        assert float(liked.rstrip("%")) == pytest.approx(100 * own["like"].mean(), abs=0.5)


@pytest.mark.parametrize(
    ("methods", "previous", "phrases"),
    [
        (
            None,
            None,
            ["live now as version 1", "the first run", "Failed the loss is not finite", "Not run needs a content"],
        ),
        (["ease"], None, ["The best model, ease,", "best other baseline", "no causal method"]),
        (["ease"], {"clicks": 100}, ["live now as version 2", "from 100 clicks", "changed from popularity to ease"]),
        (["ease"], {"clicks": 10**6}, ["Decision: Hold", "version 1 is still served, because the data shrank"]),
    ],
    ids=["a failed method", "a baseline winner", "a second version", "a held promotion"],
)
def test_the_first_screen_says_what_happened_and_the_page_reads_well(methods, previous, phrases, job, page, tmp_path):
    previous = previous and record_of(outcome_of(job, ["popularity"])).but(**previous)
    page.goto(page_of(job, tmp_path, methods, previous).as_uri())
    top = " ".join(page.locator("main").inner_text().partition("Contents")[0].split())
    assert [phrase for phrase in phrases if phrase not in top] == []
    assert page.locator("#decision > p").count() == 5
    for width, scheme in ((1280, "light"), (720, "dark"), (390, "light"), (390, "dark")):
        page.set_viewport_size({"width": width, "height": 844})
        page.emulate_media(color_scheme=scheme)
        assert layout_faults(page, scheme) == []
        box = page.locator("#decision").bounding_box()
        assert box["y"] + box["height"] < 844


def test_the_layout_check_finds_a_wide_table_and_dark_text_on_a_dark_page(page):
    page.set_viewport_size({"width": 390, "height": 844})
    page.set_content('<body style="background: #111"><table><td style="min-width: 500px; color: #222">wide</table>')
    assert {fault.partition(":")[0] for fault in layout_faults(page, "light")} == {"cut off", "faint", "scheme"}
