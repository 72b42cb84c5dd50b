"""The report in a real browser. Opening it takes seconds, so each test goes through several things."""

import subprocess
import sys
from urllib.parse import urlencode

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support.browser import chromium, report_page
from tests.support.runs import HOSTILE, metrics_at, write_evaluation, write_ledger, write_metrics, write_run
from tests.trainer.report.other_objectives import write_distillation_run, write_supervised_run
from trainer.report.build import write_report
from trainer.report.samples import SampleReader

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with report_page(browser) as page:
        yield page


@pytest.fixture
def show(page, tmp_path):
    def show(*runs):
        write_report(runs, tmp_path / "page.html", SampleReader())
        page.open(tmp_path / "page.html")

    return show


def test_text_stays_text_and_the_filters_and_following_work(show, page, tmp_path):
    show(write_run(tmp_path / "run", 4))
    page.hover(page.plot("Validation"))
    assert page.browser.title == "run" and not page.texts("body img, main script, main svg a")
    assert page.texts("#rewards h3") == [HOSTILE, "acc"] and HOSTILE in page.texts(".response pre")[0]
    assert set(page.texts(".inserted")) == {"RESULT"} and len(page.texts(".response")) == 24
    page.choose("step", "2")
    page.choose("source", "source 1")
    assert (page.texts(".group .prompt"), page.texts(".score")) == (["prompt 1"], ["0", "1", "2"])
    page.choose("reason", "completed")
    page.type("high", "1")
    assert page.texts(".score") == ["1"]

    page.press(".group button")
    every_step = [f"Step {step}" for step in (1, 2, 3, 4)]
    assert page.texts(".group h3") == every_step and set(page.texts(".group .prompt")) == {"prompt 1"}
    assert page.texts(".score") == ["0", "1", "2"] * 4
    page.type("text", "?(")
    assert page.texts(".group h3") == every_step and "in 0 of 12 sessions" in page.texts("#sample-count")[0]
    page.type("text", "")
    page.press("#unfollow")
    assert page.texts(".score") == ["1"]

    page.open(f"{tmp_path}/page.html#{urlencode(dict.fromkeys(['text', 'key', 'metric', 'source'], HOSTILE))}")
    page.wait_until(lambda: set(page.texts("#groups mark")) == {HOSTILE})
    assert page.texts("#keys td") == ["name", HOSTILE] and HOSTILE in page.texts("#found h3")[0]
    assert page.browser.title == "run" and not page.texts("body img, main script")


def test_choices_survive_back_and_reload_and_searches_count_and_mark(show, page, tmp_path):
    def view():
        values = [page.browser.find_element("name", name).get_property("value") for name in ("step", "text", "within")]
        return values, page.texts("#sample-count"), page.texts("#groups mark"), page.texts("#keys td")

    show(write_run(tmp_path / "run", 6))
    page.press("#groups .more")
    assert page.browser.switch_to.active_element == page.browser.find_elements("css selector", ".group")[10]
    page.type("text", "PT 1")
    assert page.texts("#sample-count") == ["18 of 36 sessions, in 6 groups."]
    page.choose("within", "response")
    assert not page.texts(".group")
    page.choose("within", "prompt")
    page.choose("step", "3")
    page.type("key", "05 actor")
    assert page.texts("#keys mark") == ["actor", "05"]
    page.type("key", "LR")
    assert (page.texts("#key-count"), page.texts("#keys mark")) == (["1 of 3 keys"], ["lr"])
    page.press("nav a[href='#time']")
    expected = (["3", "PT 1", "prompt"], ["3 of 36 sessions, in 1 group."], ["pt 1"], ["actor.lr", "1e-05"])
    assert view() == expected
    page.browser.get("data:text/html,Another page")
    page.browser.back()
    assert view() == expected
    page.browser.refresh()
    assert view() == expected


