"""Reward models and components through the real command."""

import json

import numpy as np
import pytest

from tests.support.command import read_lines, read_metrics, run_warm, toy_settings
from tests.support.models import plain_logits

FUNCTIONS = """
def length(solution_str, ground_truth, **others):
    return len(solution_str) / (ground_truth != "3")

def rank(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": index, "of": len(solution_strs)} for index in range(len(solution_strs))]
"""


def settings_for(folder, model):
    settings = toy_settings(folder, model)
    del settings["reward.custom_reward_function.path"]
    gsm8k = [
        {"prompt": f"sum {n}", "data_source": "openai/gsm8k", "reward_model": {"ground_truth": n}} for n in range(3)
    ]
    (folder / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in gsm8k))
    return settings | {
        "data.val_files": folder / "val.jsonl",
        "data.val_batch_size": 2,
        "algorithm.adv_estimator": "grpo",
        "actor.optim.lr": 1e-2,
        "trainer.total_training_steps": 2,
        "trainer.test_freq": 1,
        "trainer.validation_data_dir": folder / "validation",
    }


def decoder_score(folder, line):
    prompt = line["input"].removeprefix("user\n").removesuffix("\nassistant\n")
    return plain_logits(folder, f"u:{prompt}<end>a:{line['output']}<end>").item()


@pytest.mark.parametrize(
    "engine", ["embedded", *(pytest.param(n, marks=[pytest.mark.engine, pytest.mark.slow]) for n in ("vllm", "sglang"))]
)
def test_a_colocated_reward_model_drives_training_and_validation_keeps_its_accuracy(
    engine, server_python, tiny_model, reward_model, tmp_path
):
    settings = settings_for(tmp_path, tiny_model("served"))
    settings |= {"reward.reward_model.enable": True, "reward.reward_model.model_path": reward_model("decoder")}
    for section in ("rollout", "reward.reward_model.rollout") * (engine != "embedded"):
        settings |= {f"{section}.name": engine, f"{section}.server_python": server_python(engine)}
    assert f"1 {engine} replica(s) on the trainer's devices" in run_warm(tmp_path, settings).output
    lines = read_lines(tmp_path / "rollouts/2.jsonl") + read_lines(tmp_path / "validation/2.jsonl")
    expected = [decoder_score(reward_model("decoder"), line) for line in lines]
    assert len(lines) == 18 and [line["score"] for line in lines] == pytest.approx(expected, abs=1e-4)
    metrics = read_metrics(tmp_path / "run")[2]
    assert metrics["val-core/openai/gsm8k/acc/mean@1"] == 0
    assert metrics["val-aux/openai/gsm8k/reward/mean@1"] == pytest.approx(np.mean(expected[15:]), abs=1e-4)
    assert metrics["training/rollout_probs_diff_max"] < 1e-3, "the engine woke with the actor's weights"


@pytest.mark.extended
def test_components_with_a_pool_of_two_replicas_and_dropped_failures(tiny_model, reward_model, tmp_path):
    (tmp_path / "reward.py").write_text(FUNCTIONS)
    components = {
        "right": {"type": "builtin", "data_sources": ["openai/*"]},
        "length": {"type": "function", "weight": 0.1, "function": {"path": "reward.py", "name": "length"}},
        "rank": {"type": "batch_function", "weight": 0, "function": {"path": "reward.py", "name": "rank"}},
        "liked": {
            "type": "reward_model",
            "weight": 2,
            "data_sources": ["toy"],
            "reward_model": {
                "model_path": str(reward_model("decoder")),
                "enable_resource_pool": True,
                "n_gpus_per_node": 2,
            },
        },
    }
    (tmp_path / "mine.yaml").write_text(json.dumps({"reward": {"on_error": "drop", "components": components}}))
    settings = settings_for(tmp_path, tiny_model())
    output = run_warm(tmp_path, settings, "--config-path=.", "--config-name=mine").output
    assert "2 embedded replica(s) on its own pool" in output
    assert "Scoring failed for 3 of 15 sessions" in output and "train.jsonl, line 4" in output
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert [(line["rank"], line["rank/of"]) for line in lines] == [(index, 15) for index in range(15)]
    for line in lines:
        assert line["liked"] == pytest.approx(decoder_score(reward_model("decoder"), line), abs=1e-4)
        if line["gts"] == "3":
            assert line["score"] is None and "ZeroDivisionError" in line["reward_error"]
        else:
            assert line["score"] == pytest.approx(2 * line["liked"] + 0.1 * len(line["output"]))
    metrics = read_metrics(tmp_path / "run")[1]
    assert metrics["reward/failed/count"] == 3
    assert metrics["reward_extra/liked/mean"] == pytest.approx(np.mean([line["liked"] for line in lines]))
    assert metrics["critic/score/mean"] == pytest.approx(np.mean([e["score"] for e in lines if e["gts"] != "3"]))
    assert {"val-core/openai/gsm8k/acc/mean@1", "val-aux/openai/gsm8k/right/mean@1"} <= metrics.keys()
