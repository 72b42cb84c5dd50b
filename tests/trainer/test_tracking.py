import collections
import dataclasses
import io
import itertools
import json
import math
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.secrets import shareable_settings
from tests.support.command import read_lines
from tests.support.models import tiny_tokenizer
from tests.support.sessions import config_with, scored
from trainer.collection.metrics.estimates import pass_at_k
from trainer.collection.metrics.sessions import session_metrics
from trainer.collection.metrics.validation import validation_metrics
from trainer.learning.experience import Experience
from trainer.learning.policy_metrics import policy_metrics
from trainer.recording import open_trackers
from trainer.step_log import StepLog
from trainer.tracking.console import ConsoleTracker
from trainer.tracking.dumps import Dumper
from trainer.tracking.metrics_file import MetricsFile


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_success(outcomes, data):
    k = data.draw(st.integers(1, len(outcomes)))
    expected = np.mean([any(subset) for subset in itertools.combinations(outcomes, k)])
    assert pass_at_k(np.array(outcomes, float), k) == pytest.approx(expected)


def test_bootstrap_statistics_equal_a_plain_loop_and_leave_the_global_generator_alone():
    accuracies, predictions = [1, 0, 0, 1, 0], ["7", "3", "3", "7", "9"]
    pairs = enumerate(zip(accuracies, predictions, strict=True))
    state = np.random.get_state()[1].copy()
    metrics = validation_metrics([scored("a", i, 0.5, extras={"acc": acc, "pred": pred}) for i, (acc, pred) in pairs])
    assert np.array_equal(np.random.get_state()[1], state)
    for k, section in [(2, "val-aux"), (4, "val-aux"), (5, "val-core")]:
        generator, samples = np.random.RandomState(42), collections.defaultdict(list)
        for _ in range(1000):
            draw = generator.choice(5, k)
            [(winner, _)] = collections.Counter(predictions[index] for index in draw).most_common(1)
            samples[f"{section}/toy/acc/best@{k}"].append(max(accuracies[index] for index in draw))
            samples[f"val-aux/toy/acc/worst@{k}"].append(min(accuracies[index] for index in draw))
            samples[f"{section}/toy/acc/maj@{k}"].append(accuracies[predictions.index(winner)])
        for name, values in samples.items():
            assert [metrics[f"{name}/mean"], metrics[f"{name}/std"]] == pytest.approx([np.mean(values), np.std(values)])
    assert metrics["val-core/toy/acc/mean@5"] == metrics["val-aux/toy/acc/pass@1"] == 0.4
    assert metrics["val-aux/toy/acc/std@5"] == pytest.approx(math.sqrt(0.24))
    assert (metrics["val-core/toy/acc/pass@5"], metrics["val-aux/toy/reward/mean@5"]) == (1, 0.5)


def test_a_sample_without_a_prediction_has_no_vote():
    extras = [{"acc": True, "pred": "5"}] * 3 + [{"acc": False}] * 5
    metrics = validation_metrics([scored("a", index, 0, extras=each) for index, each in enumerate(extras)])
    assert metrics["val-core/toy/acc/maj@8/mean"] == 1


def test_sources_are_kept_apart_and_each_has_its_core_variable():
    sessions = [
        scored("a", 0, 1, extras={"acc": True}, source="openai/gsm8k"),
        scored("b", 0, 0.37),
        scored("c", 0, 0.37),
    ]
    assert {
        name: value
        for name, value in validation_metrics(sessions).items()
        if name.startswith(("val-core", "val-aux")) and "num_turns" not in name
    } == {
        "val-core/openai/gsm8k/acc/mean@1": 1.0,
        "val-aux/openai/gsm8k/reward/mean@1": 1.0,
        "val-core/toy/reward/mean@1": 0.37,
    }


def dumped(sessions, folder):
    Dumper(tiny_tokenizer(), with_token_ids=False).write(folder, 3, sessions)
    assert [path.name for path in folder.iterdir()] == ["3.jsonl"]
    return read_lines(folder / "3.jsonl")


@pytest.mark.parametrize("order", [1, -1])
def test_an_extra_that_some_samples_lack_is_averaged_over_the_rest(order, tmp_path):
    sessions = [scored("a", 0, 1, extras={"score": 1}), scored("a", 1, 0, extras={"score": 0, "fmt": 1})][::order]
    sessions += [scored("b", index, 0, extras={"fmt": None}) for index in (0, 1)]
    assert validation_metrics(sessions)["val-aux/toy/fmt/mean@2"] == 1
    assert session_metrics(sessions, 9, 9)["reward_extra/fmt/mean"] == 1
    assert [(line["score"], line["fmt"]) for line in dumped(sessions, tmp_path)] == [
        (1, None),
        (0, 1),
        *[(0, None)] * 2,
    ]


