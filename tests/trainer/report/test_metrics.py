"""The curves, charts, headlines and warnings that go into the page."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.compose import DEFAULT_NAME, compose, to_plain
from configs.leaves import leaves_of
from tests.support.runs import metrics_at, page_data, write_metrics, write_run
from trainer.report.metrics.charts import chart_data
from trainer.report.metrics.curves import MAX_POINTS, RunCurves, curve_data, curves_of, every_curve_data
from trainer.report.metrics.headlines import headlines_of
from trainer.report.metrics.history import warnings_of
from trainer.report.metrics.symptoms import SYMPTOMS


def run_with(by_step, name="run"):
    return RunCurves(name, curves_of(by_step))


def charts_in(section, *runs):
    return [chart for chart in chart_data(runs) if chart["section"] == section]


def test_every_logged_number_goes_into_the_page(tmp_path):
    metrics = {"actor/entropy": 0.123456789, "never/charted": 2, "not/finite": None}
    [run] = page_data(write_metrics(write_run(tmp_path, 0), {1: metrics}))["runs"]
    assert run["curves"] == {"actor/entropy": {"x": [1], "y": [0.12346]}, "never/charted": {"x": [1], "y": [2]}}


@given(st.lists(st.integers(-999, 999), min_size=1, max_size=200), st.integers(1, 20), st.sampled_from("/_"))
def test_a_shortened_curve_keeps_its_last_step_and_its_extremes(values, limit, joint):
    curve = curves_of({step: {"x": value} for step, value in enumerate(values)})["x"]
    highest, lowest = curve_data(curve, f"x{joint}max", limit), curve_data(curve, f"x{joint}min", limit)
    assert len(highest["x"]) == len(highest["y"]) <= limit and highest["x"][-1] == len(values) - 1
    assert (max(highest["y"]), min(lowest["y"])) == (max(values), min(values))


def test_many_long_curves_share_a_bounded_room():
    curve = curves_of({step: {"x": step / 7} for step in range(MAX_POINTS)})["x"]
    assert len(every_curve_data({"x": curve})["x"]["x"]) == MAX_POINTS
    assert len(json.dumps(every_curve_data(dict.fromkeys(map(str, range(1000)), curve)))) < 2.5e6


def test_a_band_covers_the_steps_that_logged_an_interval():
    by_step = {step: {"val-core/a/b/acc/mean@4": 0.5, "val-aux/a/b/reward/mean@4": 2} for step in range(3)}
    for step in (1, 2):  # As when a run of an older release is resumed.
        by_step[step] |= {"val-interval/a/b/acc/mean@4/low": 0.25, "val-interval/a/b/acc/mean@4/high": step}
        by_step[step] |= {"val-interval/a/b/reward/mean@4/low": 1, "val-interval/a/b/reward/mean@4/high": 3}
    [validation] = charts_in("learning", run_with(by_step))
    assert validation["lines"][0]["curve"]["band"] == {"x": [1, 2], "low": [0.25, 0.25], "high": [1, 2]}
    assert charts_in("rewards", run_with(by_step))[0]["lines"][0]["curve"]["band"]["high"] == [3, 3]


@pytest.mark.parametrize("count", [1, 3])
def test_no_two_lines_of_a_chart_look_alike_and_none_is_lost(count):
    metrics = metrics_at(1) | {f"data_source/s/{source}/score/mean": 1 for source in range(11)}
    metrics["data_source/s/0/reward_extra/score/mean"] = 1
    runs = [run_with({1: metrics}, str(place)) for place in range(count)]
    for chart in chart_data(runs):
        assert len({(line["colour"], line["stroke"]) for line in chart["lines"]}) == len(chart["lines"])
    assert sum(len(chart["lines"]) for chart in charts_in("sources", *runs)) == 11 * count


def test_one_source_has_no_charts_of_its_own_and_endless_extras_are_cut_short():
    metrics = {"data_source/a/score/mean": 1} | {f"reward_extra/{number}/mean": 1 for number in range(100)}
    assert not charts_in("sources", run_with({1: metrics}))
    charts = charts_in("rewards", run_with({1: metrics}))
    assert len(charts) == 16 and charts[-1]["note"].startswith("84 more")


def test_a_phase_took_no_time_in_the_steps_that_lack_it():
    by_step = {0: {"timing_s/testing": 9}, 1: {"timing_s/step": 1}, 2: {"timing_s/step": 5, "timing_s/save": 4}}
    [chart] = charts_in("time", run_with(by_step))
    assert [line["curve"] for line in chart["lines"]] == [{"x": [1, 2], "y": [0, 4]}]


def test_headlines_give_the_true_median_and_the_share_of_all_tokens():
    by_step = {step: {"timing_s/step": seconds} for step, seconds in enumerate([9, 1, 2, 4], 1)}
    by_step[1] |= {"training/generated_tokens": 10, "training/tokens_with_gradient": 10}
    by_step[2] |= {"training/generated_tokens": 30, "training/tokens_with_gradient": 0}
    run = run_with(by_step)
    figures = {headline["title"]: headline["figures"] for headline in headlines_of(run, [run])}
    assert figures == {"Median step": [3], "Tokens that gave no gradient": [75]}


@pytest.mark.parametrize(
    ("bad_steps", "words"),
    [
        ([4], "at steps 4 to 5"),
        ([1], "at step 2"),
        ([1, 7, 8, 40], "at steps 2, 7 to 9 and 40"),
        (range(4, 41, 4), "at steps 4 to 5, 8 to 9, 12 to 13, 16 to 17, 20 to 21, 4 more stretches and 40"),
    ],
)
def test_a_warning_names_the_steps_at_which_it_held(bad_steps, words):
    by_step = {step: metrics_at(step, **{"rollout_corr/k3_kl": step in bad_steps}) for step in range(1, 41)}
    [warning] = warnings_of(SYMPTOMS, by_step, {})
    assert (warning["steps"], warning["ongoing"]) == (words, 40 in bad_steps)


def test_the_keys_that_warnings_quote_exist():
    settings = leaves_of(to_plain(compose([], None, DEFAULT_NAME).tree, resolve=True))
    assert {key for symptom in SYMPTOMS for key in symptom.keys} <= settings.keys()
