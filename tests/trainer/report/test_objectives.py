"""What the page makes of runs that learn from dialogues or from a teacher."""

import pytest

from tests.support.runs import metrics_at, page_data, write_run
from tests.trainer.report.other_objectives import (
    distillation_config,
    distillation_metrics,
    write_distillation_run,
    write_supervised_run,
)
from trainer.report.live import LiveReport
from trainer.step_log import StepLog

REVERSE_KL = ["Validation, a/b/reverse_kl/mean@2", "Training reverse KL"]
ACCURACY = "Validation, a/b/acc/mean@2"


def titles(items):
    return [item["title"] for item in items]


@pytest.mark.parametrize(
    ("config", "warns"),
    [
        (distillation_config(), False),
        (distillation_config(use_task_rewards=True), True),
        (distillation_config(enabled=False), True),
        ({"distillation": {"enabled": True}}, True),
    ],
)
def test_equal_rewards_are_no_fault_only_if_the_run_ignores_them(config, warns, tmp_path, caplog):
    live = LiveReport(write_run(tmp_path, 0), config)
    for step in range(1, 5):
        live.log(StepLog(step, distillation_metrics(step)), [])
    assert ["Every reward is equal" in text for text in caplog.messages] == [True] * warns


def test_a_run_is_spared_only_the_warnings_that_its_config_explains(tmp_path, caplog):
    config = distillation_config() | {"actor_rollout_ref": {"rollout": {"ignore_eos": True}}}
    live = LiveReport(write_run(tmp_path, 0), config)
    for step in range(1, 5):
        live.log(StepLog(step, metrics_at(step, **{"response_length/clip_ratio": 1, "rollout_corr/k3_kl": 1})), [])
    assert ["The engine and the trainer disagree" in text for text in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ({}, []),
        ({"accuracy": 0.5}, [ACCURACY]),
        ({"score": 1}, ["Training reward"]),
        ({"use_task_rewards": True}, [ACCURACY, "Training reward"]),
    ],
)
def test_distillation_shows_the_scores_that_it_uses_or_computes(settings, scores, tmp_path):
    data = page_data(write_distillation_run(tmp_path, **settings))
    [run] = data["runs"]
    others = ["Response length", "Median step", "Tokens saved by sharing"]
    assert titles(run["headlines"]) == [*REVERSE_KL, *scores, *others]
    charts = titles(data["charts"])
    assert ("Validation, a/b/acc" in charts) == (ACCURACY in scores)
    assert ("Training reward" in charts) == bool(run["prompts"]) == ("Training reward" in scores)
    assert [title for title in charts if "reverse_kl" in title] == ["Validation, a/b/reverse_kl"]
    assert "Generated tokens that gave no gradient" not in charts


def test_a_comparison_has_the_validation_of_each_runs_own_goals(tmp_path):
    runs = [write_supervised_run(tmp_path / "a"), write_distillation_run(tmp_path / "b", accuracy=0.5)]
    headlines = [titles(run["headlines"]) for run in page_data(*runs)["runs"]]
    assert headlines == [["Validation loss"], [REVERSE_KL[0], ACCURACY]]