def test_validation_counts_a_session_once_and_the_dump_has_all_its_outputs(tmp_path):
    sessions = [scored("a_b", 10, 0, [[8]]), scored("a_b", 9, 1, [[5], [6], [7, 1]])]
    assert validation_metrics(sessions)["val-core/toy/reward/mean@2"] == 0.5
    assert [(line["uid"], line["output"], line["is_final"]) for line in dumped(sessions, tmp_path)] == [
        ("a_b_9_0", "a", False),
        ("a_b_9_1", "b", False),
        ("a_b_9_2", "c", True),
        ("a_b_10_0", "d", True),
    ]


def test_a_dump_keeps_text_as_it_is_and_an_extra_cannot_replace_a_field(tmp_path):
    session = scored("a", 0, 1, extras={"output": "é\ud800", "reward": 5})
    [line] = dumped(
        [dataclasses.replace(session, row=dataclasses.replace(session.row, ground_truth=np.arange(2)))], tmp_path
    )
    assert (line["input"], line["output"], line["gts"], line["step"], line["reward"]) == ("cd", "ab", [0, 1], 3, 1)
    assert (line["extra_output"], line["extra_reward"]) == ("é\ud800", 5)
    assert "é" in (tmp_path / "3.jsonl").read_text()


def test_clip_ratios_compare_with_the_limit():
    metrics = session_metrics([scored("a", 0, 0, [[5] * length]) for length in (0, 2, 4, 4)], 9, response_limit=4)
    assert (metrics["response_length/clip_ratio"], metrics["prompt_length/clip_ratio"]) == (0.5, 0)
    assert (metrics["response/aborted_ratio"], metrics["response_length_non_aborted/min"]) == (0.25, 2)


def test_mismatch_metrics_leave_out_rows_without_recorded_log_probs():
    sessions = [scored("a", index, 0) for index in range(2)]
    sessions[0].session.final.rollout_log_probs = [-1.0, -2.0]
    metrics = policy_metrics(Experience.of(sessions).batch, np.array([-1.5, -2.5, -9, -9]), np.array([1.0, 2, 3, 4]))
    assert metrics["actor/entropy"] == 2.5
    assert metrics["training/rollout_probs_diff_max"] == pytest.approx(math.exp(-1) - math.exp(-1.5))
    names = ["kl", "k3_kl", "training_ppl", "rollout_log_ppl", "log_ppl_diff", "chi2_seq"]
    expected = [0.5, math.exp(-0.5) - 0.5, math.exp(2), 1.5, 0.5, math.exp(-2) - 1]
    assert [metrics[f"rollout_corr/{name}"] for name in names] == pytest.approx(expected)


def test_a_resume_keeps_each_step_once_and_loses_nothing(tmp_path):
    first = MetricsFile(tmp_path, {}, 0, append_only=False)
    for step in (1, 2, 3):
        first.log(StepLog(step, {"a": step}), [])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "da')
    second = MetricsFile(tmp_path, {}, 2, append_only=False)
    second.log(StepLog(2, {"val": 1}), [])
    second.log(StepLog(3, {"a": math.inf}), [])
    assert [line["data"] for line in read_lines(tmp_path / "metrics.jsonl")] == [
        {"a": 1},
        {"a": 2, "val": 1},
        {"a": None},
    ]
    assert '{"a": 3}' in (tmp_path / "metrics.1.jsonl").read_text()


def test_the_stored_config_has_a_version_and_no_credentials(tmp_path):
    secrets = {
        "reward.custom_reward_function.reward_kwargs.api_key": "s3",
        "ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN": "s3",
        "reward.custom_reward_function.reward_kwargs.hosts": "[{password: s3}]",
        "reward.sandbox_fusion.url": "'http://me:s3@127.0.0.1/run_code?key=s3'",
        "rollout.custom.headers.Authorization": "Bearer s3",
    }
    config = config_with({"trainer.default_local_dir": tmp_path, **secrets})
    with open_trackers(config.trainer, shareable_settings(config), 0, 1, "id"):
        text = (tmp_path / "run.json").read_text()
    assert "s3" not in text and json.loads(text)["format_version"] == 1
    assert json.loads(text)["config"]["data"]["prompt_key"] == "prompt"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_console_shows_a_bar_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stream)
    console = ConsoleTracker(0, 4)
    console.log(StepLog(1, {"critic/score/mean": 0.25, "val-core/toy/acc/mean@1": 0.5, "other": 1}), [])
    console.close(failed=False)
    text = stream.getvalue()
    assert ("\r" in text) == is_terminal and "other" not in text
    assert "step:1 - val-core/toy/acc/mean@1:0.5\n" in text
    if is_terminal:
        assert "1/4" in text and "score=0.25" in text
    else:
        assert re.match(r"step:1 - critic/score/mean:0\.25 - 3 step\(s\) and \d\d:\d\d left\n", text)
