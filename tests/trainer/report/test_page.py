"""The page that the report's command writes, in a real browser."""

import json
import subprocess
import sys

import pytest
from selenium.webdriver.support.ui import Select, WebDriverWait

from tests.support.browser import chromium
from tests.support.runs import HOSTILE, write_run

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def page():
    with chromium() as page:
        yield page


@pytest.fixture
def show(page, tmp_path):
    def show(*runs):
        command = [sys.executable, "-m", "trainer.report", *runs]
        path = subprocess.check_output(command, cwd=tmp_path, text=True).strip()
        page.get(f"file://{path}")
        WebDriverWait(page, 60).until(lambda _: texts(".main-svg"))

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return page.execute_script(script, selector)

    show.texts = texts
    yield show
    assert not [entry for entry in page.get_log("browser") if entry["level"] == "SEVERE"]


def test_text_stays_text_and_the_filters_and_following_work(show, page, tmp_path):
    def choose(name, value):
        Select(page.find_element("name", name)).select_by_value(value)

    show(write_run(tmp_path / "run", 4))
    page.execute_script("Plotly.Fx.hover(document.querySelector('.plot'), {xval: 2})")
    WebDriverWait(page, 60).until(lambda _: show.texts(".hoverlayer text"))
    assert page.title == "run" and not show.texts("main img, main script, main svg a")
    assert show.texts("#rewards h3") == [HOSTILE, "acc"] and HOSTILE in show.texts(".response pre")[0]
    assert set(show.texts(".inserted")) == {"RESULT"} and len(show.texts(".response")) == 24
    assert "Most responses are truncated (first at step 3" in show.texts(".warning")[0]
    choose("step", "2")
    choose("source", "source 1")
    assert (show.texts(".group .prompt"), show.texts(".score")) == (["prompt 1"], ["0", "1", "2"])
    choose("reason", "completed")
    page.find_element("name", "high").send_keys("1")
    assert show.texts(".score") == ["1"]
    choose("source", "")
    page.execute_script("document.querySelector('.group button').click()")
    assert show.texts(".group h3") == [f"Step {step}" for step in (1, 2, 3, 4)]
    assert len(set(show.texts(".group .prompt"))) == 1


def test_a_comparison_shows_both_curves_and_the_keys_that_differ(show, page, tmp_path):
    show(write_run(tmp_path / "a/run", 3), write_run(tmp_path / "b/run", 5, rate=0.5))
    assert show.texts(".differences th, .differences td") == ["Key", "a/run", "b/run", "actor.lr", "1e-05", "0.5"]
    assert page.execute_script("return document.querySelector('.plot').data.map(line => line.x.length)") == [3, 5]


def test_a_long_run_gives_a_small_page_that_says_what_it_holds_and_fits_a_phone(show, page, tmp_path):
    page.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    )
    show(run := write_run(tmp_path / "run", 2000, prompts=10, samples=5, words=200))
    assert "of the 2,000 steps in dumps" in show.texts("#sampled")[0]
    assert (run / "report.html").stat().st_size < 10e6
    assert page.execute_script("return document.documentElement.scrollWidth") <= 380
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_each_source_has_a_headline_and_a_reward_that_only_repeats_the_score_has_no_chart(show, tmp_path):
    run = write_run(tmp_path / "run", 1)
    data = {f"val-core/{source}/acc/mean@1": 0.5 for source in "ab"}
    data |= {"val-aux/a/score/mean@1": 2, "val-aux/a/reward/mean@1": 2}
    (run / "metrics.jsonl").write_text(json.dumps({"step": 0, "data": data}) + "\n")
    show(run)
    assert show.texts("#headlines span") == [f"Validation, {source}/acc/mean@1" for source in "ab"]
    assert show.texts("#rewards h3") == ["score", "acc"]