def test_any_metric_is_found_by_name_and_read_by_keys_or_pointer(show, page, tmp_path):
    truncated = {3: 0.9, 4: 1.0, 5: 0.9, 9: 0.8, 10: 0.8}
    by_step = {
        step: metrics_at(step, **{"response_length/clip_ratio": truncated.get(step, 0)}) for step in range(1, 15)
    }
    for step, metrics in by_step.items():
        metrics |= {"actor/pg_loss": 1, "actor/lr": 1e-6, "perf/throughput": 9, f"rare/{HOSTILE}": step / 4}
        metrics["reward/uniform_group_ratio"] = 0.75
    show(write_metrics(write_run(tmp_path / "run", 0), by_step))
    assert {"actor/entropy", "actor/pg_loss", "actor/lr", "perf/throughput"} <= set(page.texts(".legend span"))
    for title, steady in [("Learning rate", 1e-6), ("Groups whose", 0.75)]:
        low, high = page.browser.execute_script("return arguments[0].layout.yaxis.range", page.plot(title))
        assert -0.1 * steady < low <= 0 and steady < high <= 2 * steady and high < 1.1
    assert set(page.texts(".xtitle")) == {"step"} and "finish_length" in page.texts("#sessions .note")[0]
    assert page.texts(".warning h3") == ["Most responses are truncated (at steps 4 to 6 and 10 to 11)"]
    assert page.texts(".warning p")[0].startswith("At its worst, at step 5: 93%")
    assert page.texts(".warning code") == ["data.max_response_length=64"]

    suggested = page.browser.execute_script("return [...document.forms[0].metric.list.options].map(own => own.value)")
    assert suggested == sorted(by_step[1])
    page.type("metric", "img RARE")
    assert page.texts("#found h3") == [f"rare/{HOSTILE}"] and page.texts("#found-count")[0].startswith("1 of ")
    ActionChains(page.browser).send_keys(Keys.TAB).perform()
    assert page.texts("#tooltip h3, #tooltip b") == ["Step 14", "3.5"]
    ActionChains(page.browser).send_keys(Keys.HOME, Keys.ARROW_RIGHT).perform()
    assert page.texts("#tooltip h3, #tooltip b") == ["Step 2", "0.5"] and not page.texts("body img")
    ActionChains(page.browser).send_keys(Keys.ESCAPE).perform()
    assert not page.browser.find_element("id", "tooltip").is_displayed()

    page.resize(380, 500)
    plot = page.plot("Stop reasons", block="end")
    page.hover(plot, plot.size["width"] // 2 - 15, 50)
    box = page.browser.execute_script("return document.getElementById('tooltip').getBoundingClientRect()")
    assert page.texts("#tooltip b") == ["90%", "10%"]
    assert 0 <= box["left"] < box["right"] <= 380 and 0 <= box["top"] < box["bottom"] <= 500


def test_a_comparison_shows_both_curves_their_steps_and_the_keys_that_differ(page, tmp_path):
    runs = [write_run(tmp_path / "a/run", 3), write_run(tmp_path / "b/run", 5, rate=0.5)]
    path = subprocess.check_output([sys.executable, "-m", "trainer.report", *runs], cwd=tmp_path, text=True)
    page.open(path.strip())
    assert page.texts(".differences th, .differences td") == ["Key", "a/run", "b/run", "actor.lr", "1e-05", "0.5"]
    lines = page.traces(page.plot("Validation"))
    assert [len(line["x"]) for line in lines] == [3, 5] and lines[0]["line"] != lines[1]["line"]
    assert page.texts("#headlines small") == ["steps 1 → 3", "steps 1 → 5", "0.5 at step 3, the last in all runs"]
    assert page.colours("#headlines .swatch") == page.colours("#learning .chart:first-child .swatch")


def test_a_long_run_gives_a_small_page_that_says_what_it_holds_and_scrolls_on_a_phone(show, page, tmp_path):
    page.resize(380, 800)
    show(write_run(tmp_path / "run", 2000, prompts=10, samples=5, words=200))
    assert "of the 2,000 steps in dumps" in page.texts("#sampled")[0]
    assert (tmp_path / "page.html").stat().st_size < 10e6
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 380
    plot = page.plot("Entropy")
    page.tap(plot)
    page.wait_until(lambda: any(text.startswith("entropy") for text in page.texts("#tooltip:not([hidden]) div")))
    ticks, top = page.texts(".ytick", plot), page.browser.execute_script("return scrollY")
    page.swipe_up(190, 420, 80)
    page.wait_until(lambda: page.browser.execute_script("return scrollY") > top + 30)
    assert page.texts(".ytick", plot) == ticks


def test_each_source_has_a_headline_and_a_reward_that_only_repeats_the_score_has_no_chart(show, page, tmp_path):
    data = {f"val-core/{source}/acc/mean@1": 0.5 for source in "ab"}
    data |= {"val-aux/a/score/mean@1": 2, "val-aux/a/reward/mean@1": 2}
    show(write_metrics(write_run(tmp_path / "run", 1), {0: data}))
    assert page.texts("#headlines span") == [f"Validation, {source}/acc/mean@1" for source in "ab"]
    assert page.texts("#rewards h3") == ["score", "acc"]


def test_a_supervised_run_opens_with_its_losses_and_has_nothing_of_rollouts(show, page, tmp_path):
    show(write_supervised_run(tmp_path / "run"))
    assert page.texts("#headlines span") == ["Validation loss", "Training loss", "Median step"]
    assert page.texts("#headlines b") == ["3 → 2", "3 → 0.25", "2 s"]
    assert page.texts(".headline:first-child small") == ["steps 0 → 12", "1 at step 8, the lowest"]
    assert page.texts("#learning .legend span") == ["val/loss", "train/loss", "train/grad_norm", "train/lr"]
    assert page.traces(page.plot("Validation loss"))[0]["x"] == [0, 4, 8, 12]
    assert page.texts("nav a:not([hidden])") == ["Search", "Learning", "Time", "Config"]
    assert page.texts("#about")[0].startswith("tiny · supervised fine-tuning · step 12 ·")
    shown = page.browser.find_element("tag name", "body").text.lower()
    assert not page.texts(".warning") and not any(word in shown for word in ("rollout", "dump", "reward", "sample"))


def test_distillation_without_rewards_opens_with_the_reverse_kl_and_hides_its_zeros(show, page, tmp_path):
    show(write_distillation_run(tmp_path / "run"))
    assert page.texts("#headlines b")[:2] == ["0.9 → 0.3", "1 → 0.25"] and not page.texts(".warning")
    drawn = page.texts(".legend span")
    assert drawn[:3] == ["val-core/a/b/reverse_kl/mean@2", "distillation/reverse_kl", "distillation/loss"]
    assert {"distillation/overlap_ratio", "timing_s/teacher"} <= set(drawn)
    assert "Lower is better" in page.texts("#learning .note")[0] and "distillation" in page.texts("#about")[0]
    assert page.texts("nav a:not([hidden])") == ["Search", "Learning", "Sessions", "Time", "Config"]
    page.type("metric", "critic/score/mean")
    page.hover(page.plot("critic/score/mean", "#found"))
    assert page.texts("#tooltip b") == ["0"]
    page.type("metric", "")
    assert not page.browser.find_element("id", "tooltip").is_displayed()


def test_the_examples_open_with_a_kind_of_prompt_that_the_run_has(show, page, tmp_path):
    show(write_ledger(write_run(tmp_path / "run", 1), {"sums": {"easy": [[1, 1]] * 2, "mixed": [[0, 1]]}}))
    assert page.texts("#examples pre") == ["easy"]


def test_solved_prompts_and_evaluations_are_shown_with_their_intervals(show, page, tmp_path):
    run = write_run(tmp_path / "run", 1)
    sums = {"easy": [[1, 1], [1, 1]], HOSTILE: [[0, 0]] * 3, "learnt": [[0, 0], [0, 1]], "hard": [[0, 0]], "new": []}
    write_ledger(run, {"sums": sums, "words": {"mixed": [[0, 1]]}})
    write_evaluation(run / "evaluations/1", 1, steps=[0, 2])
    write_evaluation(run / "evaluations/2", 2)
    show(run)
    cells = ["sums", "4 of 5", "", "1 (25%)", "0", "1 (25%)", "2 (50%)", "0"]
    assert page.texts(".counts tr:nth-child(2) td") == cells
    assert page.texts("#examples pre") == [HOSTILE, "hard"]
    page.choose("solved", "newly")
    assert page.texts("#examples td") == ["learntline 3", "truth", "2", "0 → 0.5", "2"]
    page.choose("origin", "words")
    assert not page.texts("#examples td")

    assert page.texts(".evaluation > summary b") == ["Evaluation 2", "Evaluation 1"]
    assert page.texts(".evaluation[open] > .figures tr:last-child td")[2:5] == ["4", "30", "0.5 0.4 to 0.75"]
    differences = page.texts(".evaluation[open] .comparison .figures td:nth-last-child(-n + 2)")
    assert differences == ["+0.5 +0.25 to +0.75", "higher", "+0.5 -0.25 to +0.75", "could be chance"]
    assert page.texts(".evaluation[open] .better pre") == [HOSTILE] and not page.texts("body img")
    plot = page.plot(f"{HOSTILE}/acc", "#evaluations")
    assert page.traces(plot)[0]["y"] == [0.25, 0.75, 0.4, 0]  # The band's outline.
    page.hover(plot, 60)
    assert page.texts("#tooltip div") == ["mean@2 0.5 (0.4 to 0.75)", "pass@2 0.5 (0.4 to 0.75)"]
    page.choose("split", "evaluation 2")
    page.press(".group button")
    assert page.texts(".response pre") == ["answer 0", "answer 4"]
