"""Stop reasons and turn counts."""

import copy
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.metadata import stop_reason_of, turns_of
from tests.support.sessions import scored
from trainer.collection.metrics.endings import ending_metrics
from trainer.collection.metrics.validation import validation_metrics

REASONS = [
    "env_done",
    "max_turns",
    "finish_length",
    "budget_exhausted",
    "finish_abort",
    "completed",
    "context_exhausted",
    "llm_unavailable",
    "discarded_by_pipeline",
    "format_error",
    "env_error",
    "other",
    "unknown",
]


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"rollout_stop_reason": " max_turns\n", "stop_reason": "completed"}, "max_turns"),
        ({"rollout_stop_reason": "  ", "stop_reason": "completed"}, "completed"),
        ({"rollout_stop_reason": 3, "stop_reason": "env_done"}, "env_done"),
        ({"rollout_stop_reason": "unknown", "stop_reason": "completed"}, "unknown"),
        ({"stop_reason": "env_error: disk full"}, "env_error"),
        ({"stop_reason": "env_errors"}, "other"),
        ({"stop_reason": "Env_Done"}, "other"),
        ({"stop_reason": None}, "unknown"),
        (None, "unknown"),
        ("completed", "unknown"),
    ],
)
def test_which_reason_counts(metadata, reason):
    assert stop_reason_of(metadata) == reason


VALUES = (
    st.none()
    | st.text(max_size=4)
    | st.floats()
    | st.integers()
    | st.sampled_from(REASONS)
    | st.text().map("env_error:{}".format)
)


@given(
    st.lists(
        st.none() | st.dictionaries(st.sampled_from(["rollout_stop_reason", "stop_reason", "rollout_turns"]), VALUES),
        min_size=1,
    )
)
def test_always_the_same_keys_with_ratios_that_sum_to_one(batch):
    before, metrics = repr(copy.deepcopy(batch)), ending_metrics("", batch)
    assert {key for key in metrics if key.startswith("stop")} == {
        f"stop_reason/{r}/{s}" for r in REASONS for s in ("count", "ratio")
    }
    assert sum(metrics[f"stop_reason/{reason}/ratio"] for reason in REASONS) == pytest.approx(1)
    assert sum(metrics[f"stop_reason/{reason}/count"] for reason in REASONS) == len(batch)
    assert np.isfinite(list(metrics.values())).all() and repr(batch) == before


def test_an_empty_batch_gives_nothing():
    with warnings.catch_warnings(action="error"):
        assert ending_metrics("rollout/", []) == {}


def test_turn_percentiles_interpolate_and_only_rollout_turns_counts():
    metrics = ending_metrics(
        "", [{"rollout_turns": 2}, {"rollout_turns": np.int64(4)}, {"rollout_turns": 14.0}, {"num_turns": 2}]
    )
    expected = {"min": 1, "mean": 5.25, "max": 14, "p50": 3, "p90": 11, "p95": 12.5, "p99": 13.7}
    assert {name: metrics[f"num_turn/{name}"] for name in expected} == pytest.approx(expected)
    assert [turns_of({"rollout_turns": bad}) for bad in (None, "3", -2, 2.5, True, np.nan, np.inf, 10**400)] == [1] * 8


def test_validation_reports_each_source():
    sessions = [scored("a", 0, 1, metadata={"stop_reason": "env_done"}), scored("b", 0, 1, source="x/y")]
    metrics = validation_metrics(sessions)
    assert metrics["eval/toy/stop_reason/env_done/ratio"] == metrics["eval/x/y/stop_reason/unknown/ratio"] == 1
    assert metrics["eval/x/y/num_turn/p99"] == 1
