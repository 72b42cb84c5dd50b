"""The share of generation that waits for the last sessions, and the report's warning of it."""

import contextlib
from types import SimpleNamespace

import pytest

from trainer.collection import activity
from trainer.report.metrics.symptoms import SYMPTOMS


def test_the_tail_is_the_time_with_under_a_tenth_of_the_sessions_left(monkeypatch):
    """Twenty sessions run for 3 s, two for 1 s more, and one for another 6 s. Training in between does not count."""
    now = [0.0]
    monkeypatch.setattr(activity, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    watched = activity.Activity(2, lambda: 0)
    with watched.session_on(0):
        with watched.timing(), watched.session_on(1):
            with contextlib.ExitStack() as others:
                for _ in range(18):
                    others.enter_context(watched.session_on(1))
                now[0] += 3
            now[0] += 1
        now[0] += 100
        with watched.timing():
            now[0] += 6
    assert watched.metrics() == pytest.approx({"perf/long_tail_ratio": 0.6, "perf/replica_idle_ratio": 0.3})


@pytest.mark.parametrize(("share", "generating", "warns"), [(0.6, 5, True), (0.2, 5, False), (0.6, 1, False)])
def test_the_report_names_the_key_when_that_time_matters(share, generating, warns):
    steps = [{"perf/long_tail_ratio": share, "timing_s/gen": generating, "timing_s/step": 10}] * 3
    advice = [symptom.advice for symptom in SYMPTOMS if symptom.at(steps, 3)]
    assert ["long_tail.mode" in each for each in advice] == [True] * warns
